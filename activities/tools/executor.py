"""Run users' functions where they cannot stall the worker.

The worker's own event loop sends the heartbeats, so no user code runs on it. A plain function
gets a thread, and a coroutine runs on the user's loop, where their clients and pools live.
"""

import asyncio
import concurrent.futures
import contextvars
import ctypes
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from perdure.activities.tools.time_limit import current_limit

T = TypeVar("T")
_SETTLE_SECONDS = 1.0


@dataclass
class ExecutionContext:
    """Where a runtime's functions run, and the live objects that they are given."""

    loop: asyncio.AbstractEventLoop
    services: object


current_execution: contextvars.ContextVar[ExecutionContext] = contextvars.ContextVar("perdure_home")
interruptible: contextvars.ContextVar[bool] = contextvars.ContextVar("perdure_interruptible", default=True)
"""Whether cancelling a blocking function raises `Interrupted` in its thread. False for `once` calls."""
current_owner: contextvars.ContextVar[tuple[Hashable, float]] = contextvars.ContextVar("perdure_owner")
"""The function and tenant whose call is under way, and when it times out, by `time.monotonic`."""

MAX_STUCK = 16
"""Threads that one function may leave blocked for one tenant, past their calls' timeouts."""
_abandoned: dict[threading.Thread, tuple[Hashable, float]] = {}


class TooManyStuck(Exception):
    """A blocking function was not started, since Python cannot end the threads of its earlier calls."""


class Interrupted(BaseException):
    """Raised inside a blocking function whose call was cancelled or timed out."""


async def run_user(function: Callable[[], Any], *, is_async: bool) -> Any:
    """Return the function's result. If cancelled, stop it, but keep a result that it still gives."""
    done: concurrent.futures.Future[Any] = concurrent.futures.Future()
    done.set_running_or_notify_cancel()
    stop = _on_loop(function, done) if is_async else _on_thread(function, done)
    waiter = asyncio.wrap_future(done)
    try:
        # Not `shield`, which from Python 3.14 logs the error of a function that was stopped.
        await asyncio.wait([waiter])
    except asyncio.CancelledError:
        stop()
        await asyncio.wait([waiter], timeout=_SETTLE_SECONDS)
        if not waiter.done() or waiter.exception():
            waiter.cancel()
            raise
        return waiter.result()
    result = waiter.result()
    # A plain function may hand back a coroutine, as a lambda or a decorator does.
    return await run_user(lambda: result, is_async=True) if inspect.isawaitable(result) else result


async def checked(function: Any, args: dict[str, Any]) -> Any:
    """The result of a `Function`'s `check`, from a thread if that may run a user's validators."""
    if function.has_validators:
        return await run_user(lambda: function.check(args), is_async=False)
    return function.check(args)


def _fail(done: concurrent.futures.Future[Any], error: BaseException) -> None:
    """Report a function's error, wrapping `SystemExit` and the like so that they cannot stop the worker."""
    ordinary = isinstance(error, Exception) and not isinstance(
        error, StopIteration | concurrent.futures.CancelledError
    )
    done.set_exception(error if ordinary else RuntimeError(f"it raised {error!r}"))


def _on_loop(
    function: Callable[[], Awaitable[Any]], done: concurrent.futures.Future[Any]
) -> Callable[[], object]:
    async def call() -> None:
        try:
            done.set_result(await function())
        except BaseException as error:
            _fail(done, error)

    if (loop := current_execution.get().loop).is_closed():  # As between two calls of `asyncio.run`.
        return _on_thread(lambda: asyncio.run(awaited(function)), done)
    if limit := current_limit.get(None):
        limit.loop = loop
        done.add_done_callback(lambda _: setattr(limit, "loop", None))
    return asyncio.run_coroutine_threadsafe(call(), loop).cancel


async def awaited(function: Callable[[], Awaitable[T]]) -> T:
    """Any awaitable as a coroutine, which is what `asyncio.run` and its kin take."""
    return await function()


def _on_thread(function: Callable[[], Any], done: concurrent.futures.Future[Any]) -> Callable[[], object]:
    def call() -> None:
        with suppress(Interrupted):
            try:
                result = function()
            except BaseException as error:
                _fail(done, error)
            else:
                done.set_result(result)

    if (owner := current_owner.get(None)) and _abandoned:
        _refuse_if_stuck(owner[0])
    # A daemon thread of its own: a pool would cap concurrency, and a hung tool would block exit.
    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[call], name="perdure-tool", daemon=True
    )
    thread.start()

    def interrupt() -> None:
        if owner:
            _abandoned[thread] = owner
        if interruptible.get() and thread.ident and not done.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted)
            )

    return interrupt


def _refuse_if_stuck(owner: Hashable) -> None:
    stuck, now = 0, time.monotonic()
    for thread, (whose, deadline) in tuple(_abandoned.items()):
        if not thread.is_alive():
            _abandoned.pop(thread, None)
        elif whose == owner and deadline <= now:
            stuck += 1
    if stuck >= MAX_STUCK:
        raise TooManyStuck(
            f"{stuck} earlier calls have timed out and are still blocked. Give what they wait for a timeout."
        )
