"""The model activities: an agent's turn, a one-off question, and compaction."""

import asyncio
import functools
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from cachetools import LRUCache
from temporalio import activity
from temporalio.client import WorkflowQueryFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from perdure.activities.ancestors import HELD, is_held
from perdure.activities.attempts import MAX_LOST, Attempt, failure, safe_error_text
from perdure.activities.compaction import compact
from perdure.activities.providers.endpoint import Endpoint
from perdure.activities.registry import Missing, Registry
from perdure.activities.token_buffer import token_buffer
from perdure.activities.tools import executor
from perdure.activities.tools.function import Function, context_for
from perdure.activities.transcript_cache import NotReplayed, TranscriptCache
from perdure.core import context_window, names, step_protocol, turns
from perdure.core.activity_io import Compacted, ModelCall, Turn
from perdure.core.errors import StoreError
from perdure.core.messages import Message, user
from perdure.core.model import Model, ModelFailure, ModelRequest
from perdure.core.runs import StopReason
from perdure.core.usage import Usage

ATTEMPTS, ATTEMPTS_BEFORE_A_FALLBACK, ATTEMPTS_AFTER_A_MISTAKE = 6, 2, 3
LONGEST_WAIT_SECONDS = 15 * 60
"""A provider that asks for a longer wait fails the run instead."""

_MAX_WAIT_WITH_FALLBACK = 10
"""In seconds. If a provider asks for a longer wait and there is a fallback model, that takes over."""
_PUBLISH_SECONDS = 0.1
_WHOLE_EVERY = 10
"""One heartbeat in this many carries the text from its start, for viewers that came late."""
_LINGER_SECONDS = 5
"""How long a finished token buffer is kept, for a viewer that learns of the turn only after it ended."""

_endpoint = functools.lru_cache(maxsize=256)(Endpoint)


