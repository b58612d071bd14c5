"""The model activities: an agent's turn, a one-off question, and compaction."""

import asyncio
import functools
import json
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from cachetools import LRUCache
from temporalio import activity
from temporalio.client import WorkflowQueryFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from perdure.activities.ancestors import HELD, is_held
from perdure.activities.attempts import DECLINED, Attempt, current_attempt, failure
from perdure.activities.compaction import compact
from perdure.activities.model_retries import MAX_WAIT_WITH_FALLBACK, retry_or_fail
from perdure.activities.model_view import ModelView
from perdure.activities.providers.endpoint import Endpoint
from perdure.activities.providers.pacing import Deferred, pacer_for
from perdure.activities.registry import Missing, Registry
from perdure.activities.token_publisher import TokenPublisher, discard_text
from perdure.activities.tools import executor
from perdure.activities.tools.function import Function, context_for
from perdure.activities.transcript_cache import NotReplayed, TranscriptCache
from perdure.core import context_window, names, step_protocol, turns
from perdure.core.activity_io import Compacted, ModelCall, Turn
from perdure.core.base import encodable
from perdure.core.errors import StoreError
from perdure.core.json_in_text import json_in
from perdure.core.messages import Message, notice
from perdure.core.model import Model, ModelFailure, ModelReply, ModelRequest
from perdure.core.near_arguments import as_meant
from perdure.core.runs import StopReason
from perdure.core.usage import Usage

Reply = TypeVar("Reply", Turn, Compacted)

MAX_LOST = 20
"""How many workers may be lost during one call, so that a call which crashes them ends at last."""

_endpoint = functools.lru_cache(maxsize=256)(Endpoint)


class ModelCalls:
    """A worker's model activities."""

    def __init__(
        self, registry: Registry, cache: TranscriptCache, publisher: TokenPublisher, retry_seconds: float
    ) -> None:
        self._registry, self._cache, self._publisher = registry, cache, publisher
        self._retry_seconds = retry_seconds
        self._blocked_until: LRUCache[tuple[str, bytes], float] = LRUCache(10_000)
        """By run and model: when the wait that its provider asked for ends."""

    @activity.defn(name=names.MODEL_ACTIVITY)
    async def turn(self, call: ModelCall) -> Turn:
        """Take an agent's next turn, on the run's cached transcript."""
        return await self._turn(call, own=True)

    @activity.defn(name=names.ASK_MODEL_ACTIVITY)
    async def ask(self, call: ModelCall) -> Turn:
        """Make a one-off call, whose argument holds its whole transcript and config."""
        return await self._turn(call, own=False)

    @activity.defn(name=names.COMPACT_ACTIVITY)
    async def compact(self, call: ModelCall) -> Compacted:
        """Summarise the older part of the run's transcript."""
        async with self._attempt(call) as (attempt, model):
            _, messages, known = await self._cache.readable(call)
            summary = await self._cache.summary(call, known)
            task, upto = (
                context_window.task_among(messages, call.view.task, summary),
                summary.upto if summary else 0,
            )
            view, store = (
                ModelView(call, attempt, messages, task),
                functools.partial(self._cache.by_reference, call),
            )
            await attempt.begin()
            with view.asking():
                task = range(task.start + upto, task.stop + upto)
                compacted = await compact(model, view.messages, summary, task, attempt.run_id, store)
            return compacted.replace(left_out=view.newly_left_out)

    async def _turn(self, call: ModelCall, *, own: bool) -> Turn:
        async with self._attempt(call) as (attempt, model):
            config, messages, known = await self._cache.readable(call, own=own)
            view = ModelView.of_turn(call, attempt, messages, await self._cache.summary(call, known))
            if call.without_tools:
                config = config.replace(tools=())
            request = ModelRequest(
                config, [*view.messages, *_correction(attempt)], call.agent, attempt.run_id
            )
            await attempt.begin()
            with self._publisher.streaming(call, attempt) as on_text, view.asking():
                turn = await _reply(model, request, on_text, call)
                if turn.finish == "content_filter":
                    view.try_without("filtered_reply", "The content filter stopped the answer.", turn.usage)
            turn = view.noted(turn)
            seed = f"{attempt.info.workflow_run_id}:{attempt.info.activity_id}"
            calls = as_meant(turn.message.calls, config.tools)
            calls = turns.with_unique_ids(calls, known.call_ids, seed, knows_all=not call.view.summary)
            return turn.replace(
                message=turn.message.replace(agent=call.agent, calls=calls), attempt=attempt.info.attempt
            )

    @asynccontextmanager
    async def _attempt(self, call: ModelCall) -> AsyncIterator[tuple[Attempt, Model]]:
        """Find the model for one attempt, and turn what the block raises into a decline, retry or failure."""
        attempt, seconds = current_attempt.get(), self._retry_seconds
        attempt.amended = lambda reply: _with_earlier_usage(reply, attempt)
        key = (names.root_of(attempt.run_id), call.model.encoded())
        try:
            if attempt.details.lost >= MAX_LOST:
                raise failure(
                    f"{MAX_LOST} workers were lost during one call to {call.model.name}.", StopReason.ERROR
                )
            is_behind = call.follows_decision or (attempt.is_late and key[0] != attempt.run_id)
            if is_behind and await is_held(activity.client(), attempt.run_id):
                raise attempt.decline(HELD)
            if call.has_fallback and (rest := self._blocked_until.get(key, 0) - time.monotonic()) > 0:
                raise ModelFailure("rate_limit", f"{call.model.name} was not asked again.", retry_after=rest)
            model = self._model(call, attempt)
            if isinstance(model, Endpoint) and model.retry_seconds is not None:
                seconds = model.retry_seconds
            yield attempt, model if type(model) is Endpoint else _UsersModel(model, call)
        except (Missing, StoreError) as reason:
            raise attempt.decline(str(reason)) from None
        except (RPCError, WorkflowQueryFailedError, NotReplayed) as error:
            raise attempt.decline(f"Could not read from the workflow: {error}") from None
        except ModelFailure as error:
            asked = 0 if isinstance(error, Deferred) else error.retry_after or 0
            if error.retryable and asked > MAX_WAIT_WITH_FALLBACK:
                self._blocked_until[key] = time.monotonic() + asked
            raise retry_or_fail(error, call, attempt, seconds) from None
        except Exception as error:
            if isinstance(error, ApplicationError) and error.type in (DECLINED, StopReason.ERROR):
                raise
            raise failure(
                f"{call.model.name} raised {type(error).__name__}: {error}", StopReason.ERROR
            ) from None

    def _model(self, call: ModelCall, attempt: Attempt) -> Model:
        if not call.model.function:
            return _endpoint(call.model.name)
        root_id, queue = names.root_of(attempt.run_id), attempt.info.task_queue
        found, execution = self._registry.find(
            call.model.function, root_id, queue, unclaimed=attempt.is_unclaimed, agent=call.agent
        )
        if isinstance(found, Function):
            raise TypeError("it is a function, not a model")
        executor.current_execution.set(execution)
        key = f"{attempt.info.workflow_run_id}-{attempt.info.activity_id}"
        context_for(
            attempt.run_id,
            call.agent,
            call.lineage,
            key,
            attempt=attempt.spent + 1,
            services=execution.services,
        )
        return found


