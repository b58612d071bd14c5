"""The call activity: every function is run through it.

Once a function has started, this activity returns an outcome and does not raise, unless running
the function again is what its effect or its `retries` ask for.
"""

import asyncio
import json
import time
import traceback
from collections.abc import Sequence, Set, ValuesView
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, to_json
from temporalio import activity
from temporalio.service import RPCError

from perdure.activities.ancestors import HELD, must_wait
from perdure.activities.attempts import MAX_LOST, Attempt, logger, safe_error_text
from perdure.activities.redaction import scrub, scrub_error, scrub_result
from perdure.activities.registry import Missing, Registry
from perdure.activities.storage.transcripts import TranscriptStore
from perdure.activities.tools import executor
from perdure.activities.tools.builtins import Builtin
from perdure.activities.tools.function import (
    Function,
    InvalidArguments,
    OutcomeUnknown,
    ToolContext,
    ToolError,
    context_for,
)
from perdure.core import limits, names
from perdure.core.activity_io import LOCAL_SECONDS, TASK_TIMEOUT_SECONDS, Call, CallResult, unknown_outcome
from perdure.core.base import Json, JsonObject, encodable
from perdure.core.call_log import MASK
from perdure.core.definitions import FunctionDef
from perdure.core.errors import StoreError
from perdure.core.json_values import map_leaves
from perdure.core.runs import Value

_STRICTNESS = {"read": 0, "write": 1, "once": 2}
_IDENTITY = ("name", "origin", "variant", "credentials", "captured")
_GRACE_SECONDS = 2.0
"""How long a call that cannot be repeated may go on after its run is cancelled."""
_UNCLAIMED_SECONDS = 30
_MASKED_ON_LOOP_CHARS = 200_000
"""A longer result is searched on a thread: with many secrets, that could delay heartbeats."""


class RetryCall(Exception):
    """The function failed, and has retries left. With `is_unsure`, it may have taken effect."""

    def __init__(self, message: str, *, is_unsure: bool) -> None:
        super().__init__(message)
        self.is_unsure = is_unsure


