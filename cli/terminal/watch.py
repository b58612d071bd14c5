"""Follow a run until it ends: show its progress, prompt for its approvals, and print its answer."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import NoReturn

import typer

from perdure.cli.exits import ExitCode
from perdure.cli.terminal import asking, output, wording
from perdure.cli.terminal.progress import Progress
from perdure.core.approvals import Approval
from perdure.core.errors import PerdureError
from perdure.core.events import Event
from perdure.sdk.client.sigterm import on_termination
from perdure.sdk.client.sync import Handle

_CANCEL_SECONDS = 8


def watch_to_end(
    handle: Handle, *, as_json: bool = False, events: bool = False, quiet: bool = False
) -> NoReturn:
    """Watch a run that this command began, and exit with its code. Ctrl-C cancels it."""
    with owning(handle):
        done = follow(handle, None if quiet or events else Progress(), events=events)
    if as_json and not events:
        output.print_json(handle.wait().to_dict())
    elif not events and done.output is not None:
        output.say(output.shown(done.output, indent=2))
    conclude(done, quiet=quiet or events)
    raise typer.Exit(exit_code(done))


def follow(handle: Handle, progress: Progress | None, *, events: bool = False, ask: bool = True) -> Event:
    """Show a run's events until it ends, and return the last one.

    With `events`, each is written as a line of JSON. With `ask`, a terminal prompts for approvals.
    """
    shown = progress or Progress()
    with closing(handle.events()) as stream, shown if progress else nullcontext():
        for event in stream:
            if events:
                output.print_json(wording.event_json(event), indent=None)
            # An approval is shown even when nothing else is, or the run would seem to hang.
            if progress or event.approval:
                shown.show(event)
            if event.approval and (approval := _if_pending(handle, event.approval)):
                for line in wording.details(approval):
                    shown.line(event, f"  {line}", "yellow")
                if ask and asking.can_ask():
                    with shown.paused():
                        if asking.decide(handle, approval):
                            continue
                shown.line(event, f"  {wording.how_to_decide(approval)}", "bold")
    return event


def _if_pending(handle: Handle, approval: Approval) -> Approval | None:
    """The approval from the run's status, or None if it is not pending.

    The event's copy may be out of date, and lacks the text that a guardrail is holding for review.
    """
    return next((each for each in handle.get_status().pending_approvals if each.id == approval.id), None)


def summarise(done: Event) -> None:
    """Print a run's answer, error and final status to standard output."""
    if done.output is not None:
        output.say(f"\nAnswer: {output.quoted(output.shown(done.output, indent=2))}")
    if done.error:
        output.say(f"\nError: {output.quoted(done.error)}", "red")
    for problem in done.problems:
        output.say(f"Problem: {output.one_line(str(problem), 500)}", "yellow")
    output.say(f"Status: {wording.ending(done)}", "bold")


def conclude(done: Event, *, quiet: bool = False) -> None:
    """Print a run's error and problems and, unless `quiet`, its final status to standard error."""
    if done.error and exit_code(done):
        output.note(f"Error: {output.quoted(done.error)}", "red")
    for problem in done.problems:
        output.note(f"Problem: {output.one_line(str(problem), 500)}", "yellow")
    if not quiet:
        output.note(f"Run {done.workflow_id} {wording.ending(done)}", "dim")


def exit_code(done: Event) -> ExitCode:
    return ExitCode.OK if done.stop_reason and done.stop_reason.is_success else ExitCode.FAILED


@contextmanager
def owning(handle: Handle) -> Iterator[None]:
    """Ctrl-C or a closed pipe cancels the run, if this command began it. SIGTERM leaves it open."""

    def leave() -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise SystemExit(ExitCode.TERMINATED)

    try:
        with on_termination(leave):
            yield
    except SystemExit:
        output.note(f"Run {handle.workflow_id} goes on under any other worker.")
        raise
    except (KeyboardInterrupt, BrokenPipeError):
        if handle.is_new:
            with suppress(BrokenPipeError):
                output.note(f"\nCancelling run {handle.workflow_id}.", "yellow")
            with suppress(PerdureError, TimeoutError):
                handle.cancel("Its caller was interrupted.")
                handle.wait(_CANCEL_SECONDS)
        raise
