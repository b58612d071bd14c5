"""Read from a recording all that came from outside the agent: replies, results, decisions and messages."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from perdure.activities.storage.transcripts import TranscriptStore
from perdure.core import names
from perdure.core.activity_io import Call, CallResult, Compacted, ModelCall, StoreTranscript, Turn
from perdure.core.approvals import Approval, Decision, decision_error
from perdure.core.conversations import ConversationSnapshot
from perdure.core.errors import DefinitionError
from perdure.core.messages import Message, Transcript
from perdure.core.model import RequestConfig
from perdure.core.runs import Fork, RunInput, RunOutcome, RunState, Status, StopReason
from perdure.sdk.history.export import Recording
from perdure.sdk.history.fork_state import extended

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """All that one model call was asked."""

    activity: str
    agent: str
    model: str
    frame: RequestConfig
    transcript: Transcript


class Requests:
    """Makes one run's requests whole, each of which names only what is new."""

    def __init__(self) -> None:
        self._frame, self._transcript = RequestConfig(), Transcript()

    def sealed(self, seal: StoreTranscript) -> None:
        self._transcript = extended(self._transcript, seal.view)

    def whole(self, activity: str, call: ModelCall) -> Request:
        is_own = activity != names.ASK_MODEL_ACTIVITY
        frame, transcript = call.frame or self._frame, extended(self._transcript, call.view)
        if is_own:
            self._frame, self._transcript = frame, transcript
        return Request(activity, call.agent, call.model.name, frame, transcript)


@dataclass
class Exchange:
    request: Request
    at: datetime
    reply: Turn | Compacted | ApplicationError | None = None
    """None if the call was cancelled."""
    sent: list[str] = field(default_factory=list)
    """What the user sent to the run between this call and the next."""


@dataclass
class Track:
    """The recording of one agent's run."""

    exchanges: list[Exchange] = field(default_factory=list)
    results: dict[str, Message] = field(default_factory=dict)
    """Of its tools, by call id."""
    steps: list[tuple[Call, CallResult]] = field(default_factory=list)
    approvals: dict[str, Approval] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)
    outcome: RunOutcome | None = None


@dataclass
class Tape:
    run_id: str
    input: RunInput
    outcome: RunOutcome
    tracks: dict[str, Track]
    """By `path_of` their run."""
    sent_first: list[str]
    """What the user sent before any model call."""


def path_of(run_id: str, root_id: str) -> str:
    """Where a run is in its tree, whatever the id of that tree. The root's path is empty."""
    return ".".join(run_id.split(".")[root_id.count(".") + 1 :])


async def read_tape(recording: Recording, converter: DataConverter, transcripts: TranscriptStore) -> Tape:
    reader = _Reader(recording.workflow_id, converter, transcripts)
    for history in recording.histories:
        await reader.read(history.workflow_id, list(history.events))
    given, outcome = reader.input, reader.tracks[""].outcome
    if given is None or given.progress:
        raise DefinitionError("The recording lacks the start of its run. Write one with `perdure export`.")
    if not outcome or outcome.stop_reason.status in (Status.CANCELLED, Status.TIMED_OUT):
        raise DefinitionError(
            f"Run {recording.workflow_id} was open, cancelled or out of time when it was recorded, so a "
            "test could not repeat its end. Record a run that ended by itself."
        )
    exchanges = sorted((e for track in reader.tracks.values() for e in track.exchanges), key=lambda e: e.at)
    first: list[str] = []
    for at, text in reader.sent:
        next((each.sent for each in reversed(exchanges) if each.at <= at), first).append(text)
    return Tape(recording.workflow_id, given, outcome, reader.tracks, first)