class FunctionCalls:
    """A worker's call activity, which runs as a local or as a regular activity."""

    def __init__(self, registry: Registry, transcripts: TranscriptStore) -> None:
        self._registry, self._transcripts = registry, transcripts
        self._overrunning: dict[bytes, asyncio.Task[CallResult]] = {}
        """Calls that outlasted their local activity, for the regular one to pick up."""

    @activity.defn(name=names.CALL_ACTIVITY)
    async def call(self, call: Call) -> CallResult:
        """Find the function on this worker and run it. A worker that lacks it declines the attempt."""
        with Attempt() as attempt:
            if attempt.info.is_local and time.time() - call.issued > TASK_TIMEOUT_SECONDS:
                # This worker stalled, so another has probably been given the workflow task.
                return CallResult(status="elsewhere")
            if _is_spent(call, call.function, attempt) or attempt.lost >= MAX_LOST:
                return _lost(call)
            try:
                job = self._overrunning.pop(call.encoded(), None) if self._overrunning else None
                if not job and await _is_held(call, attempt):
                    return CallResult(status="held")
                job = job or await self._start(call, attempt)
            except (Missing, StoreError, RPCError) as reason:
                if attempt.info.is_local:
                    return CallResult(status="elsewhere")
                raise attempt.decline(str(reason)) from None
            if attempt.info.is_local:
                return await self._wait_as_local(call, job)
            try:
                outcome = await self._wait_as_regular(call, job, attempt)
            except RetryCall as again:
                attempt.details = attempt.details.replace(
                    is_unsure=again.is_unsure or attempt.before.is_unsure
                )
                raise attempt.retry(
                    str(again), "tool_error", min(0.2 * 2**attempt.details.raised, 30)
                ) from None
            was_unsure = attempt.lost or attempt.before.is_unsure
            if outcome.status == "error" and was_unsure and call.function.effect != "read" and not call.gated:
                cause = f"an earlier attempt got no answer, and the last ended with: {outcome.value.text}"
                outcome = _masked_error(call, "unknown", unknown_outcome(cause.rstrip(".")))
            return await self._recordable(call, outcome, attempt)

    async def _start(self, call: Call, attempt: Attempt) -> "asyncio.Task[CallResult]":
        root_id = names.root_of(attempt.run_id)
        found: Any
        if call.function.kind == "builtin":
            found, execution = (
                Builtin(call.function, self._transcripts.blobs, _scope(call, attempt)),
                self._registry.execution,
            )
        else:
            queue = attempt.info.task_queue
            found, execution = self._registry.find(
                call.function, root_id, queue, unclaimed=attempt.is_unclaimed
            )
            if isinstance(found, Function) and attempt.lost and _is_spent(call, found.definition, attempt):
                # The run began when this function could be repeated, and now it must not be.
                return asyncio.create_task(asyncio.sleep(0, _lost(call)))
        args = {**call.args, **await self._loaded(call.values)}
        if call.transcript:
            args["messages"] = await self._transcripts.messages(call.transcript)
        context = context_for(
            *(attempt.run_id, call.agent, call.lineage, call.key),
            attempt=attempt.spent + 1,
            approved_by=call.approved_by,
            services=execution.services,
            outputs=await self._loaded(call.outputs),
        )
        await attempt.confirm()
        executor.current_execution.set(execution)
        executor.interruptible.set(call.function.effect != "once")
        may_retry = call.function.effect != "once" and attempt.details.raised < call.function.retries
        return asyncio.create_task(_execute(call, found, args, context, may_retry))

    async def _loaded(self, values: dict[str, Value]) -> JsonObject:
        return {name: (await self._transcripts.whole(value)).parsed for name, value in values.items()}

    async def _wait_as_local(self, call: Call, job: "asyncio.Task[CallResult]") -> CallResult:
        """Wait up to `LOCAL_SECONDS`. A longer call keeps running, for a regular activity to pick up."""
        await asyncio.wait([job], timeout=LOCAL_SECONDS)
        if job.done() and not job.exception() and (call.role != "tool" or _is_small(job.result())):
            return job.result()
        key = call.encoded()
        self._overrunning[key] = job
        asyncio.get_running_loop().call_later(_UNCLAIMED_SECONDS, self._abandon, key, job)
        return CallResult(status="elsewhere" if job.done() else "slow")

    def _abandon(self, key: bytes, job: "asyncio.Task[CallResult]") -> None:
        if self._overrunning.get(key) is job:
            del self._overrunning[key]
            job.cancel()

    async def _wait_as_regular(
        self, call: Call, job: "asyncio.Task[CallResult]", attempt: Attempt
    ) -> CallResult:
        try:
            await asyncio.wait([job])
            return job.result()
        except asyncio.CancelledError:
            if call.function.effect == "once":
                await asyncio.wait([job], timeout=_GRACE_SECONDS)
            job.cancel()
            with suppress(asyncio.CancelledError, RetryCall):
                return await job
        details = activity.cancellation_details()
        if call.function.effect != "once" and not (details and details.cancel_requested):
            attempt.details = attempt.details.replace(is_unsure=True)
            raise attempt.decline("The worker shut down before the call ended.")
        return CallResult.of(call, "unknown", unknown_outcome("the call was interrupted"))

    async def _recordable(self, call: Call, outcome: CallResult, attempt: Attempt) -> CallResult:
        """Move a large result to the payload store. Wait out an outage rather than repeat the call."""
        while call.role in ("tool", "step") and not _is_small(outcome):
            try:
                return outcome.replace(
                    value=await self._transcripts.store_value(_scope(call, attempt), outcome.value)
                )
            except StoreError as error:
                attempt.send(
                    note=safe_error_text(
                        f"{call.function.name!r} has run, and its result is being held. {error}"
                    )
                )
                try:
                    await asyncio.sleep(1)
                except asyncio.CancelledError:
                    return CallResult.of(call, "unknown", unknown_outcome("its result could not be stored"))
        return outcome


def _is_spent(call: Call, function: FunctionDef, attempt: Attempt) -> bool:
    """Whether an earlier attempt may have used up a call that runs at most once."""
    return function.effect == "once" and attempt.spent > 0 and not call.gated and call.role != "probe"


def _lost(call: Call) -> CallResult:
    return CallResult.of(call, "unknown", unknown_outcome("its worker was lost"))


async def _is_held(call: Call, attempt: Attempt) -> bool:
    """Whether to hand the call back. One that may have started before is declined, and so stays counted."""
    if attempt.info.is_local:
        return False
    is_held = await must_wait(activity.client(), attempt.run_id, call, is_late=attempt.is_late)
    if is_held and attempt.spent:
        raise attempt.decline(HELD)
    return is_held


def _scope(call: Call, attempt: Attempt) -> str:
    return call.lineage.scope or names.root_of(attempt.run_id)


def _is_small(outcome: CallResult) -> bool:
    length = len(outcome.value.text)
    # A character takes at most six bytes in JSON.
    return length * 6 < limits.INLINE_RESULT_BYTES or (
        length < limits.INLINE_RESULT_BYTES and len(outcome.value.encoded()) < limits.INLINE_RESULT_BYTES
    )


