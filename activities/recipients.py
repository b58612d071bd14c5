"""Find the worker that Temporal gave an activity to, to ask what became of it.

A worker that has stopped cannot be asked. So one that stops with nothing left to report says so, by
polling its own queue once under the name `_FAREWELL`. Temporal lists pollers for five minutes.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    GetWorkflowExecutionHistoryReverseRequest,
    PollActivityTaskQueueRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.activities.backoff import delays
from perdure.core import names
from perdure.core.base import JsonObject

_FAREWELL = "stopped with nothing to report"
_FAREWELL_SECONDS = 3
_RPC_TIMEOUT = timedelta(seconds=10)


async def recipient(started_event_id: int) -> JsonObject:
    """Of the worker in this run's `ActivityTaskStarted` event: its own `queue`, and whether it `has_left`."""
    queue = await _worker_queue(started_event_id)
    return {"queue": queue, "has_left": bool(queue) and await _has_left(activity.client(), queue)}


async def say_farewell(client: Client, queue: str) -> None:
    """Tell runs that this worker, which has stopped, began no `once` call whose outcome Temporal lacks."""
    request = PollActivityTaskQueueRequest(
        namespace=client.namespace, task_queue=TaskQueue(name=queue), identity=_FAREWELL
    )
    poll = asyncio.create_task(
        client.workflow_service.poll_activity_task_queue(request, retry=True, timeout=_RPC_TIMEOUT)
    )
    with suppress(TimeoutError, RPCError):
        async with asyncio.timeout(_FAREWELL_SECONDS):
            for pause in delays(0.01, 0.5):
                await asyncio.sleep(pause)
                if await _has_left(client, queue):
                    break
    poll.cancel()
    await asyncio.gather(poll, return_exceptions=True)


async def _has_left(client: Client, queue: str) -> bool:
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    described = await client.workflow_service.describe_task_queue(request, retry=True, timeout=_RPC_TIMEOUT)
    return any(poller.identity == _FAREWELL for poller in described.pollers)


async def _worker_queue(started_event_id: int) -> str:
    client, info = activity.client(), activity.info()
    run = WorkflowExecution(workflow_id=info.workflow_id or "", run_id=info.workflow_run_id or "")
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=run, maximum_page_size=32
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=_RPC_TIMEOUT
        )
        for event in page.history.events:
            if event.event_id == started_event_id:
                queue = event.activity_task_started_event_attributes.identity.rpartition(" ")[2]
                return queue if queue.startswith(names.WORKER_QUEUE_PREFIX) else ""
        if not page.next_page_token:
            return ""
        request.next_page_token = page.next_page_token
