"""Send a person's decision on an approval, and confirm that no other decision came first."""

import asyncio
import getpass
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from temporalio.service import RPCError

from perdure.activities.rpc_errors import is_not_found
from perdure.activities.tools.schemas import schema_checker
from perdure.core import names
from perdure.core.activity_io import TASK_TIMEOUT_SECONDS
from perdure.core.approvals import Approval, Decision, decision_error
from perdure.core.errors import ApprovalError, DefinitionError
from perdure.core.problems import checking
from perdure.sdk.client.prompts import as_json
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader, refused
from perdure.sdk.history.status import decisions_on, describe_open, pending_in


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


def pick(pending: Sequence[Approval], approval_id: str) -> Approval:
    """Return the pending approval with this id, or raise `ApprovalError`."""
    for approval in pending:
        if approval.id == approval_id:
            return approval
    raise _not_pending(approval_id)


def _not_pending(approval_id: str) -> ApprovalError:
    return ApprovalError(
        f"Approval {approval_id[:300]!r} is not pending: it is unknown, already decided or expired. "
        f"`perdure show {names.run_of(approval_id)[:300]}` tells what happened."
    )


async def decide(reader: HistoryReader, approval_id: str, *, by: str | None, **verdict: Any) -> Approval:
    """Signal a decision to its run, and return the approval that it answers.

    Raises `ApprovalError` unless this is the first valid decision on a pending approval.
    """
    try:
        with checking("The decision is not valid"):
            fields = as_json({**verdict, "by": _user() if by is None else by}, "The decision")
            decision = Decision(id=approval_id, at=datetime.now(UTC), **fields)
    except DefinitionError as error:
        raise ApprovalError(str(error)) from None
    runs = await describe_open(reader, [names.run_of(approval_id)])
    pending = await pending_in(reader, runs[0]) if runs else []
    approval = pick(pending, approval_id)
    if problem := decision_error(approval, decision, datetime.now(UTC)) or await _args_error(
        reader, approval, decision
    ):
        raise ApprovalError(f"Approval {approval_id} cannot be decided that way: {problem}.")
    temporal_run = runs[0].workflow_execution_info.execution.run_id
    try:
        run = reader.client.get_workflow_handle(approval.run_id, run_id=temporal_run)
        await run.signal(names.DECIDE_SIGNAL, decision, rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        raise _not_pending(approval_id) if is_not_found(error) else refused(reader.client, error) from None
    first = await _first_decision(reader, approval, temporal_run)
    if first and first != decision:
        how = "approved" if first.approved else "rejected"
        raise ApprovalError(f"Approval {approval_id} was {how} first, by {first.by or 'someone else'}.")
    return approval


async def _args_error(reader: HistoryReader, approval: Approval, decision: Decision) -> str:
    """Why an approver's edited arguments fail the tool's schema, or "" if they pass.

    The worker checks them too, but only here can they be corrected while the approval is still open.
    """
    if decision.args is None or not decision.approved:
        return ""
    tools = (await reader.input(approval.run_id)).agent.tools
    tool = next((tool for tool in tools if tool.name == approval.tool_name), None)
    if tool is None:
        return ""
    # A tool made from type hints takes no other names, though its schema does not say so.
    known = {**dict.fromkeys(approval.args, True), **tool.input_schema.get("properties", {})}
    closed = {"additionalProperties": False} if "properties" in tool.input_schema else {}
    schema = {**closed, **tool.input_schema, "properties": known}
    return schema_checker(schema, "The tool's schema")(decision.args)


async def _first_decision(reader: HistoryReader, approval: Approval, temporal_run: str) -> Decision | None:
    """Poll history for the first valid decision, or return None if none appears in time.

    A signal appears in history only after the current workflow task has ended.
    """
    waited, pause = 0.0, 0.005
    while waited < 2 * TASK_TIMEOUT_SECONDS:
        if first := (await decisions_on(reader, [approval], temporal_run)).get(approval.id):
            return first
        await asyncio.sleep(pause)
        waited, pause = waited + pause, min(2 * pause, 0.5)
    return None


def _user() -> str:
    with suppress(KeyError, OSError):  # A container's user often has no name.
        return getpass.getuser()
    return ""
