"""Work out what a run had done before one of its turns. No worker is needed.

A turn is a model call of an agent with a loop, a member of a sequential team, a step of a pipeline or
a speaker in a discussion. Any other shape has only one.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from perdure.activities.storage.transcripts import TranscriptStore
from perdure.core import names
from perdure.core.activity_io import ModelCall, StoreTranscript, TranscriptDelta
from perdure.core.conversations import ConversationSnapshot
from perdure.core.errors import DefinitionError
from perdure.core.messages import Message, Summary, Transcript
from perdure.core.runs import Fork, RunInput, RunOutcome, RunState, StepResult, Task
from perdure.sdk.history.events import CHILD_ENDED, RUN_ENDED
from perdure.sdk.history.reader import HistoryReader
from perdure.workflows.strategies.group_chat import introductions

LOOPS = ("loop", "handoff", "supervisor")
DISCUSSIONS = ("swarm", "round_robin", "random", "manual")

CARRYING_VIEWS: dict[str, type[ModelCall | StoreTranscript]] = {
    names.MODEL_ACTIVITY: ModelCall,
    names.COMPACT_ACTIVITY: ModelCall,
    names.STORE_TRANSCRIPT_ACTIVITY: StoreTranscript,
}


@dataclass
class PastRun:
    """What a run has done so far."""

    run_id: str
    input: RunInput
    earlier: list[Message] = field(default_factory=list)
    """What was said before the run began."""
    own: list[Message] = field(default_factory=list)
    """What followed its prompt."""
    summary: Summary | None = None
    children: list[RunOutcome] = field(default_factory=list)
    """Those that have ended, in the order they were started."""
    outcome: RunOutcome | None = None
    """None while the run is open, and if it was terminated."""

    @property
    def last_turn(self) -> int:
        """The latest turn that can be done again, or done for the first time."""
        agent = self.input.agent
        if agent.shape in LOOPS:
            replies = self._replies()
            return len(replies) + (not replies or bool(self.own[replies[-1]].calls) or not self._has_answer())
        if agent.shape == "sequential":
            return self._after(len(list(takewhile(lambda child: child.is_success, self.children))))
        if agent.shape not in (*DISCUSSIONS, "pipeline"):
            return 1
        if not self.outcome:
            raise DefinitionError(
                f"Run {self.run_id} is open or was terminated, so a {agent.shape} can be forked only with "
                "turn=1. Cancel an open run first, or fork one of its sub-agents by its own id."
            )
        return self._after(len(self._standing_steps()) if agent.steps is not None else self.outcome.turns)

    def before(self, turn: int) -> Fork:
        fork, shape = Fork(run_id=self.run_id, turn=turn), self.input.agent.shape
        if turn == 1:
            return fork
        if shape in LOOPS:
            return self._loop(fork)
        if shape == "pipeline":
            steps = self._standing_steps()[: turn - 1]
            agents = sum(bool(step.agent) for step in (self.input.agent.steps or ())[: turn - 1])
            return fork.replace(steps=tuple(steps), progress=_with(self.children[:agents]))
        progress = _with(self.children[: turn - 1])
        return fork.replace(progress=progress) if shape == "sequential" else self._discussion(fork, progress)

    def _after(self, finished: int) -> int:
        return max(1, finished) if self.outcome and self.outcome.is_success else finished + 1

    def _has_answer(self) -> bool:
        return self.own[-1].role == "assistant"

    def _replies(self) -> list[int]:
        return [index for index, message in enumerate(self.own) if message.role == "assistant"]

    def _standing_steps(self) -> list[StepResult]:
        steps = self.outcome.steps if self.outcome else ()
        return list(takewhile(lambda step: step.status == "completed", steps))

    def _loop(self, fork: Fork) -> Fork:
        kept = self.own[: (*self._replies(), len(self.own))[fork.turn - 1]]
        tasks = self._tasks(kept)
        started = {message.child for message in kept} | {task.run_id for task in tasks}
        capped = {tool.name for tool in self.input.agent.tools if tool.max_calls is not None}
        progress = _with([child for child in self.children if child.run_id in started]).replace(
            turns=fork.turn - 1,
            tool_counts=dict(Counter(c.name for message in kept for c in message.calls if c.name in capped)),
            tasks=tasks,
        )
        return fork.replace(messages=tuple(kept), progress=progress)

    def _tasks(self, kept: Sequence[Message]) -> tuple[Task, ...]:
        """A supervisor's tasks. One that was in the background then is kept as it later ended."""
        if self.input.agent.shape != "supervisor":
            return ()
        results = [message for message in self.own if message.role == "tool"]
        waited_for = {message.child for message in results if message.name == "create_task"}
        as_tools = {tool.name for tool in self.input.agent.tools}
        waited_for |= {message.child for message in results if message.name in as_tools}
        background = [child for child in self.children if child.run_id not in waited_for]
        tasks = []
        for message in kept:
            if message.role != "tool" or message.name != "create_task" or not message.is_json:
                continue
            about = json.loads(message.content)
            task = Task(id=about["task_id"], agent=about["agent"], run_id=message.child)
            if not task.run_id:
                child = next((child for child in background if child.agent == task.agent), None)
                if child is None or not self.outcome:
                    raise DefinitionError(
                        f"Run {self.run_id} started {task.id} in the background before that turn, and has "
                        "no result yet. Let it end or cancel it, or fork an earlier turn."
                    )
                background.remove(child)
                task = task.replace(run_id=child.run_id)
            notice = f'"task_id": "{task.id}"'
            told = any(m.child == task.run_id or (m.role == "user" and notice in m.content) for m in kept)
            tasks.append(task.replace(description=about["description"], reported=told))
        return tuple(tasks)

    def _discussion(self, fork: Fork, progress: RunState) -> Fork:
        end = 0
        for child in progress.children:
            if child.text:
                end = next(i for i in range(end, len(self.own)) if self.own[i].agent == child.agent) + 1
        last = progress.children[-1]
        speaker = last.agent
        if self.input.agent.shape == "swarm":  # Its `speaker` is the next, not the latest.
            following = self.children[fork.turn - 1 : fork.turn]
            speaker = following[0].agent if following else last.transfer_to or speaker
        return fork.replace(
            messages=tuple(self.own[:end]), progress=progress.replace(turns=fork.turn - 1, speaker=speaker)
        )


