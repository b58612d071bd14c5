"""Keep a connection between calls, share it among them, and replace it without cutting one off.

Each connection lives in a task of its own. The libraries' task groups must be left by the task
that entered them, and they cancel that task when they fail, which must never be a run's call.
"""

import asyncio
import contextvars
import importlib
import sys
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, TypeVar

T = TypeVar("T")
Opener = Callable[[], AbstractAsyncContextManager[T]]

_CLOSING_SECONDS = 3
_imported: set[str] = set()


async def import_off_loop(module: str) -> None:
    """Import a slow library without stalling the other calls on this worker."""
    if module not in _imported or module not in sys.modules:
        await asyncio.to_thread(importlib.import_module, module)
        _imported.add(module)


def own_deadline(timeout_seconds: float) -> float:
    """A timeout slightly shorter than the engine's, so that the tool can raise a more specific error."""
    return timeout_seconds - min(1.0, timeout_seconds / 10)


def root_cause(error: BaseException) -> BaseException:
    """The first exception inside any nesting of exception groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class Connection(Generic[T]):
    """One client, held open by a task of its own and shared by concurrent calls."""

    def __init__(self, opener: Opener[T]) -> None:
        import anyio

        self.retired = False
        self._users = 0
        self._opened: list[T] = []
        self._failure: Exception = ConnectionError("the connection was closed while it opened")
        self._settled = asyncio.Event()
        self._unwanted = asyncio.Event()
        self._scope = anyio.CancelScope()
        # A fresh context, or the connection would pin the first call's activity for good.
        self.task = asyncio.create_task(self._hold(opener), context=contextvars.Context())

    @property
    def is_open(self) -> bool:
        return bool(self._opened)

    async def client(self) -> T:
        """Wait until the connection is open, or raise the reason why it is not."""
        await self._settled.wait()
        if not self._opened:
            raise self._failure
        return self._opened[0]

    def retire(self) -> None:
        """Take no more calls, and close after those under way."""
        self.retired = True
        if not self._users and not self._unwanted.is_set():
            self._unwanted.set()
            grace = _CLOSING_SECONDS if self._opened else 0
            self._scope.deadline = self.task.get_loop().time() + grace

    def enter(self) -> None:
        """Count a call as using the connection, until it calls `leave`."""
        self._users += 1

    def leave(self) -> None:
        """End a call's use. The last to leave closes a connection that is retired or has not opened."""
        self._users -= 1
        if self.retired or not (self._users or self._opened):
            self.retire()

    async def _hold(self, opener: Opener[T]) -> None:
        try:
            with self._scope:
                async with opener() as client:
                    self._opened.append(client)
                    self._settled.set()
                    await self._unwanted.wait()
        except Exception as error:
            cause = root_cause(error)
            self._failure = cause if isinstance(cause, Exception) else error
        finally:
            self.retired = True
            self._settled.set()


class Connections(Generic[T]):
    """One connection for each event loop and each value of the settings, credentials included."""

    def __init__(self, most: int = 1) -> None:
        self._most = most
        self._current: dict[Hashable, Connection[T]] = {}
        """Least recently used first."""
        self._alive: set[Connection[T]] = set()
        self._keep = True

    @property
    def are_closed(self) -> bool:
        return not self._alive

    @asynccontextmanager
    async def use(self, settings: Hashable, opener: Opener[T]) -> AsyncIterator[Connection[T]]:
        """Share the connection that has these settings, or open one. Past a limit, the idlest closes."""
        key = (loop := asyncio.get_running_loop(), settings)
        connection = self._current.pop(key, None)
        if connection is None or connection.retired:
            connection = opened = Connection(opener)
            self._alive.add(opened)
            opened.task.add_done_callback(lambda _: self._forget(key, opened))
            here = [each for each in tuple(self._current.values()) if each.task.get_loop() is loop]
            for idle in here[: max(0, len(here) + 1 - self._most)]:
                idle.retire()
        self._current[key] = connection
        connection.enter()
        try:
            yield connection
        finally:
            connection.retired |= not self._keep
            connection.leave()

    def stop_keeping(self) -> None:
        """From now on, close each connection as soon as no call uses it."""
        self._keep = False
        self._retire_all()

    async def close(self) -> None:
        """Close this loop's connections, after the calls under way. A later call opens a new one."""
        if tasks := self._retire_all():
            await asyncio.wait(tasks)

    def _retire_all(self) -> list[asyncio.Task[None]]:
        loop = asyncio.get_running_loop()
        here = [connection for connection in tuple(self._alive) if connection.task.get_loop() is loop]
        for connection in here:
            connection.retire()
        return [connection.task for connection in here]

    def _forget(self, key: Hashable, connection: Connection[T]) -> None:
        self._alive.discard(connection)
        if self._current.get(key) is connection:
            del self._current[key]
