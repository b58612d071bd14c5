"""A call's time limit, which leaves out the time in which the call could not run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

_TICK_SECONDS = 1.0
_LONGEST_STALL_SECONDS = 60.0
"""The most that is left out, so that a tool which blocks its own event loop times out at last."""


class TimeLimit:
    """Counts time in ticks. A tick counts once at most, however late it comes after a freeze.

    It does not count at all if the event loop that the call is on has not answered since the last one.
    """

    def __init__(self, seconds: float, timeout: asyncio.Timeout) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        """The user's event loop, while the call is running on it."""
        self._left, self._spare, self._timeout = seconds, _LONGEST_STALL_SECONDS, timeout
        self._is_blocked = False
        self._wait()

    def expired(self) -> bool:
        return self._timeout.expired()

    def close(self) -> None:
        self._timer.cancel()

    def _wait(self) -> None:
        step = min(self._left, _TICK_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(step, self._tick, step)

    def _tick(self, step: float) -> None:
        if self.loop and self._is_blocked and self._spare > 0:
            self._spare -= step
        else:
            self._left -= step
        if self._left <= 0:
            return self._timeout.reschedule(0)
        if self.loop:
            self._is_blocked = True
            with suppress(RuntimeError):  # It has closed.
                self.loop.call_soon_threadsafe(setattr, self, "_is_blocked", False)
        self._wait()


current_limit: ContextVar[TimeLimit] = ContextVar("perdure_time_limit")


@asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[TimeLimit]:
    """As `asyncio.timeout`, but a frozen process or an event loop that is blocked uses up no time."""
    async with asyncio.timeout(None) as timeout:
        current_limit.set(limit := TimeLimit(seconds, timeout))
        try:
            yield limit
        finally:
            limit.close()
