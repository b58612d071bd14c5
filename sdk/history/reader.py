"""Read a run from Temporal: its description, its history and its ending. No worker is needed."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from temporalio.api.common.v1 import Memo, Payload, WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType, TaskQueueType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from perdure.activities.attempts import logger
from perdure.activities.rpc_errors import is_not_found
from perdure.core import names
from perdure.core.base import encodable
from perdure.core.errors import ConfigurationError, RunNotFoundError
from perdure.core.runs import RunInput, RunLabel, RunOutcome, StopReason

T = TypeVar("T")

RPC_TIMEOUT = timedelta(seconds=10)
_LONG_POLL = timedelta(seconds=30)
TRANSIENT = (
    *(RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED),
    *(RPCStatusCode.RESOURCE_EXHAUSTED, RPCStatusCode.UNKNOWN, RPCStatusCode.INTERNAL, RPCStatusCode.ABORTED),
    RPCStatusCode.NOT_FOUND,  # Where `is_absent` has said that it is not.
)


def not_found(run_id: str) -> RunNotFoundError:
    return RunNotFoundError(f"There is no run {run_id[:200]!r}. `perdure runs` lists them.")


def refused(client: Client, error: RPCError) -> ConfigurationError:
    address = client.service_client.config.target_host
    if error.status in TRANSIENT:
        return ConfigurationError(
            f"Temporal at {address} does not answer ({error}). Check that it is running."
        )
    return ConfigurationError(f"Temporal at {address} refused the request: {error}")


class HistoryReader:
    """A `patient` reader outlasts any outage of the server. Another gives up within seconds."""

    def __init__(self, client: Client, *, patient: bool = False) -> None:
        self.client = client
        self._patient = patient

    async def ask(
        self, run_id: str, call: Callable[..., Awaitable[T]], request: Any, wait: timedelta = RPC_TIMEOUT
    ) -> T:
        """Make a call that is safe to repeat."""
        started, warned = time.monotonic(), False
        while True:
            try:
                return await call(request, timeout=wait)
            except RPCError as error:
                if is_not_found(error):
                    raise not_found(run_id) from None
                overdue = time.monotonic() - started > RPC_TIMEOUT.total_seconds()
                if error.status not in TRANSIENT or (overdue and not self._patient):
                    raise refused(self.client, error) from None
                if overdue and not warned:
                    warned = True
                    logger.warning("Run %s: Temporal does not answer (%s). Still waiting.", run_id, error)
            await asyncio.sleep(0.2)

    async def describe(self, run_id: str, temporal_run: str = "") -> api.DescribeWorkflowExecutionResponse:
        request = api.DescribeWorkflowExecutionRequest(**self._about(run_id, temporal_run))
        described = await self.ask(run_id, self.client.workflow_service.describe_workflow_execution, request)
        if described.workflow_execution_info.type.name != names.RUN_WORKFLOW:
            raise not_found(run_id)
        return described

    async def is_polled(self, queue: str, since: datetime, *, for_workflows: bool = False) -> bool:
        """Temporal lists a poller for minutes after it has gone, so only one that polled lately counts."""
        request = api.DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
            if for_workflows
            else TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        described = await self.ask(queue, self.client.workflow_service.describe_task_queue, request)
        return any(poller.last_access_time.ToDatetime(UTC) > since for poller in described.pollers)

    async def pages(
        self, run_id: str, temporal_run: str = "", *, follow: bool = False, **options: Any
    ) -> AsyncIterator[list[HistoryEvent]]:
        """One Temporal run's history. With `follow`, go on until it closes."""
        request = api.GetWorkflowExecutionHistoryRequest(
            **self._about(run_id, temporal_run), wait_new_event=follow, skip_archival=True, **options
        )
        while True:
            call = self.client.workflow_service.get_workflow_execution_history
            page = await self.ask(run_id, call, request, _LONG_POLL if follow else RPC_TIMEOUT)
            if page.history.events:
                yield list(page.history.events)
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def backwards(self, run_id: str, temporal_run: str = "") -> AsyncIterator[HistoryEvent]:
        request = api.GetWorkflowExecutionHistoryReverseRequest(
            **self._about(run_id, temporal_run), maximum_page_size=16
        )
        while True:
            page = await self.ask(
                run_id, self.client.workflow_service.get_workflow_execution_history_reverse, request
            )
            for event in page.history.events:
                yield event
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def first_event(self, run_id: str, temporal_run: str = "") -> HistoryEvent:
        async for page in self.pages(run_id, temporal_run, maximum_page_size=1):
            return page[0]
        raise not_found(run_id)

    async def input(self, run_id: str) -> RunInput:
        """What the run was started with."""
        first_run = (await self.describe(run_id)).workflow_execution_info.first_run_id
        started = (await self.first_event(run_id, first_run)).workflow_execution_started_event_attributes
        return await self.decode(started.input.payloads[0], RunInput)

    async def outcome(self, run_id: str, temporal_run: str = "") -> RunOutcome:
        """Wait for the run to end, through any continue-as-new."""
        only_last = HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT
        while True:
            async for page in self.pages(
                run_id, temporal_run, follow=True, history_event_filter_type=only_last
            ):
                if not (
                    temporal_run := page[
                        -1
                    ].workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                ):
                    return await self.outcome_in(page[-1], run_id)

    async def outcome_in(self, event: HistoryEvent, run_id: str) -> RunOutcome:
        """Read the event that closed a run: its own, or its parent's record of it."""
        kind = event.WhichOneof("attributes") or ""
        attributes = getattr(event, kind)
        if "completed" in kind:
            return await self.decode(attributes.result.payloads[0], RunOutcome)
        reason, error = StopReason.CANCELLED, "The run was cancelled."
        if "failed" in kind:
            failure = await self.client.data_converter.decode_failure(attributes.failure)
            if isinstance(failure, ApplicationError) and failure.details:
                return RunOutcome.model_validate(failure.details[0])
            reason, error = StopReason.ERROR, str(failure)
        elif "terminated" in kind:
            reason, error = (
                StopReason.TERMINATED,
                f"The run was terminated. {getattr(attributes, 'reason', '')}",
            )
        elif "timed_out" in kind:
            reason, error = StopReason.TIMEOUT, "Temporal timed the run out."
        memo = (await self.describe(run_id)).workflow_execution_info.memo
        label = await self.label(memo)
        return await self.memo(memo, names.OUTCOME_MEMO, RunOutcome) or RunOutcome(
            run_id=run_id, agent=label.agent, stop_reason=reason, error=error.strip()
        )

    async def label(self, memo: Memo) -> RunLabel:
        return await self.memo(memo, names.LABEL_MEMO, RunLabel) or RunLabel(agent="")

    async def memo(self, memo: Memo, key: str, kind: type[T]) -> T | None:
        """An entry of a memo or of a change to one, in which a removed entry is null."""
        payload = memo.fields.get(key)
        if payload is None or not payload.data:
            return None
        entry: T | None = await self.decode(payload, kind | None)  # type: ignore[arg-type]
        return entry

    async def decode(self, payload: Payload, kind: type[T]) -> T:
        value: T = (await self.client.data_converter.decode([payload], [kind]))[0]
        return value

    def _about(self, run_id: str, temporal_run: str) -> dict[str, Any]:
        if not isinstance(run_id, str) or not 0 < len(run_id) < 256 or encodable(run_id) != run_id:
            raise not_found(str(run_id))
        execution = WorkflowExecution(workflow_id=run_id, run_id=temporal_run)
        return {"namespace": self.client.namespace, "execution": execution}
