"""Steer, end and remove runs. Temporal keeps a request until a worker is up to act on it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.connect import client
from perdure.cli.exits import ExitCode, code_for
from perdure.cli.options import Attach, RunId, Yes, read_text
from perdure.cli.terminal import asking, output
from perdure.core.errors import ConfigurationError, PerdureError, UnavailableError, UnreadableError

if TYPE_CHECKING:
    from perdure.sdk.client.sync import Handle

RunIds = Annotated[list[str], typer.Argument(metavar="RUN", help="Ids, from `perdure runs`.")]


def send(
    run_id: RunId,
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="The message, or - for standard input.")],
    attach: Attach = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The same key again sends nothing.")
    ] = None,
) -> None:
    """Give a running agent a message for its next turn."""
    text = read_text(" ".join(words))
    _each(
        [run_id],
        lambda handle: handle.send(text, attachments=attach or (), idempotency_key=idempotency_key),
        "Sent to",
    )


def pause(run_ids: RunIds) -> None:
    """Hold runs before their next step, until `resume`."""
    _each(run_ids, lambda handle: handle.pause(), "Pausing")


def resume(run_ids: RunIds) -> None:
    """Let paused runs go on."""
    _each(run_ids, lambda handle: handle.resume(), "Resuming")


def cancel(
    run_ids: RunIds,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Recorded with the request.")] = "",
    after_turn: Annotated[
        bool, typer.Option("--after-turn", help="Let the current turn finish, interrupting nothing.")
    ] = False,
) -> None:
    """End runs, with their model calls, tools and sub-agents."""

    def end(handle: "Handle") -> str | None:
        with suppress(UnreadableError):
            if (status := handle.get_status()).is_complete:
                return f"Run {handle.workflow_id} had already ended: {status.status.lower()}."
        handle.stop() if after_turn else handle.cancel(reason)
        return None

    _each(run_ids, end, "Stopping" if after_turn else "Cancelling")


def delete(run_ids: RunIds, yes: Yes = False) -> None:
    """Erase ended or expired runs, with their sub-agents and files."""
    if not yes and asking.can_ask():
        asking.confirm(f"Delete {run_ids[0] if len(run_ids) == 1 else f'{len(run_ids)} runs'} for good?")

    def remove(handle: "Handle") -> str:
        others = handle.delete() - 1
        return f"Deleted run {handle.workflow_id}" + (
            f" and {output.count(others, 'sub-agent run')}." if others else "."
        )

    _each(run_ids, remove, "Deleted")


def _each(run_ids: Sequence[str], act: Callable[["Handle"], str | None], verb: str) -> None:
    """Apply `act` to each run and print the outcome, then exit with the code of the first error.

    An error about one run does not stop the others. A configuration or connection error does.
    """
    code = ExitCode.OK
    with client() as runtime:
        for run_id in dict.fromkeys(run_ids):
            handle = runtime.handle(run_id)
            try:
                output.say(act(handle) or f"{verb} run {handle.workflow_id}.")
            except (ConfigurationError, UnavailableError):
                raise
            except PerdureError as error:
                output.note(f"Error: {error}", "red")
                code = code or code_for(error)
    raise typer.Exit(code)
