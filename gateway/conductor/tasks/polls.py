"""Serve clients' short polls from Temporal's long ones.

Temporal loses a task whose poll is cut off, so a poll here is never tied to a request. One runs
for each queue while clients ask for it. A task that no client comes for in time is given back.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Generic, TypeVar

from fastapi import HTTPException
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest, PollActivityTaskQueueResponse
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.activities.attempts import logger, safe_error_text

T = TypeVar("T")

MAX_QUEUES = 5_000
_LONG_POLL = timedelta(seconds=30)
_HOLD_SECONDS = 1.0
"""Clients pause for 0.1 s between polls. One that has been silent for this long may be gone."""
_PAUSE_SECONDS = 0.5


@dataclass
class _Queue(Generic[T]):
    waiters: list["asyncio.Future[T]"] = field(default_factory=list)
    joined: asyncio.Event = field(default_factory=asyncio.Event)
    last_asked: float = 0.0
    has_task: bool = False


class Polls(Generic[T]):
    def __init__(
        self,
        client: Client,
        prepare: Callable[[PollActivityTaskQueueResponse], Awaitable[T | None]],
        give_back: Callable[[T], Awaitable[None]],
    ) -> None:
        """`prepare` turns what Temporal gave into what a client takes, or deals with it and returns None."""
        self._client, self._prepare, self._give_back = client, prepare, give_back
        self._lines: dict[str, _Queue[T]] = {}
        self._pumps: dict[str, asyncio.Task[None]] = {}
        self._is_closed = False

    async def take(self, queues: Sequence[str], seconds: float) -> T | None:
        """The first task that any of the queues has within this time."""
        if self._is_closed:
            await asyncio.sleep(min(seconds, _PAUSE_SECONDS))
            return None
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        lines = [self._line(queue) for queue in queues]
        for line in lines:
            line.waiters.append(waiter)
            line.joined.set()
        try:
            await asyncio.wait([waiter], timeout=seconds)
        finally:
            for line in lines:
                line.waiters.remove(waiter)
                line.last_asked = time.monotonic()
        return waiter.result() if waiter.done() and not waiter.cancelled() else None

    async def close(self) -> None:
        """Send waiting clients away with nothing, and give back the tasks that are held."""
        self._is_closed = True
        for queue, line in self._lines.items():
            for waiter in line.waiters:
                waiter.cancel()
            if not line.has_task:
                self._pumps[queue].cancel()
        await asyncio.gather(*self._pumps.values(), return_exceptions=True)

    def _line(self, queue: str) -> _Queue[T]:
        if queue not in self._lines:
            if len(self._lines) >= MAX_QUEUES:
                raise HTTPException(429, f"Clients poll for over {MAX_QUEUES} kinds of task. Add a gateway.")
            self._lines[queue] = _Queue()
            self._pumps[queue] = asyncio.create_task(self._pump(queue, self._lines[queue]))
        return self._lines[queue]

    async def _pump(self, queue: str, line: _Queue[T]) -> None:
        request = PollActivityTaskQueueRequest(
            namespace=self._client.namespace, task_queue=TaskQueue(name=queue), identity=self._client.identity
        )
        poll = self._client.workflow_service.poll_activity_task_queue
        try:
            while any(not waiter.done() for waiter in line.waiters):
                try:
                    line.has_task = False
                    polled = await poll(request, timeout=_LONG_POLL)
                    line.has_task = bool(polled.task_token)
                    if line.has_task and (task := await self._prepare(polled)):
                        await self._hand_over(task, line)
                except Exception as error:
                    # The worker already reports an outage of Temporal, once and not for every queue.
                    level = logging.DEBUG if isinstance(error, RPCError) else logging.WARNING
                    logger.log(level, "Could not take a task from %s: %s", queue, safe_error_text(str(error)))
                    await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            del self._lines[queue], self._pumps[queue]

    async def _hand_over(self, task: T, line: _Queue[T]) -> None:
        waiter = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(line.last_asked + _HOLD_SECONDS - time.monotonic()):
                    while not (waiter := next((each for each in line.waiters if not each.done()), None)):
                        line.joined.clear()
                        await line.joined.wait()
        finally:
            if waiter:
                waiter.set_result(task)
            else:
                await self._give_back(task)
