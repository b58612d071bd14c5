"""Read one run's history as events. They cost no writes, and are the same whenever they are read."""

from collections.abc import AsyncIterator
from typing import Any

from temporalio.api.common.v1 import Memo, Payload
from temporalio.api.history.v1 import HistoryEvent

from perdure.activities.storage.transcripts import TranscriptStore
from perdure.core import names, step_protocol, turns
from perdure.core.activity_io import CallResult, Compacted, Turn
from perdure.core.approvals import Approval
from perdure.core.base import Json
from perdure.core.events import Event, EventType
from perdure.core.runs import RunInput, RunOutcome, Status
from perdure.sdk.history.reader import HistoryReader

_ENDINGS = ("completed", "failed", "canceled", "terminated", "timed_out")
RUN_ENDED = {f"workflow_execution_{how}_event_attributes" for how in _ENDINGS}
CHILD_ENDED = {f"child_{ending}" for ending in RUN_ENDED}
ACTIVITY_ENDED = {f"activity_task_{how}_event_attributes" for how in (*_ENDINGS, "cancel_requested")}


class EventProjection:
    """Feed it a run's history in order, through any continue-as-new."""

    def __init__(self, reader: HistoryReader, transcripts: TranscriptStore, run_id: str) -> None:
        self._reader, self._transcripts, self._run_id = reader, transcripts, run_id
        self.input: RunInput
        self.turn: Turn | None = None
        """The model's reply in the history event last read."""
        self._activities: dict[int, tuple[str, str]] = {}
        self._transfers: set[str] = set()
        self._transfer_calls: set[str] = set()

    async def read(self, event: HistoryEvent) -> list[Event]:
        kind = event.WhichOneof("attributes") or ""
        self.turn = None
        if kind.startswith("workflow_task"):
            return []
        return [found async for found in self._events(event, kind, getattr(event, kind))]

    async def _events(self, event: HistoryEvent, kind: str, about: Any) -> AsyncIterator[Event]:
        decode = self._reader.decode
        match kind.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                self.input = await decode(about.input.payloads[0], RunInput)
                self._transfers = set(turns.transfer_targets(self.input.agent, self.input.peers))
                self._activities.clear()
            case "activity_task_scheduled":
                is_turn = about.activity_type.name == names.MODEL_ACTIVITY
                model = await decode(event.user_metadata.summary, str) if is_turn else ""
                self._activities[event.event_id] = (about.activity_type.name, model)
                if is_turn:
                    yield Event(type=EventType.THINKING, name=model)
            case "activity_task_completed":
                activity, model = self._activities.pop(about.scheduled_event_id)
                if activity == names.MODEL_ACTIVITY:
                    for found in self._turn(await decode(about.result.payloads[0], Turn), model):
                        yield found
                elif activity == names.CALL_ACTIVITY and (
                    result := await self._result(about.result.payloads[0])
                ):
                    yield result
                elif activity == names.COMPACT_ACTIVITY:
                    compacted = await decode(about.result.payloads[0], Compacted)
                    if compacted.summary:
                        text = "" if self.input.withholds_text else compacted.summary.text
                        yield Event(type=EventType.COMPACTION, content=text, usage=compacted.usage)
            case "marker_recorded" if "result" in about.details and about.details["result"].payloads:
                if result := await self._result(about.details["result"].payloads[0]):
                    yield result
            case "workflow_properties_modified":
                async for found in self._notes(about.upserted_memo):
                    yield found
            case "workflow_execution_signaled" if (
                about.signal_name == names.SEND_SIGNAL and about.input.payloads
            ):
                sent = await decode(about.input.payloads[0], object)
                if isinstance(sent, str):
                    yield Event(type=EventType.USER_MESSAGE, content=sent)
            case "start_child_workflow_execution_initiated":
                label = await self._reader.label(about.memo)
                yield Event(type=EventType.HANDOFF, target=label.agent, child_id=about.workflow_id)
            case _ if kind in CHILD_ENDED:
                child = await self._reader.outcome_in(event, about.workflow_execution.workflow_id)
                output = None if self.input.withholds_text else await self._output(child)
                yield _ending(EventType.AGENT_DONE, child, output).replace(
                    target=child.agent, child_id=child.run_id
                )
            case _ if kind in RUN_ENDED:
                outcome = await self._reader.outcome_in(event, self._run_id)
                if outcome.stop_reason.status in (Status.FAILED, Status.TIMED_OUT):
                    yield _ending(EventType.ERROR, outcome, None).replace(content=outcome.error)
                yield _ending(EventType.DONE, outcome, await self._output(outcome))

    def _turn(self, turn: Turn, model: str) -> list[Event]:
        self.turn, message = turn, turn.message
        text = "" if self.input.withholds_text else message.content
        step = None if self.input.withholds_text else step_protocol.as_written(message)
        self._transfer_calls = {call.id for call in message.calls if call.name in self._transfers}
        return [
            Event(
                type=EventType.MESSAGE,
                content=text,
                name=model,
                usage=turn.usage,
                attempt=turn.attempt,
                result=step,
            ),
            *(
                Event(type=EventType.TOOL_CALL, tool_name=call.name, call_id=call.id, args=call.args)
                for call in message.calls
                if call.id not in self._transfer_calls
            ),
        ]

    async def _result(self, payload: Payload) -> Event | None:
        outcome = await self._reader.decode(payload, CallResult)
        if not (outcome.is_final and outcome.call_id):
            return None
        return Event(
            type=EventType.TOOL_RESULT,
            tool_name=outcome.tool_name,
            call_id=outcome.call_id,
            result=(await self._transcripts.whole(outcome.value)).parsed,
            is_error=outcome.status != "ok",
        )

    async def _notes(self, changes: Memo) -> AsyncIterator[Event]:
        for key in sorted(changes.fields):
            if key == names.PAUSED_MEMO:
                paused = await self._reader.memo(changes, key, bool)
                yield Event(type=EventType.PAUSED if paused else EventType.RESUMED)
            elif key == names.EVENT_MEMO:
                note = await self._reader.memo(changes, key, Event)
                if note and note.call_id not in self._transfer_calls:
                    yield note
            elif key.startswith(names.APPROVAL_MEMO) and (
                asked := await self._reader.memo(changes, key, Approval)
            ):
                yield Event(
                    type=EventType.WAITING,
                    approval=asked,
                    approval_id=asked.id,
                    tool_name=asked.tool_name,
                    call_id=asked.call_id,
                    args=asked.args,
                    content=asked.prompt,
                )

    async def _output(self, outcome: RunOutcome) -> Json:
        return (await self._transcripts.whole(outcome.output)).parsed if outcome.output else None


def _ending(kind: EventType, outcome: RunOutcome, output: Json) -> Event:
    reason = outcome.stop_reason
    return Event(
        type=kind,
        output=output,
        status=reason.status,
        stop_reason=reason,
        error=outcome.error,
        usage=outcome.usage,
    )
