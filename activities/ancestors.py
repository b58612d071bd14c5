"""Ask Temporal whether a run, or one above it, has been cancelled or paused.

Such a request reaches a sub-agent through its parents' workflow tasks. After a time with no worker,
the sub-agent's own task may come first, so work that must not start asks the server itself.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import (
    DescribeWorkflowExecutionResponse as Described,
    GetWorkflowExecutionHistoryReverseRequest,
)
from temporalio.client import Client

from perdure.activities.conversations import describe_if_open
from perdure.core import names
from perdure.core.activity_io import Call

HELD = "The run, or one above it, is paused or ending."

_RPC_TIMEOUT = timedelta(seconds=10)
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.005, 0.5


async def open_chain(
    run_id: str, describe: Callable[[str], Awaitable[Described | None]]
) -> list[Described] | None:
    """Describe a run and all above it. Returns None if one of them has ended or been cancelled.

    `describe` gives None for a run that has ended.
    """
    wanted = list(dict.fromkeys((run_id, names.root_of(run_id))))
    found = dict(zip(wanted, await asyncio.gather(*map(describe, wanted)), strict=True))
    chain: list[Described] = []
    while run := found[run_id] if run_id in found else await describe(run_id):
        if run.workflow_extended_info.cancel_requested:
            break
        chain.append(run)
        if run_id == names.root_of(run_id):
            return chain
        run_id = run.workflow_execution_info.parent_execution.workflow_id
    return None


async def is_held(client: Client, run_id: str, *, exact: bool = False) -> bool:
    """Whether nothing may start in a run, because it or one above it has ended, or is cancelled or paused.

    A signal stays out of history while a workflow task runs. With `exact`, such a task is waited for.
    """

    async def describe(workflow_id: str) -> Described | None:
        awaited, pause = None, _FIRST_POLL_SECONDS
        while found := await describe_if_open(client, workflow_id):
            started = found.raw_description.pending_workflow_task.started_time
            awaited = awaited or started
            if not (exact and started.seconds and started == awaited):
                return found.raw_description
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        return None

    chain = await open_chain(run_id, describe)
    return chain is None or any(await asyncio.gather(*(is_paused(client, run) for run in chain)))


async def must_wait(client: Client, run_id: str, call: Call, *, is_late: bool) -> bool:
    """Whether a call that has reached its worker must be handed back to its workflow unstarted.

    Temporal is asked only where the workflow may have been behind: about a call with effects that
    was approved, is a sub-agent's, or `is_late` because no worker took it at once.
    """
    if call.shielded or call.gated or call.role not in ("tool", "step"):
        return False
    if call.lineage.deadline and call.lineage.deadline <= datetime.now(UTC):
        return True
    has_waited = is_late or call.approved_by is not None
    may_be_behind = call.function.effect != "read" and (has_waited or bool(call.lineage.parents))
    return may_be_behind and await is_held(client, run_id, exact=has_waited)


async def is_paused(client: Client, run: Described) -> bool:
    """Read the latest pause or resume that no worker has seen yet, or else the run's memo."""
    info = run.workflow_execution_info
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=info.execution, maximum_page_size=16
    )
    is_behind = run.HasField("pending_workflow_task")
    while is_behind:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=_RPC_TIMEOUT
        )
        request.next_page_token = page.next_page_token
        is_behind = bool(page.next_page_token)
        for event in page.history.events:
            signal = event.workflow_execution_signaled_event_attributes.signal_name
            if signal in (names.PAUSE_SIGNAL, names.RESUME_SIGNAL):
                return signal == names.PAUSE_SIGNAL
            is_task = event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
            is_behind &= not (is_task and event.event_id <= info.history_length)
    paused = info.memo.fields.get(names.PAUSED_MEMO)
    return bool(paused and paused.data and (await client.data_converter.decode([paused]))[0])
