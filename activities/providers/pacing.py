"""Pace the requests to each model and key across a worker.

A short wait is spent in the activity. A long one goes back to Temporal, where it costs no heartbeats.
"""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from perdure.core.model import ModelFailure
from perdure.core.pace import LONGEST_DEFERRAL_SECONDS, Pace

_PATIENCE_SECONDS = 3.0
_WAITERS_A_SLOT = 4
_LATELY_SECONDS = 60


class Deferred(ModelFailure):
    """The request was not sent, because too many are ahead of it."""

    def __init__(self, name: str, seconds: float, *, is_limited: bool, is_answering: bool) -> None:
        cause = "its provider's rate limit" if is_limited else "the limits set on its Endpoint"
        super().__init__("rate_limit", f"{name} has a queue of requests, under {cause}.", retry_after=seconds)
        self.is_limited = is_limited
        """The provider has been refusing requests."""
        self.is_answering = is_answering
        """It has lately answered others, so the queue is moving."""


class Pacer:
    """The requests of one event loop to one model, with one key."""

    def __init__(self) -> None:
        self._answered_at = -math.inf
        self._pace, self._seconds_a_call = Pace(), 1.0
        self._present = 0
        """Requests that are waiting here, or under way."""
        self._slots: dict[int, asyncio.Semaphore] = {}

    @asynccontextmanager
    async def turn(
        self, name: str, per_minute: float | None = None, at_once: int | None = None
    ) -> AsyncIterator[None]:
        """Wait until a request may be sent, or raise `Deferred`. The block's outcome sets the pace."""
        gap = 60 / per_minute if per_minute else 0.0
        if at_once and self._present >= at_once * (1 + _WAITERS_A_SLOT):
            raise self._deferred(name, max(gap, self._seconds_a_call / at_once))
        self._present += 1
        try:
            async with self._slots.setdefault(at_once or 0, asyncio.Semaphore(at_once or 1 << 30)):
                reserved_at = time.monotonic()
                if (wait := self._pace.reserve(reserved_at, gap, _PATIENCE_SECONDS)) is None:
                    raise self._deferred(name, gap)
                if wait:
                    await asyncio.sleep(wait)
                self._pace.sent(sent_at := time.monotonic())
                try:
                    yield
                except ModelFailure as error:
                    if error.kind == "rate_limit" and not isinstance(error, Deferred):
                        self._pace.refused(reserved_at, sent_at, time.monotonic())
                    raise
                self._answered_at = time.monotonic()
                self._seconds_a_call += (self._answered_at - sent_at - self._seconds_a_call) / 4
        finally:
            self._present -= 1

    def _deferred(self, name: str, gap: float) -> Deferred:
        seconds = self._pace.defer(now := time.monotonic(), gap)
        if seconds > LONGEST_DEFERRAL_SECONDS - 1:
            seconds *= random.uniform(0.5, 1)
        return Deferred(
            name,
            seconds,
            is_limited=self._pace.learned_gap(now) > gap,
            is_answering=now - self._answered_at < _LATELY_SECONDS + gap,
        )


_pacers: WeakKeyDictionary[asyncio.AbstractEventLoop, LRUCache[Hashable, Pacer]] = WeakKeyDictionary()


def pacer_for(key: Hashable) -> Pacer:
    """The running loop's pacer for a model and its credentials."""
    loop = asyncio.get_running_loop()
    if loop not in _pacers:
        _pacers[loop] = LRUCache(10_000)
    return _pacers[loop].get(key) or _pacers[loop].setdefault(key, Pacer())
