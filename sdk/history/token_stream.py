"""Stream one model call's token deltas, whether its worker is in this process or another."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from itertools import groupby

from perdure.activities.token_buffer import TokenBuffer, token_buffer
from perdure.core.activity_io import HeartbeatDetails, Turn
from perdure.core.errors import PerdureError
from perdure.core.events import Event, EventType
from perdure.sdk.history.reader import HistoryReader
from perdure.worker.connection import Connection

_EMBEDDED_POLL_SECONDS, _POLL_SECONDS = 0.08, 0.4
_POLLS_A_SECOND = 20
"""The most that one process asks of a server that is not the embedded one, over all its streams."""
_QUIET_SECONDS = 2.0
"""With a relay, heartbeats are read only once it has brought nothing for this long."""
_REST_SECONDS = 0.005
_SINGLY = 256
"""After this many deltas in a turn, those that arrive together are joined. With the pause between
batches, that bounds the cost of a reader however fast the model writes."""


_polled: Counter[TokenBuffer] = Counter()
"""The turns whose heartbeats this process is reading, and how many viewers each has."""


class TokenStream:
    """Emits one model call's deltas. Those after the last `reset` always add up to the recorded reply."""

    def __init__(
        self,
        reader: HistoryReader,
        connection: Connection,
        run_id: str,
        temporal_run: str,
        activity_id: str,
        emit: Callable[[Event], Awaitable[None]],
    ) -> None:
        self._reader, self._connection, self._emit = reader, connection, emit
        self._ids, self._activity_id = (run_id, temporal_run), activity_id
        self._held = ExitStack()
        self._buffer = self._held.enter_context(token_buffer(temporal_run, activity_id))
        self._read, self._attempt = 0, 0
        self._sent: list[str] = []
        self.stale = False
        """Whether the reader may hold text of this turn from an earlier connection, and needs a `reset`."""
        self._woken = asyncio.Event()
        self._ending = False
        self._forwarder: asyncio.Task[None] | None = None
        self._poller: asyncio.Task[None] | None = None

    def go_live(self) -> None:
        """Start passing on deltas as they arrive, for a model call that is still running."""
        if self._forwarder:
            return
        loop = asyncio.get_running_loop()

        def wake() -> None:
            if not self._woken.is_set():
                with suppress(RuntimeError):  # The reader's loop has closed.
                    loop.call_soon_threadsafe(self._woken.set)

        self._buffer.wakers.append(wake)
        self._held.callback(self._buffer.wakers.remove, wake)
        if self._connection.token_relay and not self._buffer.is_local:
            turn = f"{self._ids[1]}:{self._activity_id}"
            self._held.enter_context(self._connection.token_relay.following(turn, self._buffer))
        self._forwarder, self._poller = (
            asyncio.create_task(self._pass_on()),
            asyncio.create_task(self._poll()),
        )

    async def finish(self, turn: Turn | None) -> None:
        """Emit what makes the sent text match the recorded reply. `turn` is None if the call gave none."""
        self._ending = True
        self._woken.set()
        await (self._forwarder or self._flush())
        text = turn.message.content if turn and not (turn.unfinished or turn.mistake) else ""
        attempt, sent = turn.attempt if turn else self._attempt, "".join(self._sent)
        if self.stale or not text.startswith(sent) or (sent and attempt != self._attempt):
            await self._reset(attempt)
            sent = ""
        if rest := text[len(sent) :]:
            await self._emit(Event(type=EventType.TEXT_DELTA, content=rest, attempt=attempt))
        self.close()

    def close(self) -> None:
        for task in filter(None, (self._forwarder, self._poller)):
            task.cancel()
        self._held.close()

    async def _pass_on(self) -> None:
        while True:
            ending = self._ending
            self._woken.clear()
            await self._flush()
            if ending:
                return
            if self._read > _SINGLY:
                await asyncio.sleep(_REST_SECONDS)
            await self._woken.wait()

    async def _flush(self) -> None:
        pieces = self._buffer.pieces[self._read :]
        self._read += len(pieces)
        if self._read > _SINGLY:
            attempts = groupby(pieces, key=lambda piece: piece[0])
            pieces = [(attempt, "".join(text for _, text in same)) for attempt, same in attempts]
        for attempt, text in pieces:
            if self.stale or (self._sent and attempt != self._attempt):
                await self._reset(attempt)
            self._attempt = attempt
            if text:
                self._sent.append(text)
                await self._emit(Event(type=EventType.TEXT_DELTA, content=text, attempt=attempt))

    async def _reset(self, attempt: int) -> None:
        self.stale, self._sent = False, []
        await self._emit(Event(type=EventType.RESET, attempt=attempt))

    async def _poll(self) -> None:
        """Copy a remote worker's heartbeat details into the buffer. Readers in a process share polls."""
        buffer, relay = self._buffer, self._connection.token_relay
        heard_at, pieces = time.monotonic(), len(buffer.pieces)
        _polled[buffer] += 1
        try:
            while True:
                every = (
                    _EMBEDDED_POLL_SECONDS
                    if self._connection.embedded
                    else max(_POLL_SECONDS, len(_polled) / _POLLS_A_SECOND)
                )
                await asyncio.sleep(every / 4)
                now = time.monotonic()
                if pieces != (pieces := len(buffer.pieces)):
                    heard_at = now
                is_relayed = relay and relay.is_up and now - heard_at < _QUIET_SECONDS
                if buffer.is_local or is_relayed or now - buffer.polled_at < every:
                    continue
                buffer.polled_at = now
                with suppress(PerdureError):  # The recorded reply makes up for anything missed.
                    await self._read_heartbeat()
                pieces = len(buffer.pieces)
        finally:
            _polled[buffer] -= 1
            if not _polled[buffer]:
                del _polled[buffer]

    async def _read_heartbeat(self) -> None:
        for activity in (await self._reader.describe(*self._ids)).pending_activities:
            if activity.activity_id == self._activity_id and (details := activity.heartbeat_details.payloads):
                self._buffer.merge(await self._reader.decode(details[0], HeartbeatDetails))