class ModelCalls:
    """A worker's model activities. They classify failures, and decide on retries and backoff."""

    def __init__(self, registry: Registry, cache: TranscriptCache) -> None:
        self._registry, self._cache = registry, cache
        self._running: set[asyncio.Task[Any]] = set()
        self._leaving = False
        self._blocked_until: LRUCache[tuple[str, bytes], float] = LRUCache(10_000)
        """By run and model: when the wait that its provider asked for ends."""

    def leave(self) -> None:
        """At shutdown: abandon the calls in flight. They have no effects, so another worker repeats them."""
        self._leaving = True
        for task in self._running:
            task.cancel()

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
            _, messages, _ = await self._cache.readable(call)
            compacted = await compact(model, messages, call.view.summary, attempt.run_id)
            return compacted.replace(usage=compacted.usage + (attempt.details.usage or Usage()))

    async def _turn(self, call: ModelCall, *, own: bool) -> Turn:
        async with self._attempt(call) as (attempt, model):
            config, messages, known = await self._cache.readable(call, own=own)
            if call.max_messages:
                messages = context_window.latest(messages, call.max_messages)
            if call.view.summary:
                messages[:0] = (*call.view.summary.kept, context_window.summary_message(call.view.summary))
            messages += _correction(attempt)
            if call.without_tools:
                config = config.replace(tools=())
            request = ModelRequest(config, messages, call.agent, attempt.run_id)
            if call.protocol == "steps":
                plain = (step_protocol.plain_frame(config), step_protocol.plain_messages(messages))
                reply = await model.complete(ModelRequest(*plain, call.agent, attempt.run_id), _discard_text)
                turn = step_protocol.read_step(reply, config)
            else:
                with _publisher(call, attempt) as on_text:
                    reply = await model.complete(request, on_text)
                    if reply.finish == "stop" and not (reply.message.calls or reply.message.content.strip()):
                        why = f"{model.name} gave an empty reply, with no text and no call."
                        raise ModelFailure("model_mistake", why, usage=reply.usage)
                turn = Turn(message=reply.message, finish=reply.finish, usage=reply.usage)
            seed = f"{attempt.info.workflow_run_id}:{attempt.info.activity_id}"
            calls = turns.with_unique_ids(turn.message.calls, known.call_ids, seed)
            if discarded := attempt.details.usage:
                turn = turn.replace(usage=turn.usage + discarded, discarded_tokens=discarded.total_tokens)
            return turn.replace(
                message=turn.message.replace(agent=call.agent, calls=calls), attempt=attempt.info.attempt
            )

    @asynccontextmanager
    async def _attempt(self, call: ModelCall) -> AsyncIterator[tuple[Attempt, Model]]:
        """Find the model for one attempt, and turn what the block raises into a decline, retry or failure."""
        task = asyncio.current_task()
        assert task
        with Attempt() as attempt:
            if usage := attempt.before.usage:
                attempt.details = attempt.details.replace(usage=usage)
            key = (names.root_of(attempt.run_id), call.model.encoded())
            if attempt.lost >= MAX_LOST:
                raise failure(
                    f"{MAX_LOST} workers were lost during one call to {call.model.name}.", StopReason.ERROR
                )
            try:
                self._running.add(task)
                if self._leaving:
                    raise asyncio.CancelledError
                await attempt.confirm()
                is_behind = call.follows_decision or (
                    attempt.is_late and names.root_of(attempt.run_id) != attempt.run_id
                )
                if is_behind and await is_held(activity.client(), attempt.run_id):
                    raise attempt.decline(HELD)
                if call.has_fallback and (rest := self._blocked_until.get(key, 0) - time.monotonic()) > 0:
                    raise ModelFailure(
                        "rate_limit", f"{call.model.name} was not asked again.", retry_after=rest
                    )
                yield attempt, self._model(call, attempt)
            except asyncio.CancelledError:
                if self._leaving:
                    raise attempt.decline("The worker shut down during the model call.") from None
                if (why := activity.cancellation_details()) and (why.not_found or why.timed_out):
                    # Nobody waits for this attempt, and Temporal would log any other error as a crash.
                    raise failure("The model call is no longer wanted.", "abandoned", retry_in=0) from None
                raise
            except (Missing, StoreError) as reason:
                raise attempt.decline(str(reason)) from None
            except (RPCError, WorkflowQueryFailedError, NotReplayed) as error:
                raise attempt.decline(f"Could not read from the workflow: {error}") from None
            except ModelFailure as error:
                if error.retryable and error.retry_after and error.retry_after > _MAX_WAIT_WITH_FALLBACK:
                    self._blocked_until[key] = time.monotonic() + error.retry_after
                if error.usage:
                    attempt.details = attempt.details.replace(
                        usage=error.usage + (attempt.details.usage or Usage())
                    )
                raise _billed(_retry_or_fail(error, call, attempt), attempt.details.usage) from None
            except Exception as error:
                if isinstance(error, ApplicationError) and error.type == "declined":
                    raise
                raise failure(
                    f"{call.model.name} raised {type(error).__name__}: {error}", StopReason.ERROR
                ) from None
            finally:
                self._running.discard(task)

    def _model(self, call: ModelCall, attempt: Attempt) -> Model:
        if not call.model.function:
            return _endpoint(call.model.name)
        root_id, queue = names.root_of(attempt.run_id), attempt.info.task_queue
        found, execution = self._registry.find(
            call.model.function, root_id, queue, unclaimed=attempt.is_unclaimed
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


def _retry_or_fail(error: ModelFailure, call: ModelCall, attempt: Attempt) -> ApplicationError:
    """Retry with backoff, never sooner than the provider asked, or else fail for good."""
    tries = attempt.details.raised + 1
    if not error.retryable:
        return failure(str(error), error.kind)
    is_mistake = error.kind == "model_mistake"
    allowed = ATTEMPTS_AFTER_A_MISTAKE if is_mistake else ATTEMPTS
    if tries >= (ATTEMPTS_BEFORE_A_FALLBACK if call.has_fallback else allowed):
        return failure(f"{error} (gave up after {tries} attempts)", error.kind)
    if is_mistake:
        attempt.send(mistake=safe_error_text(str(error))[:1_000])
        return attempt.retry(str(error), error.kind, error.retry_after or 0)
    asked = error.retry_after or 0
    if asked > LONGEST_WAIT_SECONDS or (asked > _MAX_WAIT_WITH_FALLBACK and call.has_fallback):
        return failure(
            f"{error} (it asks for a wait of {asked:.0f} s, which is over the retry budget)", error.kind
        )
    return attempt.retry(
        str(error), error.kind, max(asked, 0.5 * 2 ** (tries - 1) * random.uniform(0.8, 1.2))
    )


def _billed(error: ApplicationError, usage: Usage | None) -> ApplicationError:
    """Attach the usage of all attempts to a final failure, since there is no reply to carry it."""
    if not (usage and error.non_retryable):
        return error
    return ApplicationError(
        error.message, usage, type=error.type, non_retryable=True, category=error.category
    )


def _correction(attempt: Attempt) -> list[Message]:
    """Tell the model why its last attempt was refused, or it may well say the same again."""
    mistake = attempt.before.mistake
    return [user(f"Your last reply was refused. Try again, and correct this: {mistake}")] if mistake else []


def _discard_text(text: str) -> None:
    """Drop the pieces of an answer that nobody may see yet."""


@contextmanager
def _publisher(call: ModelCall, attempt: Attempt) -> Iterator[Callable[[str], None]]:
    """Yield an `on_text` that streams to this process's token buffer and, by heartbeat, to others."""
    if not call.stream or call.withhold:
        yield _discard_text
        return
    events, held = asyncio.get_running_loop(), ExitStack()
    buffer = held.enter_context(token_buffer(attempt.info.workflow_run_id or "", attempt.info.activity_id))
    due: asyncio.TimerHandle | None = None
    sent_at, beats = 0.0, itertools.count()

    def publish() -> None:
        nonlocal due, sent_at
        due, sent_at = None, events.time()
        attempt.send(**buffer.latest(whole=next(beats) % _WHOLE_EVERY == 0))

    def on_text(text: str) -> None:
        nonlocal due
        buffer.write(attempt.info.attempt, text)
        due = due or events.call_at(max(sent_at + _PUBLISH_SECONDS, events.time() + 0.01), publish)

    buffer.is_local = True
    try:
        yield on_text
    except ModelFailure:
        # Viewers drop the text now, and not only once the next attempt speaks.
        buffer.write(attempt.info.attempt + 1, "")
        attempt.send(**buffer.latest())
        raise
    finally:
        buffer.is_local = False
        if due:
            due.cancel()
        events.call_later(_LINGER_SECONDS, held.close)
