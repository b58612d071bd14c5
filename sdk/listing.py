"""Find runs, and the approvals that wait in any of them. No worker is needed."""

from collections.abc import AsyncIterator

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest

from perdure.core import names
from perdure.core.approvals import Approval
from perdure.core.errors import DefinitionError
from perdure.core.runs import Status
from perdure.sdk.history import Reader
from perdure.sdk.status import RunSummary, describe_open, pending_in, summary_of

_RUNS = f"WorkflowType = '{names.RUN_WORKFLOW}'"
_OPEN = "ExecutionStatus = 'Running'"
_CLOSED_AS = {
    Status.RUNNING: ("Running",),
    Status.PAUSED: ("Running",),
    Status.COMPLETED: ("Completed",),
    Status.FAILED: ("Failed",),
    Status.CANCELLED: ("Canceled", "Terminated", "Failed"),
    Status.TIMED_OUT: ("TimedOut", "Failed"),
}


async def listed(reader: Reader, query: str, page_size: int = 500) -> AsyncIterator[WorkflowExecutionInfo]:
    """Temporal's list, which follows the runs themselves by a moment."""
    request = ListWorkflowExecutionsRequest(
        namespace=reader.client.namespace, query=query, page_size=page_size
    )
    while True:
        page = await reader.ask("", reader.client.workflow_service.list_workflow_executions, request)
        for info in page.executions:
            yield info
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


async def runs(
    reader: Reader,
    *,
    agent: str | None,
    status: str | None,
    session_id: str | None,
    tenant: str | None,
    limit: int,
) -> list[RunSummary]:
    try:
        state = Status(status.strip().upper().replace("CANCELED", "CANCELLED")) if status else None
    except ValueError:
        raise DefinitionError(f"There is no status {status!r}. Use one of {', '.join(Status)}.") from None
    query = [_RUNS, "ParentWorkflowId IS NULL", "ExecutionStatus != 'ContinuedAsNew'"]
    if state:
        query.append(f"ExecutionStatus IN ({', '.join(map(repr, _CLOSED_AS[state]))})")
    if agent:
        # A slug holds no quote, so it is safe in a query.
        query.append(f"WorkflowId STARTS_WITH '{names.run_id_for(agent, '')}'")
    wanted = {"agent": agent, "status": state, "session_id": session_id, "tenant": tenant}
    found: list[RunSummary] = []
    async for info in listed(reader, " AND ".join(query), min(max(limit, 50), 1000)):
        summary = await summary_of(reader, info)
        if all(value is None or getattr(summary, name) == value for name, value in wanted.items()):
            found.append(summary)
        if len(found) >= limit:
            break
    return found[: max(limit, 0)]


async def inbox(reader: Reader, *, indexed: bool) -> list[Approval]:
    """Every pending approval, oldest first."""
    query = f"{_RUNS} AND {_OPEN}" + (f" AND {names.WAITING_ATTRIBUTE} = true" if indexed else "")
    candidates = [
        info.execution.workflow_id
        async for info in listed(reader, query)
        if indexed or any(key.startswith(names.APPROVAL_MEMO) for key in info.memo.fields)
    ]
    waiting = await describe_open(reader, candidates)
    approvals = [approval for run in waiting for approval in await pending_in(reader, run)]
    return sorted(approvals, key=lambda approval: approval.requested_at)
