"""Start a new run from a turn of an earlier one, optionally with changes.

A fork is a root run with copies of all that it keeps, so either run can be deleted without the other.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, TypeVar

from perdure.activities.registry import Compiled
from perdure.activities.storage.transcripts import TranscriptStore
from perdure.core import limits, names
from perdure.core.base import Frozen, digest, encodable
from perdure.core.context_window import size_of
from perdure.core.definitions import AgentDef, ModelDef
from perdure.core.errors import DefinitionError, refuse_unknown
from perdure.core.messages import BlobRef, Message, SegmentRef, Transcript
from perdure.core.model import Model
from perdure.core.runs import FORMAT, Fork, RunInput, RunLabel, RunOptions
from perdure.core.turns import counts_after
from perdure.core.usage import Budget
from perdure.core.validation import validate
from perdure.sdk.client.connection import AnyAgent, RuntimeConnection
from perdure.sdk.client.handle import AsyncHandle
from perdure.sdk.client.placement import Placement
from perdure.sdk.client.prompts import read_prompt
from perdure.sdk.client.start import PreparedRun, opening_of, read_budget, start_run
from perdure.sdk.compiler import compile_agent
from perdure.sdk.history.fork_state import PastRun, read_past
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.parts.base import BaseAgent

Part = TypeVar("Part")


class ForkOptions(TypedDict, total=False):
    """What a fork changes. An option that is omitted, None or empty keeps the original's value."""

    turn: int | None
    """The first turn to do again, counted from 1. The default is the last, or 1 with a new `prompt`."""
    prompt: Any
    """Replaces the request."""
    model: str | Model | None
    """Replaces the agent's model and fallbacks or, in a team with no model, its members'."""
    instructions: str | None
    """Replaces the agent's instructions."""
    max_turns: int | None
    """Replaces the agent's limit. Turns kept from the original run count towards it."""
    agent: AnyAgent | None
    """Continue with this version of the agent, instead of the definition that the run started with."""
    budget: Budget | Mapping[str, float] | None
    """Limits what the fork itself spends."""
    idempotency_key: str | None
    """Forking the same run again with the same key returns the same fork."""
    stream: bool
    """Include token deltas in the fork's events."""


async def fork_run(link: RuntimeConnection, run_id: str, options: ForkOptions) -> AsyncHandle:
    """Implement `AsyncAgentRuntime.fork`."""
    refuse_unknown(options, ForkOptions.__annotations__, "A fork")
    changes = {name: value for name, value in options.items() if value is not None and value != ""}
    connection = await link.connect()
    reader = HistoryReader(connection.client)
    queue = (await reader.describe(run_id)).workflow_execution_info.task_queue
    past = await read_past(reader, link.transcripts, run_id)
    kept = past.before(_turn(past, changes))
    placed = await _place(link, past, kept, queue, changes)
    await link.require_workers_keys(placed, shares_conversation=False)
    # The original definition keeps its function fingerprints, so the fork calls the same closures.
    before, tenant = past.input, past.input.lineage.tenant
    agent = placed.definition_for(tenant) if "agent" in changes else placed.definition
    app = placed.app or before.lineage.app
    kept = kept.replace(progress=kept.progress.replace(tool_counts=counts_after(agent, kept.messages)))

    prompt, value, earlier, summary = before.prompt, before.value, past.earlier, past.summary
    if "prompt" in changes:
        prompt, value = read_prompt(agent, changes["prompt"])
        if not before.prompt:  # A member that was given the conversation has its request in the transcript.
            earlier = earlier[: _request_in(earlier)]
    unchanged = len(earlier) + (0 if "prompt" in changes else len(prompt) + len(kept.messages))
    summary = summary if summary and summary.upto <= unchanged else None

    key = changes.get("idempotency_key")
    unique = digest("fork", run_id, str(key), length=24) if key else secrets.token_hex(8)
    fork_id = names.run_id_for(agent.name, unique)
    budget = read_budget(changes.get("budget", before.budget))
    copier = Copier(link.transcripts, link.transcripts, fork_id)
    given = RunInput(
        format=FORMAT,
        agent=agent,
        prompt=await copier.copy(prompt),
        transcript=(await copier.transcript(earlier)).replace(summary=await copier.copy(summary)),
        value=await copier.copy(value),
        lineage=before.lineage.for_new_root().replace(app=app),
        options=RunOptions(
            stream=bool(changes.get("stream")),
            indexed=connection.indexed,
            history_events=link.settings.history_events,
            task_levels=before.options.task_levels,
        ),
        budget=budget,
        peers=before.peers,
        call_log=past.call_log,
        fork=await copier.copy(kept),
    )
    label = RunLabel(
        agent=agent.name, prompt=opening_of((*earlier, *prompt)), tenant=tenant, app=app, forked_from=run_id
    )
    return await start_run(link, PreparedRun(fork_id, given, label, placed))


def _request_in(messages: Sequence[Message]) -> int:
    """The index of the user's last message. Other agents' turns and handoff notes have that role too."""
    asked = (m.role == "user" and not m.agent for m in messages)
    return max((index for index, is_request in enumerate(asked) if is_request), default=0)


def _turn(past: PastRun, changes: Mapping[str, Any]) -> int:
    """The validated turn to fork from."""
    turn = changes.get("turn", 1 if "prompt" in changes else None)
    if turn is None and not past.input.agent.traits.turn:
        raise DefinitionError(
            f"Run {past.run_id} is {past.input.agent.shape}, so a fork does all of it again, tools included. "
            "Give turn=1 to do that, or fork one of its sub-agents by its own id."
        )
    if turn is None:
        return past.last_turn
    if type(turn) is not int or turn < 1:
        raise DefinitionError(f"`turn` must be a whole number from 1 up, not {turn!r}.")
    if turn > 1 and turn > (last := past.last_turn):
        turns = f"from turn 1 to turn {last}" if last > 1 else "only from turn 1"
        advice = " To keep a sub-agent's turns, fork it by its own id." if past.children else ""
        raise DefinitionError(f"Run {past.run_id} can be forked {turns}, not from turn {turn}.{advice}")
    if turn > 1 and "prompt" in changes and past.input.agent.traits.turn in ("member", "step"):
        raise DefinitionError(
            f"Only the first stage of {past.input.agent.name!r} reads the prompt, so a new one needs turn=1."
        )
    return turn