def _with(children: Sequence[RunOutcome]) -> RunState:
    launched = max((names.launch_number(child.run_id) for child in children), default=0)
    return RunState(children=tuple(children), launched=launched)


async def read_past(reader: HistoryReader, transcripts: TranscriptStore, run_id: str) -> PastRun:
    given = await reader.input(run_id)
    log = await _Log(reader, given).read(run_id)
    past = PastRun(run_id, given, summary=log.summary, outcome=log.outcome)
    past.earlier = [*await transcripts.stored(log.earlier.head), *log.earlier.tail]
    if outcome := log.outcome:
        # A sub-agent's outcome may leave out what it was handed.
        said = [*await transcripts.stored(outcome.transcript.head), *outcome.transcript.tail][outcome.start :]
    else:
        said = [*await transcripts.stored(log.latest.head), *log.latest.tail][log.earlier.length :]
    opening = len(introductions(given.agent)) if given.agent.shape in DISCUSSIONS else 0
    if not given.prompt and said[:1] and said[0].role == "user" and _checks_input(given):
        # Its input guardrail mended the request, so it began with that in place of the conversation.
        return replace(
            past, given=given.replace(prompt=(said[0],)), earlier=[], own=said[1:], children=log.ended
        )
    return replace(past, own=said[opening + len(given.prompt) :], children=log.ended)


def _checks_input(given: RunInput) -> bool:
    return any(rail.position == "input" for rail in given.agent.guardrails)


class _Log:
    """A run's transcript as its history shows it: whole up to the latest model call."""

    def __init__(self, reader: HistoryReader, given: RunInput) -> None:
        self._reader, self._awaits_turn = reader, bool(given.conversation)
        self.earlier = self.latest = given.transcript
        self.summary = given.transcript.summary
        self.outcome: RunOutcome | None = None
        self.ended = list(given.fork.progress.children) if given.fork else []
        if given.fork:
            self.latest = self.latest.replace(tail=(*self.latest.tail, *given.prompt, *given.fork.messages))

    async def read(self, run_id: str) -> "_Log":
        reader = self._reader
        temporal_run = (await reader.describe(run_id)).workflow_execution_info.first_run_id
        while temporal_run:
            events = [event async for page in reader.pages(run_id, temporal_run) for event in page]
            for event in events:
                kind = event.WhichOneof("attributes") or ""
                scheduled = event.activity_task_scheduled_event_attributes
                signal = event.workflow_execution_signaled_event_attributes
                if carrier := CARRYING_VIEWS.get(scheduled.activity_type.name):
                    work: ModelCall | StoreTranscript = await reader.decode(
                        scheduled.input.payloads[0], carrier
                    )
                    self.latest = extended(self.latest, work.view)
                    self.summary = work.view.summary
                elif signal.signal_name == names.TURN_SIGNAL and self._awaits_turn:
                    baton = await reader.decode(signal.input.payloads[0], ConversationSnapshot)
                    self.earlier = self.latest = baton.transcript
                    self.summary, self._awaits_turn = self.earlier.summary, False
                elif kind in CHILD_ENDED:
                    child_id = getattr(event, kind).workflow_execution.workflow_id
                    self.ended.append(await reader.outcome_in(event, child_id))
                elif kind in RUN_ENDED:
                    outcome = await reader.outcome_in(event, run_id)
                    self.outcome = outcome if outcome.transcript.length or outcome.steps else None
            temporal_run = events[
                -1
            ].workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        self.ended.sort(key=lambda child: names.launch_number(child.run_id))
        return self


def extended(latest: Transcript, view: TranscriptDelta) -> Transcript:
    """The transcript that a view stands for, given the one that the view before it stood for."""
    return Transcript(head=view.base, tail=(*latest.tail[: view.known], *view.new), summary=view.summary)
