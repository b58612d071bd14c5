"""Carry streamed text between processes through a Redis or Valkey server.

Each piece is published, and also kept for a minute for viewers that come late. Nothing depends on it:
a piece that is lost reaches its viewers by heartbeat, or with the recorded reply.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from perdure.activities import backoff
from perdure.activities.attempts import logger, safe_error_text
from perdure.activities.token_buffer import TokenBuffer
from perdure.core.activity_io import HeartbeatDetails
from perdure.worker.loops import LoopThread

_PREFIX = "perdure:tokens:"
_PLAIN = b"json/plain"
_KEPT_SECONDS = 60
_TIMEOUT_SECONDS = 2


class TokenRelay:
    """One process's link to the server. It works on a thread of its own, so no caller ever waits for it."""

    def __init__(self, url: str, codec: PayloadCodec | None) -> None:
        self._redis = Redis.from_url(
            url,
            health_check_interval=15,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            socket_timeout=_TIMEOUT_SECONDS,
        )
        self._codec, self._thread = codec, LoopThread("perdure-relay")
        self.is_up = True
        """Whether the latest request was answered."""
        self._unsent: list[tuple[str, HeartbeatDetails]] = []
        self._followed: dict[str, list[TokenBuffer]] = {}
        self._has_unsent, self._has_changed = asyncio.Event(), asyncio.Event()
        self._working = self._thread.submit(self._work())

    def publish(self, turn: str, piece: HeartbeatDetails) -> None:
        """Send a piece of a turn's text to its viewers."""
        self._soon(self._queue, _PREFIX + turn, piece)

    @contextmanager
    def following(self, turn: str, buffer: TokenBuffer) -> Iterator[None]:
        """Copy a turn's text into a buffer, from its start."""
        self._soon(self._follow, _PREFIX + turn, buffer, True)
        try:
            yield
        finally:
            self._soon(self._follow, _PREFIX + turn, buffer, False)

    async def problem(self) -> str:
        """Why the server does not answer, or "" if it does."""
        try:
            await self._thread.call(self._redis.execute_command("PING"))  # type: ignore[no-untyped-call]
        except Exception as error:
            return safe_error_text(str(error))
        return ""

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self._thread.stop()

    def _soon(self, function: Callable[..., None], *args: object) -> None:
        with suppress(RuntimeError):
            self._thread.loop.call_soon_threadsafe(function, *args)

    def _queue(self, key: str, piece: HeartbeatDetails) -> None:
        self._unsent.append((key, piece))
        self._has_unsent.set()

    def _follow(self, key: str, buffer: TokenBuffer, is_wanted: bool) -> None:
        buffers = self._followed.setdefault(key, [])
        (buffers.append if is_wanted else buffers.remove)(buffer)
        if not buffers:
            del self._followed[key]
        self._has_changed.set()

    async def _work(self) -> None:
        try:
            await asyncio.gather(self._repeat(self._send), self._repeat(self._listen))
        finally:
            await self._redis.aclose()

    async def _repeat(self, work: Callable[[], Awaitable[None]]) -> None:
        failures = 0
        while True:
            try:
                await work()
            except* Exception as errors:  # A wrong option in the URL raises TypeError.
                if self.is_up:
                    cause = safe_error_text(str(errors.exceptions[0])).rstrip(".")
                    logger.warning(
                        "PERDURE_STREAM_URL fails (%s). Text goes through Temporal for now.", cause
                    )
                failures = 0 if self.is_up else failures + 1
                self.is_up = False
            await asyncio.sleep(backoff.delay(failures, 0.25, 5))
            self._unsent.clear()

    async def _send(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            pieces, self._unsent = self._unsent, []
            batch = self._redis.pipeline(transaction=False)
            for key, piece in _joined(pieces):
                data = await self._sealed(piece)
                batch.rpush(key, data)
                batch.expire(key, _KEPT_SECONDS)
                batch.publish(key, data)
            if await batch.execute():
                self.is_up = True

    async def _listen(self) -> None:
        while not self._followed:
            self._has_changed.clear()
            await self._has_changed.wait()
        async with self._redis.pubsub() as channels, asyncio.TaskGroup() as tasks:
            await channels.subscribe(_PREFIX)  # It reads nothing until it has one subscription.
            tasks.create_task(self._subscribe(channels))
            while True:
                if message := await channels.get_message(timeout=_TIMEOUT_SECONDS):
                    await self._take(message)

    async def _subscribe(self, channels: PubSub) -> None:
        subscribed: set[str] = set()
        while True:
            self._has_changed.clear()
            wanted = set(self._followed)
            if new := wanted - subscribed:
                await channels.subscribe(*new)
            if old := subscribed - wanted:
                await channels.unsubscribe(*old)
            subscribed = wanted
            await self._has_changed.wait()

    async def _take(self, message: dict[str, Any]) -> None:
        self.is_up, key = True, message["channel"].decode()
        if key in self._followed and message["type"] in ("subscribe", "message"):
            # What came before the subscription is in the list. A buffer ignores what it has already.
            is_new = message["type"] == "subscribe"
            for data in await self._redis.lrange(key, 0, -1) if is_new else [message["data"]]:
                if piece := await self._opened(data):
                    for buffer in self._followed.get(key, [])[:1]:
                        buffer.merge(piece)

    async def _sealed(self, piece: HeartbeatDetails) -> bytes:
        payloads = [Payload(metadata={"encoding": _PLAIN}, data=piece.encoded())]
        return (await self._codec.encode(payloads) if self._codec else payloads)[0].SerializeToString()

    async def _opened(self, data: Any) -> HeartbeatDetails | None:
        """The piece, or None if this process cannot read it, or it should have been encrypted and is not."""
        with suppress(Exception):
            payload = Payload.FromString(data)
            if self._codec and payload.metadata.get("encoding") == _PLAIN:
                return None
            [payload] = await self._codec.decode([payload]) if self._codec else [payload]
            return HeartbeatDetails.model_validate_json(payload.data)
        return None


def _joined(pieces: list[tuple[str, HeartbeatDetails]]) -> Iterator[tuple[str, HeartbeatDetails]]:
    """One piece for each attempt of each turn, so that a slow server is sent fewer."""
    groups: dict[tuple[str, int], list[HeartbeatDetails]] = {}
    for key, piece in pieces:
        groups.setdefault((key, piece.attempt), []).append(piece)
    for (key, _), same in groups.items():
        yield key, same[0].replace(text="".join(piece.text for piece in same))
