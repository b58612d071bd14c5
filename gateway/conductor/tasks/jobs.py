"""A job is one attempt of a Temporal activity that a client carries out, completed asynchronously.

Its id names the workflow, the activity and the attempt, and its heartbeat details count what earlier
attempts did, so any gateway can take over any job.
"""

import re
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse
from temporalio.client import AsyncActivityCancelledError, AsyncActivityHandle
from temporalio.service import RPCError

from perdure.activities.attempts import DECLINED, failure
from perdure.activities.rpc_errors import is_not_found
from perdure.core import names
from perdure.core.activity_io import Call, CallResult, HeartbeatDetails
from perdure.core.errors import RunNotFoundError, StoreError
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader

_ID = re.compile(
    r"([\w.-]{1,255})~([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})~([0-9]{1,9})~([0-9]{1,9})", re.ASCII
)


class Lease(HeartbeatDetails):
    """The heartbeat details of a job."""

    renewals: int = 0
    """How often the client has said that it is still working."""


@dataclass(frozen=True)
class Job:
    """One activity attempt. `run_id` is its workflow id, and `temporal_run` is Temporal's run id."""

    reader: HistoryReader
    run_id: str
    temporal_run: str
    activity_id: str
    attempt: int
    call: Call
    lease: Lease
    started_at: datetime
    is_current: bool = True
    """False once this attempt has been given up, and another is due or under way."""

    @classmethod
    async def polled(cls, reader: HistoryReader, task: PollActivityTaskQueueResponse) -> Self | None:
        """The job for a polled activity. If the payload store cannot give its call, it is given back."""
        run, lease = task.workflow_execution, await _lease(reader, task.heartbeat_details)
        try:
            call = await reader.decode(task.input.payloads[0], Call)
        except StoreError as error:
            await _give_back(
                reader.client.get_async_activity_handle(task_token=task.task_token), lease, str(error), 1
            )
            return None
        started_at = task.started_time.ToDatetime(UTC)
        return cls(
            reader, run.workflow_id, run.run_id, task.activity_id, task.attempt, call, lease, started_at
        )

    @classmethod
    async def find(cls, reader: HistoryReader, task_id: str, call: Call | None = None) -> Self | None:
        """Look up a job by task id. Returns None if its call has ended or that attempt has not started.

        Passing `call` saves a read of the history. A malformed id raises `RunNotFoundError`.
        """
        if not (parts := _ID.fullmatch(task_id)):
            raise RunNotFoundError(f"There is no task {task_id[:200]!r}.")
        run_id, temporal_run, activity_id, attempt = parts.groups()
        described = await reader.describe(run_id, temporal_run)
        pending = next(
            (each for each in described.pending_activities if each.activity_id == activity_id), None
        )
        if not pending or pending.activity_type.name != names.CALL_ACTIVITY or pending.attempt < int(attempt):
            return None
        call = call or await _scheduled(reader, run_id, temporal_run, activity_id)
        if not call or call.function.kind != "remote":
            return None
        is_started = pending.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
        if pending.attempt == int(attempt) and not is_started:
            return None
        return cls(
            *(reader, run_id, temporal_run, activity_id, int(attempt), call),
            lease=await _lease(reader, pending.heartbeat_details),
            started_at=pending.last_started_time.ToDatetime(UTC),
            is_current=pending.attempt == int(attempt),
        )

    @property
    def id(self) -> str:
        """The task id that clients get, and that `find` reads."""
        return f"{self.run_id}~{self.temporal_run}~{self.activity_id}~{self.attempt}"

    @property
    def spent(self) -> int:
        """The number of earlier attempts that may have reached a client."""
        return self.attempt - 1 - self.lease.declined

    @property
    def is_overdue(self) -> bool:
        """Whether the attempt has run for longer than the function's timeout."""
        return (datetime.now(UTC) - self.started_at).total_seconds() > self.call.function.timeout_seconds

    async def finish(self, outcome: CallResult) -> None:
        await _unless_over(self._handle.complete(outcome, rpc_timeout=RPC_TIMEOUT))

    async def retry(self, why: str, delay: float) -> None:
        """Fail the attempt, so that Temporal starts another after `delay` seconds."""
        await _unless_over(
            self._handle.fail(failure(why, "tool_error", retry_in=delay), rpc_timeout=RPC_TIMEOUT)
        )

    async def give_back(self, why: str, delay: float = 0) -> None:
        """Return the job to its queue after `delay` seconds, without using up a retry."""
        await _give_back(self._handle, self.lease, why, delay)

    async def renew(self, *, by_client: bool) -> None:
        """Heartbeat the activity. Only a renewal `by_client` counts as a sign that the client is alive."""
        lease = self.lease.replace(renewals=self.lease.renewals + by_client)
        await _unless_over(self._handle.heartbeat(lease, rpc_timeout=RPC_TIMEOUT))

    @property
    def _handle(self) -> AsyncActivityHandle:
        return self.reader.client.get_async_activity_handle(
            workflow_id=self.run_id, run_id=self.temporal_run, activity_id=self.activity_id
        )


async def _give_back(handle: AsyncActivityHandle, lease: Lease, why: str, delay: float) -> None:
    # Heartbeat first: Temporal drops heartbeat details that are sent with a failure by activity id.
    await _unless_over(handle.heartbeat(lease.replace(declined=lease.declined + 1), rpc_timeout=RPC_TIMEOUT))
    await _unless_over(handle.fail(failure(why, DECLINED, retry_in=delay), rpc_timeout=RPC_TIMEOUT))


async def _lease(reader: HistoryReader, details: Payloads) -> Lease:
    return await reader.decode(details.payloads[0], Lease) if details.payloads else Lease()


async def _scheduled(reader: HistoryReader, run_id: str, temporal_run: str, activity_id: str) -> Call | None:
    scheduled = await reader.activity(run_id, temporal_run, activity_id)
    return call if scheduled and isinstance(call := await scheduled.argument(), Call) else None


async def _unless_over(request: Awaitable[Any]) -> None:
    """Await a request, ignoring an activity that has ended, as after a repeated update or a cancel."""
    try:
        with suppress(AsyncActivityCancelledError):
            await request
    except RPCError as error:
        if not is_not_found(error):
            raise
