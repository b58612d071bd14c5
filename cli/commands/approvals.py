"""List pending approvals and questions, and decide them. No worker needs to be up."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.connect import NOTHING_HERE, client, has_server
from perdure.cli.options import Json, Yes, pairs, read_json, read_text
from perdure.cli.terminal import asking, output
from perdure.core import errors
from perdure.sdk.client.internals import connection_of, run_on

if TYPE_CHECKING:
    from perdure.core.approvals import Approval
    from perdure.sdk.client.sync import AgentRuntime, Handle

Id = Annotated[
    str, typer.Argument(metavar="ID", help="An approval's id, or the id of a run that waits for exactly one.")
]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. The default is your login name.")]


def approvals(
    run_id: Annotated[str | None, typer.Argument(metavar="RUN", help="Only this run's.")] = None,
    as_json: Json = False,
) -> None:
    """List the approvals and questions that wait, oldest first."""
    from perdure.cli.terminal import wording

    found, nothing = [], NOTHING_HERE
    if run_id or has_server():
        with client() as runtime:
            found = runtime.handle(run_id).get_status().pending_approvals if run_id else runtime.approvals()
        nothing = "Nothing waits for a decision."
    if as_json:
        output.print_json([wording.approval_json(approval) for approval in found])
    else:
        for approval in found:
            output.say(approval.id, "bold")
            output.say(wording.request(approval))
    if not found:
        output.note(nothing)
    elif not as_json and output.is_terminal():
        output.note(
            "Decide with `perdure approve ID`, `perdure reject ID` or `perdure answer ID TEXT`.", "dim"
        )


def approve(
    given: Id,
    args: Annotated[
        str | None, typer.Option(metavar="JSON", help="Run with these arguments instead. Or @FILE.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change one argument and keep the others."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Recorded with the decision.")] = "",
    by: By = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Let a tool call run, once, as asked or with other arguments."""
    edited, changed = None if args is None else read_json(args, "--args"), pairs(changes, "--set")
    if args is not None and not isinstance(edited, dict):
        raise errors.DefinitionError("""--args takes a JSON object, such as '{"cents": 500}'.""")
    with client() as runtime:
        handle, approval = _named(runtime, given)
        if approval.kind in ("question", "speaker"):
            raise errors.ApprovalError(f"That is a question. Use `perdure answer {approval.id} TEXT`.")
        if changed:
            edited = approval.args if edited is None else edited
            edited = {
                **edited,
                **{name: _parse_like(edited.get(name), text) for name, text in changed.items()},
            }
        approved = approval if edited is None else approval.replace(args=edited)
        # A run's id does not say which call is meant, so the person sees it first.
        if given.strip() != approval.id and not yes and asking.can_ask():
            from perdure.cli.terminal import wording

            output.note(wording.request(approved))
            asking.confirm("Approve?")
        handle.approve(approval.id, args=edited, reason=reason, by=by)
    _report("approved", approved, as_json)


def reject(
    given: Id,
    words: Annotated[str, typer.Argument(metavar="REASON", help="The model reads it.")] = "",
    reason: Annotated[str, typer.Option(metavar="TEXT", help="The same, as an option.")] = "",
    by: By = None,
    as_json: Json = False,
) -> None:
    """Refuse a tool call or a question."""
    if words and reason:
        raise errors.DefinitionError("Give the reason once: as REASON or as --reason.")
    with client() as runtime:
        handle, approval = _named(runtime, given)
        handle.reject(words or reason, approval.id, by=by)
    _report("rejected", approval, as_json)


def answer(
    given: Id,
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="The answer, or - for standard input.")],
    by: By = None,
    as_json: Json = False,
) -> None:
    """Answer an agent's question, or name the next speaker."""
    text = read_text(" ".join(words))
    with client() as runtime:
        handle, approval = _named(runtime, given)
        # Any answer would count as consent, "no" included.
        if approval.kind == "tool":
            raise errors.ApprovalError(
                f"{approval.id} is a tool call, not a question. Use `perdure approve` or `perdure reject`."
            )
        handle.answer(text, approval.id, by=by)
    _report("answered", approval, as_json)


def _named(runtime: "AgentRuntime", given: str) -> tuple["Handle", "Approval"]:
    """Find an approval by its id, or by the id of a run that waits for exactly one."""
    from perdure.core.names import run_of
    from perdure.sdk.client.approvals import find, the_one
    from perdure.sdk.history.reader import HistoryReader

    run_id = run_of(given := given.strip())
    handle = runtime.handle(run_id or given)
    pending = handle.get_status().pending_approvals
    reader = HistoryReader(run_on(runtime, connection_of(runtime).connect()).client)
    return handle, run_on(runtime, find(reader, given if run_id else the_one(pending, given)))


def _parse_like(before: Any, text: str) -> Any:
    """Parse a `--set` value according to the argument that it replaces.

    A string stays a string, so that the order `007` does not become a number. Anything else is read as
    JSON. If the argument was null or missing, invalid JSON is taken as a string.
    """
    from perdure.sdk import typed_json

    if isinstance(before, str):
        return text
    try:
        return typed_json.read_json(text, f"--set: {text[:100]!r}, in place of {json.dumps(before)[:100]},")
    except errors.DefinitionError:
        if before is None:
            return text
        raise


def _report(decision: str, approval: "Approval", as_json: bool) -> None:
    from perdure.cli.terminal import wording

    if as_json:
        output.print_json({**wording.approval_json(approval), "decision": decision})
    else:
        call = f": {approval.tool_name}({wording.exact(approval.args)})" if approval.kind == "tool" else ""
        output.say(f"{decision.capitalize()} {approval.id}{call}")
