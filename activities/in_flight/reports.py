"""The requests by which a worker tells Temporal about one activity.

The SDK would send them too, but it hides refusals, drops a result after ten seconds without a server,
and cannot speak for an attempt that has timed out. Each method here makes one try, and raises `RPCError`.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState, WorkflowExecutionStatus
from temporalio.api.failure.v1 import Failure
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError

from perdure.activities.rpc_errors import is_not_found
from perdure.core.activity_io import HeartbeatDetails

_RPC_TIMEOUT = timedelta(seconds=10)
_CUT_SHORT = (
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_CANCELED,
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_TERMINATED,
    WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_TIMED_OUT,
)


@dataclass(frozen=True)
class ActivityState:
    """What Temporal holds of an activity."""

    attempt: int = 0
    """Its current attempt, or 0 if the run is not waiting for it."""
    is_started: bool = False
    is_cancelled: bool = False
    """It or its run has been cancelled, or the run terminated or deleted."""
    follows_timeout: bool = False
    details: HeartbeatDetails = HeartbeatDetails()  # noqa: RUF009 - it is frozen

    @property
    def is_held(self) -> bool:
        """Whether a worker has answered for the current attempt."""
        return self.details.held_for >= self.attempt


class Reports:
    """Speaks for one activity: by its attempt's task token, or by its id once `token` is empty."""

    def __init__(self, client: Client, info: activity.Info, activity_id: str = "") -> None:
        self.token = b"" if info.is_local else info.task_token
        self.activity_id = activity_id or info.activity_id
        self._client, self._info = client, info
        self._converter = converter = client.data_converter
        if converter.payload_codec:
            self._converter = converter.with_context(
                ActivitySerializationContext(
                    namespace=info.namespace,
                    workflow_id=info.workflow_id,
                    workflow_type=info.workflow_type,
                    activity_type=info.activity_type,
                    activity_id=self.activity_id,
                    activity_task_queue=info.task_queue,
                    is_local=False,
                )
            )

    async def encode(self, value: Any) -> Payloads:
        """A value's payload. A large one is written to the payload store, which may raise `StoreError`."""
        return Payloads(payloads=await self._converter.encode([value]))

    async def heartbeat(self, details: HeartbeatDetails) -> bool:
        """Send a heartbeat, and return whether the activity has been asked to stop."""
        kinds = (api.RecordActivityTaskHeartbeatRequest, api.RecordActivityTaskHeartbeatByIdRequest)
        answer = await self._send("record_activity_task_heartbeat", kinds, details=await self.encode(details))
        return bool(answer.cancel_requested)

    async def complete(self, result: Payloads) -> None:
        kinds = (api.RespondActivityTaskCompletedRequest, api.RespondActivityTaskCompletedByIdRequest)
        await self._send("respond_activity_task_completed", kinds, result=result)

    async def fail(self, error: BaseException, details: HeartbeatDetails) -> None:
        await self._converter.encode_failure(error, failure := Failure())
        if not self.token:  # Temporal drops the details of a failure that is sent by id.
            await self.heartbeat(details)
        kinds = (api.RespondActivityTaskFailedRequest, api.RespondActivityTaskFailedByIdRequest)
        fields = {"failure": failure, "last_heartbeat_details": await self.encode(details)}
        await self._send("respond_activity_task_failed", kinds, **fields)

    async def cancelled(self) -> None:
        kinds = (api.RespondActivityTaskCanceledRequest, api.RespondActivityTaskCanceledByIdRequest)
        await self._send("respond_activity_task_canceled", kinds)

    async def state(self) -> ActivityState:
        run = WorkflowExecution(
            workflow_id=self._info.workflow_id or "", run_id=self._info.workflow_run_id or ""
        )
        request = api.DescribeWorkflowExecutionRequest(namespace=self._client.namespace, execution=run)
        try:
            found = await self._client.workflow_service.describe_workflow_execution(
                request, timeout=_RPC_TIMEOUT
            )
        except RPCError as error:
            if is_not_found(error):
                return ActivityState(is_cancelled=True)
            raise
        info = found.workflow_execution_info
        own = next((each for each in found.pending_activities if each.activity_id == self.activity_id), None)
        if not own or info.HasField("close_time"):
            is_cancelled = info.status in _CUT_SHORT or found.workflow_extended_info.cancel_requested
            return ActivityState(is_cancelled=is_cancelled)
        payloads = own.heartbeat_details.payloads
        details = await self._converter.decode(payloads, [HeartbeatDetails]) if payloads else ()
        return ActivityState(
            attempt=own.attempt,
            is_started=own.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED,
            is_cancelled=own.state == PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED,
            follows_timeout=own.last_failure.HasField("timeout_failure_info"),
            details=details[0] if details else HeartbeatDetails(),
        )

    async def _send(self, method: str, kinds: tuple[type, type], **fields: Any) -> Any:
        client, info = self._client, self._info
        fields |= {"namespace": client.namespace, "identity": client.identity}
        if self.token:
            request = kinds[0](task_token=self.token, **fields)
        else:
            ids = {"workflow_id": info.workflow_id, "run_id": info.workflow_run_id}
            method, request = f"{method}_by_id", kinds[1](activity_id=self.activity_id, **ids, **fields)
        return await getattr(client.workflow_service, method)(request, timeout=_RPC_TIMEOUT)