class _Reader:
    def __init__(self, root_id: str, converter: DataConverter, transcripts: TranscriptStore) -> None:
        self._root_id, self._converter, self._transcripts = root_id, converter, transcripts
        self.input: RunInput | None = None
        self.tracks: dict[str, Track] = defaultdict(Track)
        self.sent: list[tuple[datetime, str]] = []

    async def read(self, run_id: str, events: list[HistoryEvent]) -> None:
        is_root, track = run_id == self._root_id, self.tracks[path_of(run_id, self._root_id)]
        requests, begun = Requests(), dict[int, Exchange | Call]()
        for event in events:
            kind, at = event.WhichOneof("attributes") or "", event.event_time.ToDatetime(UTC)
            about = getattr(event, kind)
            match kind.removesuffix("_event_attributes"):
                case "workflow_execution_started" if is_root and not self.input:
                    self.input = await self._decode(about.input.payloads[0], RunInput)
                case "activity_task_scheduled":
                    if work := await self._scheduled(about, requests, track, at):
                        begun[event.event_id] = work
                case "activity_task_completed" if work := begun.get(about.scheduled_event_id):
                    await self._completed(work, about.result.payloads[0], track)
                case "activity_task_failed" if isinstance(
                    work := begun.get(about.scheduled_event_id), Exchange
                ):
                    error = await self._converter.decode_failure(about.failure)
                    work.reply = error if isinstance(error, ApplicationError) else None
                case "workflow_properties_modified":
                    for key, payload in about.upserted_memo.fields.items():
                        if key.startswith(names.APPROVAL_MEMO) and payload.data:
                            asked: Approval | None = await self._decode(payload, Approval | None)  # type: ignore[arg-type]
                            track.approvals |= {asked.id: asked} if asked else {}
                case "workflow_execution_signaled" if about.input.payloads:
                    await self._signal(about.signal_name, about.input.payloads[0], track, at, is_root)
                case "workflow_execution_completed":
                    await self._ended(await self._decode(about.result.payloads[0], RunOutcome), track)
                case "workflow_execution_failed":
                    error = await self._converter.decode_failure(about.failure)
                    if isinstance(error, ApplicationError) and error.type in tuple(StopReason):
                        await self._ended(RunOutcome.model_validate(error.details[0]), track)

    async def _scheduled(
        self, about: Any, requests: Requests, track: Track, at: datetime
    ) -> Exchange | Call | None:
        activity, payload = about.activity_type.name, about.input.payloads[0]
        if activity in (names.MODEL_ACTIVITY, names.ASK_MODEL_ACTIVITY, names.COMPACT_ACTIVITY):
            track.exchanges.append(
                Exchange(requests.whole(activity, await self._decode(payload, ModelCall)), at)
            )
            return track.exchanges[-1]
        if activity == names.STORE_TRANSCRIPT_ACTIVITY:
            requests.sealed(await self._decode(payload, StoreTranscript))
        elif activity == names.CALL_ACTIVITY and (call := await self._decode(payload, Call)).role == "step":
            return call
        return None

    async def _completed(self, work: Exchange | Call, payload: Payload, track: Track) -> None:
        if isinstance(work, Call):
            if (outcome := await self._decode(payload, CallResult)).is_final:
                track.steps.append((work, outcome))
        elif work.request.activity == names.COMPACT_ACTIVITY:
            work.reply = await self._decode(payload, Compacted)
        else:
            work.reply = await self._decode(payload, Turn)

    async def _signal(self, name: str, payload: Payload, track: Track, at: datetime, is_root: bool) -> None:
        if name == names.SEND_SIGNAL and is_root:
            if isinstance(text := await self._decode(payload, object), str):
                self.sent.append((at, text))
        elif name == names.TURN_SIGNAL and self.input and self.input.conversation:
            baton = await self._decode(payload, ConversationSnapshot)
            # The size of the conversation's last request decides whether the run begins by compacting.
            kept = Fork(run_id=baton.run_id, progress=RunState(context_tokens=baton.context_tokens))
            self.input = self.input.replace(transcript=baton.transcript, conversation="", fork=kept)
        elif name == names.DECIDE_SIGNAL:
            try:
                decision = await self._decode(payload, Decision)
            except (ValidationError, RuntimeError):
                return
            if (asked := track.approvals.get(decision.id)) and not decision_error(asked, decision, at):
                track.decisions.setdefault(decision.id, decision)

    async def _ended(self, outcome: RunOutcome, track: Track) -> None:
        said = (*await self._transcripts.stored(outcome.transcript.head), *outcome.transcript.tail)
        track.results = {message.call_id: message for message in said if message.role == "tool"}
        track.outcome = outcome

    async def _decode(self, payload: Payload, kind: type[T]) -> T:
        value: T = (await self._converter.decode([payload], [kind]))[0]
        return value
