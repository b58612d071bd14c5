"""Serve clients' short polls from Temporal's long polls.

Temporal can lose a task whose poll is cancelled, so a long poll is never tied to an HTTP request. One
runs for each task queue while clients poll it. A task that no client takes in time is given back to
Temporal.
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
from perdure.activities.backoff import delays

T = TypeVar("T")

MAX_QUEUES = 5_000
_LONG_POLL = timedelta(seconds=30)
_HOLD_SECONDS = 1.0
"""How long after a client's last poll a task is held for it. Live clients poll again within 0.1 s."""
_PAUSE_SECONDS = 0.5


@dataclass
class _Queue(Generic[T]):
    """The clients waiting on one task queue, and the state of its long poll."""

    waiters: list["asyncio.Future[T]"] = field(default_factory=list)
    joined: asyncio.Event = field(default_factory=asyncio.Event)
    last_asked: float = 0.0
    has_task: bool = False


class Polls(Generic[T]):
    """Runs the long polls, and hands each task to one waiting client."""

    def __init__(
        self,
        client: Client,
        prepare: Callable[[PollActivityTaskQueueResponse], Awaitable[T | None]],
        give_back: Callable[[T], Awaitable[None]],
    ) -> None:
        """`prepare` turns a polled activity into a client's task, or disposes of it and returns None."""
        self._client, self._prepare, self._give_back = client, prepare, give_back
        self._queues: dict[str, _Queue[T]] = {}
        self._pumps: dict[str, asyncio.Task[None]] = {}
        self._is_closed = False

    async def take(self, queues: Sequence[str], seconds: float) -> T | None:
        """The first task from any of the queues, or None if none comes within `seconds`."""
        if self._is_closed:
            await asyncio.sleep(min(seconds, _PAUSE_SECONDS))
            return None
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        states = [self._state_of(queue) for queue in queues]
        for state in states:
            state.waiters.append(waiter)
            state.joined.set()
        try:
            await asyncio.wait([waiter], timeout=seconds)
        finally:
            for state in states:
                state.waiters.remove(waiter)
                state.last_asked = time.monotonic()
        return waiter.result() if waiter.done() and not waiter.cancelled() else None

    async def close(self) -> None:
        """End clients' polls with no task, and give back the tasks that no client has taken."""
        self._is_closed = True
        for queue, state in self._queues.items():
            for waiter in state.waiters:
                waiter.cancel()
            if not state.has_task:
                self._pumps[queue].cancel()
        await asyncio.gather(*self._pumps.values(), return_exceptions=True)

    def _state_of(self, queue: str) -> _Queue[T]:
        if queue not in self._queues:
            if len(self._queues) >= MAX_QUEUES:
                raise HTTPException(429, f"Clients poll for over {MAX_QUEUES} kinds of task. Add a gateway.")
            self._queues[queue] = _Queue()
            self._pumps[queue] = asyncio.create_task(self._pump(queue, self._queues[queue]))
        return self._queues[queue]

    async def _pump(self, queue: str, state: _Queue[T]) -> None:
        """Long-poll one task queue for as long as a client is waiting on it."""
        request = PollActivityTaskQueueRequest(
            namespace=self._client.namespace, task_queue=TaskQueue(name=queue), identity=self._client.identity
        )
        poll = self._client.workflow_service.poll_activity_task_queue
        pauses = delays(_PAUSE_SECONDS, 5)
        try:
            while any(not waiter.done() for waiter in state.waiters):
                try:
                    state.has_task = False
                    polled = await poll(request, timeout=_LONG_POLL)
                    state.has_task, pauses = bool(polled.task_token), delays(_PAUSE_SECONDS, 5)
                    if state.has_task and (task := await self._prepare(polled)):
                        await self._hand_over(task, state)
                except Exception as error:
                    # The worker already reports an outage of Temporal, once and not for every queue.
                    level = logging.DEBUG if isinstance(error, RPCError) else logging.WARNING
                    logger.log(level, "Could not take a task from %s: %s", queue, safe_error_text(str(error)))
                    await asyncio.sleep(next(pauses))
        finally:
            del self._queues[queue], self._pumps[queue]

    async def _hand_over(self, task: T, state: _Queue[T]) -> None:
        """Give the task to a waiting client, or back to Temporal if none comes within `_HOLD_SECONDS`."""
        waiter = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(state.last_asked + _HOLD_SECONDS - time.monotonic()):
                    while not (waiter := next((each for each in state.waiters if not each.done()), None)):
                        state.joined.clear()
                        await state.joined.wait()
        finally:
            if waiter:
                waiter.set_result(task)
            else:
                await self._give_back(task)
