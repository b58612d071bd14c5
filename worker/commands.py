"""Adjust the commands of workflows to this worker. Replay compares nothing that is changed here."""

from datetime import timedelta
from typing import Any

from temporalio import worker, workflow

from perdure.core.activity_io import TASK_TIMEOUT_SECONDS, Call
from perdure.worker.settings import Settings
from perdure.workflows.run_state import NO_TIMEOUT

_MODEL_TAKEOVER_SECONDS, _EMBEDDED_MODEL_TAKEOVER_SECONDS = 10, 6


class Commands(worker.Interceptor):
    """Sets heartbeat timeouts from the worker's settings, and empties the commands of a replay.

    Those are never sent, but the SDK would write their large arguments to the payload store again.
    """

    def __init__(self, settings: Settings, *, is_embedded: bool) -> None:
        usual = _EMBEDDED_MODEL_TAKEOVER_SECONDS if is_embedded else _MODEL_TAKEOVER_SECONDS
        # The rest is for the retry, its grace and the fetching of the transcript, or for asking the worker.
        self.short = _timeout(settings.model_takeover_seconds or usual, rest=3.5)
        self.long = _timeout(settings.tool_takeover_seconds, rest=6)

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        commands = self

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(_Outbound(outbound, commands))

        return Inbound


def _timeout(takeover_seconds: float, *, rest: float) -> timedelta:
    return timedelta(seconds=takeover_seconds - min(rest, 0.35 * takeover_seconds))


class _Outbound(worker.WorkflowOutboundInterceptor):
    def __init__(self, next: worker.WorkflowOutboundInterceptor, commands: Commands) -> None:
        super().__init__(next)
        self._commands = commands
        self._first_task: int | None = None
        """The length of history in the first task in which this copy of the run issued a new command."""

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        if input.start_to_close_timeout == NO_TIMEOUT and not input.heartbeat_timeout:
            has_effects = isinstance(call := input.args[0], Call) and call.has_effects
            input.heartbeat_timeout = self._commands.long if has_effects else self._commands.short
        return self.next.start_activity(self._unless_replayed(input))

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        if self._unless_replayed(input).args and self._may_be_retry():
            input.args = [input.args[0].replace(may_be_retry=True)]
        return self.next.start_local_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        return await self.next.start_child_workflow(self._unless_replayed(input))

    async def signal_external_workflow(self, input: worker.SignalExternalWorkflowInput) -> None:
        await self.next.signal_external_workflow(self._unless_replayed(input))

    def _unless_replayed(self, input: Any) -> Any:
        if workflow.unsafe.is_replaying():
            input.args = []
        elif self._first_task is None:
            self._first_task = workflow.info().get_current_history_length()
        return input

    def _may_be_retry(self) -> bool:
        """A retried task is always the first of a fresh copy of the run, and comes after a timeout."""
        info = workflow.info()
        waited = (workflow.now() - info.workflow_start_time).total_seconds()
        return self._first_task == info.get_current_history_length() and waited >= TASK_TIMEOUT_SECONDS