async def _place(
    link: RuntimeConnection, past: PastRun, kept: Fork, queue: str, changes: Mapping[str, Any]
) -> Placement:
    """The fork's agent, with `changes` applied, and its task queue."""
    if "agent" in changes:
        placed = await link.place(changes["agent"])
        _check_fit(past, kept, placed.definition)
    else:
        placed = Placement(Compiled(past.input.agent, {}), queue, is_local=False)
    agent, runnables = placed.compiled.definition, dict(placed.compiled.runnables)
    if "model" in changes:
        holder = compile_agent(BaseAgent(agent.name, model=changes["model"]))
        model = holder.definition.models[0]
        if model.function:
            # A separate origin distinguishes it from members' models of the same name.
            function = model.function.replace(origin=f"{model.function.origin}#fork")
            runnables[function.name, function.origin] = (function, changes["model"])
            model = model.replace(function=function)
            if not link.has_worker:
                raise DefinitionError('With worker=False, `model` must be a name, such as "openai/gpt-4o".')
        if not any(each.models or (each.router and each.router.model) for each in agent.walk()):
            raise DefinitionError(f"Agent {agent.name!r} calls no model, so there is none to replace.")
        agent = _with_model(agent, model)
    if "instructions" in changes:
        if not isinstance(changes["instructions"], str):
            raise DefinitionError("A fork's `instructions` must be text. Give a function through `agent`.")
        agent = _with_instructions(agent, encodable(changes["instructions"]))
    if "max_turns" in changes:
        if type(changes["max_turns"]) is not int:
            raise DefinitionError(f"`max_turns` must be a whole number, not {changes['max_turns']!r}.")
        agent = agent.replace(max_turns=changes["max_turns"])
    validate(agent)
    if agent.traits.turn in ("model_call", "speaker") and kept.turn > agent.max_turns:
        raise DefinitionError(
            f"Turn {kept.turn} is past the max_turns of {agent.name!r}, which is {agent.max_turns}. "
            "Give the fork a higher `max_turns`, or an earlier `turn`."
        )
    is_local = placed.is_local or (bool(runnables) and link.has_worker)
    return replace(placed, compiled=Compiled(agent, runnables), is_local=is_local)


def _check_fit(past: PastRun, kept: Fork, agent: AgentDef) -> None:
    """Raise unless `agent` has the shape and the stages that the kept turns assume."""

    def kind(each: AgentDef) -> tuple[object, ...]:
        if each.traits.runs_loop:
            return ()
        stages = [stage.name for stage in each.steps or each.agents]
        return (each.shape, sorted(stages) if each.traits.is_group_chat else stages[: kept.turn - 1])

    if kept.turn > 1 and kind(agent) != kind(past.input.agent):
        raise DefinitionError(
            f"Agent {agent.name!r} differs in shape or stages from the one that run {past.run_id} began "
            "with, so it cannot take over those turns. Fork with turn=1."
        )


def _with_model(agent: AgentDef, model: ModelDef) -> AgentDef:
    if agent.router and agent.router.model:
        return agent.replace(router=agent.router.replace(model=model))
    if agent.models and agent.traits.model:
        return agent.replace(models=(model,))
    steps = agent.steps and tuple(
        s.replace(agent=s.agent and _with_model(s.agent, model)) for s in agent.steps
    )
    return agent.replace(agents=tuple(_with_model(member, model) for member in agent.agents), steps=steps)


def _with_instructions(agent: AgentDef, text: str) -> AgentDef:
    if agent.router and agent.router.instructions:
        return agent.replace(router=agent.router.replace(instructions=text))
    if not agent.traits.model:
        raise DefinitionError(
            f"Agent {agent.name!r} is {agent.shape}, so it reads no instructions. "
            "Fork one of its sub-agents by its own id, or pass a changed `agent`."
        )
    return agent.replace(instructions=text)


class Copier:
    """Copies the blobs and transcript segments that a record refers to into another run's scope."""

    def __init__(self, source: TranscriptStore, target: TranscriptStore, scope: str) -> None:
        self._source, self._target, self._scope = source, target, scope

    async def transcript(self, messages: list[Message]) -> Transcript:
        """A transcript of copied messages: inline if it is small, else in the payload store."""
        copies = await self.copy(tuple(messages))
        if sum(map(size_of, copies)) <= limits.INLINE_TRANSCRIPT_BYTES:
            return Transcript(tail=copies)
        return Transcript(head=await self._target.append(self._scope, None, copies))

    async def copy(self, part: Part) -> Part:
        """Return `part` with every stored reference in it pointing to a new copy."""
        copied: Any = part
        if isinstance(part, BlobRef):
            copied = await self._target.blobs.put(self._scope, await self._source.blobs.get(part))
        elif isinstance(part, SegmentRef):
            messages = await self.copy(tuple(await self._source.stored(part)))
            copied = await self._target.append(self._scope, None, messages)
        elif isinstance(part, tuple):
            copied = tuple([await self.copy(item) for item in part])
        elif isinstance(part, Frozen):
            copied = part.replace(**{n: await self.copy(v) for n, v in part if isinstance(v, Frozen | tuple)})
        result: Part = copied
        return result