class _UsersModel:
    """Paces a custom model, and runs it on the user's event loop, where it cannot delay a heartbeat."""

    def __init__(self, model: Model, call: ModelCall) -> None:
        self.name, self._model = call.model.name, model
        self._pacer = pacer_for((id(model), self.name, call.lineage.tenant))

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelReply:
        loop = asyncio.get_running_loop()

        def pass_on(text: str) -> None:
            loop.call_soon_threadsafe(on_text, text)

        async with self._pacer.turn(self.name):
            reply: ModelReply = await executor.run_user(
                lambda: self._model.complete(request, pass_on), is_async=True
            )
            return _recordable(reply, self.name)


def _recordable(reply: ModelReply, name: str) -> ModelReply:
    """A custom model's reply as history can hold it. One with no price has an unknown cost."""
    usage, message = reply.usage, reply.message
    if not 0 <= usage.priced_usd < math.inf:
        raise failure(f"{name} reported a cost of {usage.priced_usd} dollars.", StopReason.ERROR)
    if not usage.model_fields_set & {"priced_usd", "unpriced_requests"}:
        usage = usage.replace(requests=usage.requests or 1, unpriced_requests=usage.requests or 1)
    return reply.replace(usage=usage, message=message.replace(content=encodable(message.content)))


async def _reply(
    model: Model, request: ModelRequest, on_text: Callable[[str], None], call: ModelCall
) -> Turn:
    if call.protocol == "steps":
        plain = (step_protocol.plain_frame(request.frame), step_protocol.plain_messages(request.messages))
        reply = await model.complete(ModelRequest(*plain, request.agent, request.run_id), discard_text)
        return step_protocol.read_step(reply, request.frame)
    reply = await model.complete(request, on_text)
    if reply.finish == "stop" and not (reply.message.calls or reply.message.content.strip()):
        why = f"{model.name} gave an empty reply, with no text and no call."
        raise ModelFailure("model_mistake", why, usage=reply.usage)
    if call.wants_json:
        with suppress(ValueError):
            bare = encodable(json.dumps(json_in(reply.message.content), ensure_ascii=False))
            reply = reply.replace(message=reply.message.replace(content=bare))
    return Turn(**dict(reply))


def _with_earlier_usage(reply: Reply, attempt: Attempt) -> Reply:
    """Add to a reply what its failed and lost attempts cost."""
    if not (attempt.details.usage or attempt.details.lost):
        return reply
    usage = reply.usage.with_lost(attempt.details.usage or Usage(), attempt.details.lost)
    if isinstance(reply, Turn):
        return reply.replace(usage=usage, discarded_tokens=usage.total_tokens - reply.usage.total_tokens)
    return reply.replace(usage=usage)


def _correction(attempt: Attempt) -> list[Message]:
    """Tell the model why its last attempt was refused, or it may well say the same again."""
    mistake = attempt.details.mistake
    return [notice(f"Your last reply was refused. Try again, and correct this: {mistake}")] if mistake else []