async def _execute(
    call: Call, found: object, given: JsonObject, context: ToolContext, may_retry: bool
) -> CallResult:
    definition, started = call.function, False

    def failed(why: str) -> CallResult:
        return _masked_error(call, "error", why).replace(not_run=None if started else "refused")

    try:
        async with asyncio.timeout(definition.timeout_seconds) as deadline:
            if call.refuses_masks and any(MASK in Value.of(given[name]).text for name in call.values):
                raise ToolError(
                    f"Not run: its input holds {MASK} in place of a secret. Pass a name or an id."
                )
            if not isinstance(found, Function):
                raise ToolError(f"{definition.name!r} is a model, not a function.")
            function = found.select(definition.config)
            if function.has_validators:
                args = await executor.run_user(lambda: function.check(given), is_async=False)
            else:
                args = function.check(given)
            if call.gated or (call.approved_by is None and await function.needs_approval(args, context)):
                return CallResult(status="needs_approval")
            if call.role == "probe":
                return CallResult()
            if _STRICTNESS[function.definition.effect] > _STRICTNESS[definition.effect]:
                return CallResult(status="stricter")
            started = True
            result = await function.run(args, context)
    except InvalidArguments as error:
        return failed(f"Not run: invalid arguments. {error}")
    except ToolError as error:
        return failed(_text_of(error))
    except asyncio.CancelledError:
        context.cancelled.set()
        raise
    except Exception as error:
        context.cancelled.set()
        unsure = deadline.expired() or isinstance(error, OutcomeUnknown)
        cause = (
            f"it timed out after {definition.timeout_seconds:g} s"
            if deadline.expired()
            else _described(error)
        )
        logger.warning(
            "Run %s: %r failed: %s%s",
            context.run_id,
            definition.name,
            safe_error_text(cause),
            _place_of(error),
        )
        if may_retry and started:
            raise RetryCall(f"{definition.name!r} failed: {cause}.", is_unsure=unsure) from None
        if unsure and started and definition.effect != "read":
            return _masked_error(call, "unknown", unknown_outcome(cause.rstrip(".")))
        return failed(f"Error: {cause}")
    if call.role == "toolset":
        result = [_listed_by(call, tool) for tool in result]
    return await _returned(call, result)


def _masked_error(call: Call, status: Literal["error", "unknown"], text: str) -> CallResult:
    text = safe_error_text(text)
    return CallResult.of(call, status, text).replace(has_masks=MASK in text)


def _described(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(_described, error.exceptions[:10]))
    text = _text_of(error)
    return text if isinstance(error, OutcomeUnknown) else f"{type(error).__name__}: {text}".removesuffix(": ")


def _text_of(error: BaseException) -> str:
    """`str(error)`, or empty if that raises, which must not fail the activity and repeat the call."""
    with suppress(Exception):
        return str(error)
    return ""


def _place_of(error: Exception) -> str:
    """The outermost and innermost lines of user code. A whole traceback could show secrets."""
    lines = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("perdure", "asyncio")
    ]
    return f" (at {', in '.join(dict.fromkeys((lines[0], lines[-1])))})" if lines else ""


def _listed_by(call: Call, tool: Any) -> Any:
    """Tie a listed tool to the same object on the worker that the listing came from."""
    identity = {name: getattr(call.function, name) for name in _IDENTITY}
    return tool.replace(function=tool.function.replace(**identity)).model_dump(
        mode="json", exclude_defaults=True
    )


async def _returned(call: Call, result: Any) -> CallResult:
    ran = f"{call.function.name!r} ran, but its result"
    try:
        text = result if isinstance(result, str) else _json_of(result)
    except (PydanticSerializationError, ValueError) as error:
        return CallResult.of(
            call, "error", safe_error_text(f"Error: {ran} cannot be written as JSON: {error}")
        )
    if len(text) > limits.MAX_RESULT_BYTES:
        return CallResult.of(
            call, "error", f"Error: {ran} is over the limit of {limits.MAX_RESULT_BYTES >> 20} MB."
        )
    text = encodable(str.__str__(text))
    mask = scrub_result if call.role in ("tool", "step") else scrub
    masked = mask(text) if len(text) < _MASKED_ON_LOOP_CHARS else await asyncio.to_thread(mask, text)
    if masked != text and not isinstance(result, str):
        masked = _as_json(masked, text)
    value = Value(text=masked, is_json=not isinstance(result, str))
    return CallResult.of(call, "ok", value).replace(has_masks=masked != text)


def _json_of(result: Any) -> str:
    return to_json(result, inf_nan_mode="null", fallback=_plain).decode()


def _plain(value: Any) -> Any:
    """Convert database rows, arrays and other containers that pydantic cannot serialise."""
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence | Set | ValuesView):
        return list(value)
    raise ValueError(f"it holds a {type(value).__name__}. Return text, JSON types, dataclasses or models.")


def _as_json(masked: str, original: str) -> str:
    """Masked JSON that still parses. If a secret was a number, each value is masked by itself."""

    def leaf(value: Json) -> Json:
        return value if (hidden := scrub_error(str(value), in_paths=False)) == str(value) else hidden

    try:
        json.loads(masked)
    except ValueError:
        return _json_of(map_leaves(json.loads(original), leaf))
    return masked
