"""Call a model, moving on to its fallbacks on failure and compacting when the context is full."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from temporalio.exceptions import ActivityError, ApplicationError

from perdure.core import names
from perdure.core.activity_io import Compacted, ModelCall, TranscriptDelta, Turn
from perdure.core.definitions import ModelDef
from perdure.core.events import EventType
from perdure.core.messages import Transcript
from perdure.core.model import RequestConfig
from perdure.core.runs import StopReason
from perdure.core.turns import Stop
from perdure.core.usage import Usage
from perdure.workflows.run_state import Run

Reply = TypeVar("Reply", Turn, Compacted)

_COMPACTIONS_IN_A_ROW = 3


class NoReply(Exception):
    """No model gave a reply. `stop` is how the run ends if the caller has no alternative."""

    def __init__(self, stop: Stop, passed_over: ModelDef | None = None) -> None:
        self.stop = stop
        self.passed_over = passed_over
        """The first model that gave way to a fallback, although waiting for it might have helped."""


async def take_turn(run: Run) -> Turn:
    """The agent's own next turn, over its transcript. Halts the run if no model answers."""
    agent = run.agent

    def call(model: ModelDef, has_fallback: bool) -> ModelCall:
        config, run.request_config_sent = None if run.request_config_sent else run.request_config, True
        return ModelCall(
            model=model,
            agent=agent.name,
            view=run.transcript.delta(),
            frame=config,
            has_fallback=has_fallback,
            stream=run.input.options.stream,
            withhold=run.input.withholds_text,
            without_tools=run.state.repairing,
            max_messages=agent.max_messages,
            protocol=agent.protocol,
            has_answered=run.state.turns > 0 and model is agent.models[0],
            scope=run.input.lineage.scope,
        )

    compactions = 0
    try:
        if agent.compaction and agent.context_tokens and run.state.context_tokens >= agent.context_tokens:
            await _compact(run, call)
        while True:
            try:
                turn = await _first_reply(run, names.MODEL_ACTIVITY, agent.models, call, Turn)
            except NoReply as failure:
                compactions += 1
                may_shrink = agent.compaction and compactions <= _COMPACTIONS_IN_A_ROW
                if (
                    failure.stop.reason is StopReason.CONTEXT_OVERFLOW
                    and may_shrink
                    and await _compact(run, call)
                ):
                    continue
                turn = await _last_try(run, failure, names.MODEL_ACTIVITY, call, Turn)
            size = turn.usage.total_tokens - turn.discarded_tokens
            run.update(turns=run.state.turns + 1, context_tokens=size)
            return turn
    except NoReply as failure:
        raise run.halt(failure.stop) from None


async def ask_model(
    run: Run,
    models: Sequence[ModelDef],
    config: RequestConfig,
    transcript: Transcript,
    *,
    wants_json: bool = False,
) -> Turn:
    """Make a one-off model call, such as a router's or a guardrail's. Raises `NoReply`.

    Its usage counts against the budget, but nothing is added to the run's transcript.
    """
    await run.check_budget()
    delta = TranscriptDelta(
        base=transcript.head, new=transcript.tail, summary=transcript.summary, task=transcript.task
    )

    def call(model: ModelDef, has_fallback: bool) -> ModelCall:
        return ModelCall(
            model=model,
            agent=run.agent.name,
            view=delta,
            frame=config,
            has_fallback=has_fallback,
            wants_json=wants_json,
            scope=run.input.lineage.scope,
        )

    async with run.calls.holding(delta):
        return await _any_reply(run, names.ASK_MODEL_ACTIVITY, models, call, Turn)


async def _compact(run: Run, call: Callable[[ModelDef, bool], ModelCall]) -> bool:
    compacted = await _any_reply(run, names.COMPACT_ACTIVITY, run.agent.models, call, Compacted)
    run.transcript.summary = compacted.summary or run.transcript.summary
    return compacted.summary is not None


async def _any_reply(
    run: Run,
    activity: str,
    models: Sequence[ModelDef],
    call: Callable[[ModelDef, bool], ModelCall],
    result: type[Reply],
) -> Reply:
    try:
        return await _first_reply(run, activity, models, call, result)
    except NoReply as failure:
        return await _last_try(run, failure, activity, call, result)


async def _last_try(
    run: Run,
    failure: NoReply,
    activity: str,
    call: Callable[[ModelDef, bool], ModelCall],
    result: type[Reply],
) -> Reply:
    """Go back to a model that was passed over, and wait for it. Having a fallback must not fail a run."""
    if not (failure.passed_over and run.input.is_strict):
        raise failure
    run.emit_event(EventType.FALLBACK, name=failure.passed_over.name, content=failure.stop.error)
    return await _first_reply(run, activity, [failure.passed_over], call, result, failure)


async def _first_reply(
    run: Run,
    activity: str,
    models: Sequence[ModelDef],
    call: Callable[[ModelDef, bool], ModelCall],
    result: type[Reply],
    earlier: NoReply | None = None,
) -> Reply:
    """Try the models in order, and return the first reply. `earlier` is the failure so far."""
    model, *fallbacks = models
    run.check()
    try:
        work = call(model, bool(fallbacks))
        if model.function:
            work = work.replace(lineage=run.lineage)
        if run.follows_decision and not run.is_root:
            work, run.follows_decision = work.replace(follows_decision=True), False
        reply = await run.activity(activity, work, result, summary=model.name)
    except ActivityError as error:
        if isinstance(error.cause, ApplicationError) and error.cause.details:
            run.spend(Usage.model_validate(error.cause.details[0]))
        run.check()
        stop = _stop_for(error, model)
        errors = f"{stop.error}\nBefore that, {earlier.stop.error}" if earlier else stop.error
        may_pass = fallbacks and stop.reason in (StopReason.RATE_LIMIT, StopReason.UNAVAILABLE)
        passed_over = (earlier and earlier.passed_over) or (model if may_pass else None)
        failure = NoReply(Stop(stop.reason, errors), passed_over)
        if not fallbacks or stop.reason is StopReason.CONTEXT_OVERFLOW:
            raise failure from None
        run.emit_event(EventType.FALLBACK, name=fallbacks[0].name, content=stop.error)
        return await _first_reply(run, activity, fallbacks, call, result, failure)
    run.spend(reply.usage)
    if reply.left_out:
        run.note_problem(
            "left_out", f"{model.name} refused the request until this was left out: {reply.left_out}."
        )
    return reply


def _stop_for(error: ActivityError, model: ModelDef) -> Stop:
    cause = error.cause
    if isinstance(cause, ApplicationError) and cause.type in tuple(StopReason):
        return Stop(StopReason(cause.type), cause.message)
    return Stop(StopReason.ERROR, f"The call to {model.name} failed: {cause or error}")
