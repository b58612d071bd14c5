"""Tool calls as Conductor's API reports them: only those that ran, each with its result."""

from perdure.core.base import JsonObject
from perdure.core.events import Event, EventType
from perdure.gateway.conductor.schemas import Task
from perdure.gateway.conductor.tasks.bridge import reference
from perdure.sdk.client.result import ToolCallResult


class Pairing:
    """Matches each tool result with its call's arguments. It must be given a run's events in order."""

    def __init__(self) -> None:
        self._asked: dict[tuple[str, str], JsonObject] = {}

    def read(self, event: Event) -> ToolCallResult | None:
        """The call that this event finishes, if any."""
        key = (event.workflow_id, event.call_id)
        if event.type in (EventType.TOOL_CALL, EventType.WAITING, EventType.APPROVED):
            # A guardrail or an approver may have changed the model's arguments.
            self._asked[key] = self._asked.get(key, {}) if event.args is None else event.args
        elif event.type is EventType.TOOL_RESULT:
            args = self._asked.pop(key, {})
            if not event.not_run:
                return ToolCallResult(
                    event.tool_name, args, event.result, event.is_error, event.call_id, event.agent
                )
        return None


def call_task(run_id: str, call: ToolCallResult) -> Task:
    """A finished tool call as a Conductor task."""
    result = (
        call.result
        if isinstance(call.result, dict)
        else {"error" if call.is_error else "result": call.result}
    )
    return Task(
        task_id=f"{call.agent}:{call.id}",
        task_type=call.name,
        reference_task_name=reference(call.id),
        workflow_instance_id=run_id,
        # Clients would report a FAILED task as the reason why the run failed.
        status="COMPLETED_WITH_ERRORS" if call.is_error else "COMPLETED",
        input_data=call.args,
        output_data=result,
    )
