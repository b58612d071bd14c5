"""An event loop on a thread of its own."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """Runs an event loop on a daemon thread, from construction until `stop`."""

    def __init__(
        self, name: str, make: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
    ) -> None:
        self.loop = make()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.run_forever()
        if left := asyncio.all_tasks(self.loop):
            for task in left:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(left, timeout=2))
        self.loop.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Schedule a coroutine on this loop, from any thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on this loop, and await its result from another loop."""
        return await asyncio.wrap_future(self.submit(work))

    def stop(self) -> None:
        """Ask the loop to stop and cancel its remaining tasks, without waiting for that."""
        # One more turn of the loop lets work that was only just submitted begin, so that it is cancelled.
        self.loop.call_soon_threadsafe(self.loop.call_soon, self.loop.stop)
