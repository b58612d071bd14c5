"""Keep what one workflow task sends, and what the memo holds, under Temporal's limits."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure.core import limits
from perdure.core.base import Frozen

_OVERHEAD = 600


class ByteSemaphore:
    """A first-in, first-out semaphore that admits up to `WINDOW_BYTES` of payloads at once."""

    def __init__(self) -> None:
        self._free = limits.WINDOW_BYTES
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    @asynccontextmanager
    async def holding(self, payload: Frozen | str) -> AsyncIterator[None]:
        """Wait until the payload fits, and count its size for the duration of the block."""
        size = len(payload.encode() if isinstance(payload, str) else payload.encoded())
        # A payload near the threshold may or may not go to the payload store, so count it as inline.
        weight = min(size, limits.EXTERNAL_PAYLOAD_BYTES) + _OVERHEAD
        if self._queue or weight > self._free:
            admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._queue.append((weight, admitted))
            await admitted
        else:
            self._free -= weight
        try:
            yield
        finally:
            self._free += weight
            while self._queue and self._queue[0][0] <= self._free:
                needed, waiter = self._queue.popleft()
                if not waiter.done():
                    self._free -= needed
                    waiter.set_result(None)
