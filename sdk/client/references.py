"""Ask Temporal which workflows and schedules exist, and which files of the payload store they claim.

A claim is what Temporal records in place of a large payload. It is never encrypted, so finding one needs
no key or codec. Most claims are on the folder of the workflow that has them, with these exceptions:

- A scheduled run claims its input in its schedule's folder.
- A schedule, and the next run that it starts, claim the result of the run before.
- A parent and its child can claim the child's input and result in each other's folders.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from typing import TypeVar

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure.core.errors import RunNotFoundError, UnreadableError
from perdure.sdk.history.listing import listed
from perdure.sdk.history.reader import HistoryReader, continued_from

T = TypeVar("T")

SCHEDULER_PREFIX = "temporal-sys-scheduler:"
"""Followed by a schedule's id, the id of the workflow in which Temporal keeps that schedule."""

_CLAIM = re.compile(rb'claim_?data"[^}]*?"([\w-]{1,100}/[0-9a-f]{64})"', re.IGNORECASE)
_SCHEDULED = re.compile(r"(.+)-\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
_AT_ONCE = 8


def claims_in(*messages: Message) -> set[str]:
    """The keys that are claimed anywhere in these messages, even inside another payload."""
    return {key.decode() for message in messages for key in _CLAIM.findall(message.SerializeToString())}


async def refers_to(reader: HistoryReader, events: Iterable[HistoryEvent], folder: str) -> bool:
    """Whether events name a file of a folder, in a claim or in any payload that this client can decrypt."""
    key, codec = re.compile(rf"{folder}/[0-9a-f]{{64}}".encode()), reader.converter.payload_codec
    for event in events:
        if key.search(event.SerializeToString()):
            return True
        for payload in _payloads_in(event):
            if codec and not payload.external_payloads:
                with suppress(UnreadableError):
                    if any(key.search(each.data) for each in await codec.decode([payload])):
                        return True
    return False


def _payloads_in(value: object) -> Iterator[Payload]:
    if isinstance(value, Payload):
        yield value
    elif isinstance(value, Message):
        yield from _payloads_in([field for _, field in value.ListFields()])
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _payloads_in(each)


def schedule_scope(run_id: str) -> str:
    """For a scheduled run, the id to which its schedule adds each time. Otherwise an empty string."""
    return found[1] if (found := _SCHEDULED.fullmatch(run_id)) else ""


async def for_each(
    items: Iterable[T], act: Callable[[T], Awaitable[object]], at_once: int = _AT_ONCE
) -> None:
    """Act on a few items at a time. The first error stops the rest."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            await act(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def info_of(reader: HistoryReader, workflow_id: str) -> WorkflowExecutionInfo | None:
    """The latest execution of any workflow, open or closed, or None. Unlike a list, this never lags."""
    request = api.DescribeWorkflowExecutionRequest(
        namespace=reader.client.namespace, execution=WorkflowExecution(workflow_id=workflow_id)
    )
    with suppress(RunNotFoundError):
        described = await reader.ask("", reader.client.workflow_service.describe_workflow_execution, request)
        return described.workflow_execution_info
    return None


async def events_of(
    reader: HistoryReader, execution: WorkflowExecution, page_size: int = 0
) -> AsyncGenerator[HistoryEvent, None]:
    """The events of any workflow's execution. There are none once it has expired."""
    request = api.GetWorkflowExecutionHistoryRequest(
        namespace=reader.client.namespace,
        execution=execution,
        skip_archival=True,
        maximum_page_size=page_size,
    )
    with suppress(RunNotFoundError):
        while True:
            page = await reader.ask(
                "", reader.client.workflow_service.get_workflow_execution_history, request
            )
            for event in page.history.events:
                yield event
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token


async def first_event(reader: HistoryReader, execution: WorkflowExecution) -> HistoryEvent:
    """The event that started an execution. It is blank if that has expired."""
    async with aclosing(events_of(reader, execution, 1)) as events:
        return await anext(events, HistoryEvent())


async def claims_of(reader: HistoryReader, execution: WorkflowExecution) -> set[str]:
    """The keys that an execution's history claims."""
    return {key async for event in events_of(reader, execution) for key in claims_in(event)}


async def executions_of(reader: HistoryReader, workflow_id: str) -> list[WorkflowExecution]:
    """Every retained execution with this id: the latest and those that it continues, then any other."""
    found: dict[str, WorkflowExecution] = {}
    latest = await info_of(reader, workflow_id)
    temporal_run = latest.execution.run_id if latest else ""
    while temporal_run:
        found[temporal_run] = execution = WorkflowExecution(workflow_id=workflow_id, run_id=temporal_run)
        temporal_run = continued_from(await first_event(reader, execution))
    query = f"WorkflowId = '{workflow_id}'"
    if workflow_id.startswith(SCHEDULER_PREFIX):
        query += " AND TemporalNamespaceDivision = 'TemporalScheduler'"
    async for info in listed(reader, query):
        found.setdefault(info.execution.run_id, info.execution)
    return list(found.values())


async def schedule_ids(reader: HistoryReader) -> list[str]:
    """The ids of all the namespace's schedules, whoever made them. The list lags slightly."""
    request, found = api.ListSchedulesRequest(namespace=reader.client.namespace), []
    while True:
        page = await reader.ask("", reader.client.workflow_service.list_schedules, request)
        found += [entry.schedule_id for entry in page.schedules]
        if not page.next_page_token:
            return found
        request.next_page_token = page.next_page_token


async def schedule_of(reader: HistoryReader, schedule_id: str) -> api.DescribeScheduleResponse | None:
    """Describe any schedule, or return None."""
    request = api.DescribeScheduleRequest(namespace=reader.client.namespace, schedule_id=schedule_id)
    with suppress(RunNotFoundError):
        return await reader.ask("", reader.client.workflow_service.describe_schedule, request)
    return None


def latest_runs(schedule: api.DescribeScheduleResponse) -> list[WorkflowExecution]:
    """The runs that a schedule started last, which Temporal's list may not have yet."""
    started = (action.start_workflow_result for action in schedule.info.recent_actions)
    return [each for each in (*started, *schedule.info.running_workflows) if each.workflow_id]
