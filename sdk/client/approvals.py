"""Send a person's decision on an approval, and confirm that no other decision came first."""

import asyncio
import getpass
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from perdure.activities.backoff import delays
from perdure.activities.tools.schemas import schema_checker
from perdure.core import names
from perdure.core.activity_io import TASK_TIMEOUT_SECONDS
from perdure.core.approvals import AlreadyDecidedError, Approval, Decision, decision_error
from perdure.core.errors import ApprovalError, DefinitionError, UnavailableError
from perdure.core.json_schema import unknown_keys
from perdure.core.problems import checking
from perdure.sdk.client.prompts import as_json
from perdure.sdk.client.signals import Signals
from perdure.sdk.history.decisions import ApprovalState, approval_states
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.history.status import describe_open, pending_in
from perdure.worker.retries import OUTAGE_SECONDS

_UNTAKEN = timedelta(seconds=1.5)


def the_one(approvals: Sequence[Approval], run_id: str) -> str:
    """The id of the only approval. Raises `ApprovalError` if there is none, or more than one."""
    if not approvals:
        raise ApprovalError(f"Run {run_id} is not waiting for a decision.")
    if len(approvals) > 1:
        listed = ", ".join(f"{approval.id} ({approval.tool_name})" for approval in approvals[:10])
        raise ApprovalError(
            f"Run {run_id} waits for {len(approvals)} decisions. Name one by its id: {listed}."
        )
    return approvals[0].id


async def find(reader: HistoryReader, approval_id: str) -> Approval:
    """An approval that is pending or has been decided. Otherwise raise `ApprovalError`, and say why not."""
    return (await _standing(reader, approval_id)).approval


async def decide(
    reader: HistoryReader, signals: Signals, approval_id: str, *, by: str | None, **verdict: Any
) -> Approval:
    """Signal a decision to its run, and return the approval that it answers.

    Raises `ApprovalError` unless this is the first valid decision, or the same person's repeat of it.
    """
    try:
        with checking("The decision is not valid"):
            fields = as_json({**verdict, "by": _user() if by is None else by}, "The decision")
            decision = Decision(id=approval_id, at=datetime.now(UTC), **fields)
    except DefinitionError as error:
        raise ApprovalError(str(error)) from None
    state = await _standing(reader, approval_id)
    approval = state.approval
    if not state.decision:
        if problem := decision_error(approval, decision, datetime.now(UTC)) or await _args_error(
            reader, approval, decision
        ):
            raise _refused(approval_id, problem)
        if await signals.send(approval.run_id, names.DECIDE_SIGNAL, decision):
            state = await _confirmed(reader, decision)
        else:
            state = await _standing(reader, approval_id)
    if state.decision and not decision.repeats(state.decision):
        note = "No worker has checked that edit yet. If it is refused, the request reopens. "
        raise AlreadyDecidedError(state.decision, note * state.has_unchecked_edit)
    return approval


async def _standing(reader: HistoryReader, approval_id: str) -> ApprovalState:
    for run in await describe_open(reader, [names.run_of(approval_id)]):
        for approval in await pending_in(reader, run, {}):
            if approval.id == approval_id:
                return ApprovalState(approval)
    state = (await approval_states(reader, [approval_id])).get(approval_id)
    if state and state.decision:
        return state
    raise _not_pending(approval_id, state)


def _not_pending(approval_id: str, state: ApprovalState | None) -> ApprovalError:
    why, now = "it is unknown", datetime.now(UTC)
    if state and (expiry := state.approval.expires_at) and expiry <= now:
        why = f"it expired at {expiry:%Y-%m-%d %H:%M:%S} UTC"
    elif state and (deadline := state.approval.deadline) and deadline <= now:
        why = f"its run ran out of time at {deadline:%Y-%m-%d %H:%M:%S} UTC"
    elif state and state.is_closed and state.approval.form is not None:
        why = "the call that asked no longer waits for it"
    elif state:
        why = "its run has been cancelled or has ended"
    return ApprovalError(
        f"Approval {approval_id[:300]!r} is not pending: {why}. "
        f"`perdure show {names.run_of(approval_id)[:300]}` tells what happened."
    )


def _refused(approval_id: str, problem: str) -> ApprovalError:
    return ApprovalError(f"Approval {approval_id} cannot be decided that way: {problem.rstrip('.')}.")


async def _args_error(reader: HistoryReader, approval: Approval, decision: Decision) -> str:
    """Why an approver's edited arguments fail the tool's schema, or "" if they pass.

    A worker checks them further, but none may be up.
    """
    if decision.args is None or not decision.approved or approval.kind != "tool":
        return ""
    tools = (await reader.definition(approval.run_id)).tools
    tool = next((tool for tool in tools if tool.name == approval.tool_name), None)
    if tool is None:
        return ""
    # A tool made from type hints takes no other names, though its schema does not say so.
    known = {**dict.fromkeys(approval.args, True), **tool.input_schema.get("properties", {})}
    closed = {"additionalProperties": False} if "properties" in tool.input_schema else {}
    schema = {**closed, **tool.input_schema, "properties": known}
    misspelt = set(unknown_keys(schema, decision.args)).difference(unknown_keys(schema, approval.args))
    return schema_checker(schema, "The tool's schema")(decision.args) or min(misspelt, default="")


async def _confirmed(reader: HistoryReader, sent: Decision) -> ApprovalState:
    """Poll history until it shows which decision came first and, if a worker is up, whether an edit passed.

    A signal appears in history only after the current workflow task has ended.
    """
    started, pauses = time.monotonic(), delays(0.005, 1)
    while True:
        waited = time.monotonic() - started
        state = (await approval_states(reader, [sent.id])).get(sent.id)
        for problem in (problem for each, problem in state.refused_edits if each == sent) if state else ():
            raise _refused(sent.id, f"{problem.rstrip('.')}. It is still open")
        if state and state.decision:
            if (
                not state.has_unchecked_edit
                or waited > 2 * TASK_TIMEOUT_SECONDS
                or await _lacks_worker(reader, names.run_of(sent.id))
            ):
                return state
        elif state and state.is_closed:
            raise _not_pending(sent.id, state)
        elif waited > OUTAGE_SECONDS + TASK_TIMEOUT_SECONDS:
            raise UnavailableError(
                f"The decision on {sent.id} is not confirmed yet. It is safe to send again."
            )
        await asyncio.sleep(next(pauses))


async def _lacks_worker(reader: HistoryReader, run_id: str) -> bool:
    """Whether a run has ended, or no worker has taken its task for a while."""
    for run in await describe_open(reader, [run_id]):
        task = run.pending_workflow_task
        waited = datetime.now(UTC) - task.original_scheduled_time.ToDatetime(UTC)
        return (
            run.HasField("pending_workflow_task") and not task.HasField("started_time") and waited > _UNTAKEN
        )
    return True


def _user() -> str:
    with suppress(KeyError, OSError):  # A container's user often has no name.
        return getpass.getuser()
    return ""
