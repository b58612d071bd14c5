"""The call activity: every function is run through it.

Once a function has started, this activity returns an outcome and does not raise, unless running
the function again is what its effect or its `retries` ask for.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.service import RPCError

from perdure.activities.ancestors import HELD, must_wait
from perdure.activities.attempts import MAX_LOST, Attempt, logger, safe_error_text
from perdure.activities.call_results import described, masked_error, place_of, result_of, text_of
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
from perdure.core.base import JsonObject
from perdure.core.call_log import MASK
from perdure.core.definitions import FunctionDef
from perdure.core.errors import StoreError
from perdure.core.runs import Value

_STRICTNESS = {"read": 0, "write": 1, "once": 2}
_IDENTITY = ("name", "origin", "variant", "credentials", "captured")
_GRACE_SECONDS = 2.0
"""How long a call that cannot be repeated may go on after its run is cancelled."""
_UNCLAIMED_SECONDS = 30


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
                outcome = masked_error(call, "unknown", unknown_outcome(cause.rstrip(".")))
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
        return masked_error(call, "error", why).replace(not_run=None if started else "refused")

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
        return failed(text_of(error))
    except asyncio.CancelledError:
        context.cancelled.set()
        raise
    except Exception as error:
        context.cancelled.set()
        unsure = deadline.expired() or isinstance(error, OutcomeUnknown)
        cause = (
            f"it timed out after {definition.timeout_seconds:g} s" if deadline.expired() else described(error)
        )
        logger.warning(
            "Run %s: %r failed: %s%s",
            context.run_id,
            definition.name,
            safe_error_text(cause),
            place_of(error),
        )
        if may_retry and started:
            raise RetryCall(f"{definition.name!r} failed: {cause}.", is_unsure=unsure) from None
        if unsure and started and definition.effect != "read":
            return masked_error(call, "unknown", unknown_outcome(cause.rstrip(".")))
        return failed(f"Error: {cause}")
    if call.role == "toolset":
        result = [_listed_by(call, tool) for tool in result]
    return await result_of(call, result)


def _listed_by(call: Call, tool: Any) -> Any:
    """Tie a listed tool to the same object on the worker that the listing came from."""
    identity = {name: getattr(call.function, name) for name in _IDENTITY}
    return tool.replace(function=tool.function.replace(**identity)).model_dump(
        mode="json", exclude_defaults=True
    )
