"""Send a model's text to its viewers: directly in this process, and by relay or heartbeat to others."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from perdure.activities.attempts import Attempt
from perdure.activities.token_buffer import token_buffer
from perdure.core.activity_io import HeartbeatDetails, ModelCall
from perdure.core.model import ModelFailure

_WHOLE_SECONDS = 1.0
"""How often a heartbeat carries the text from its start, for viewers that came late."""
_LINGER_SECONDS = 5
"""How long a finished token buffer is kept, for a viewer that learns of the turn only after it ended."""


def discard_text(text: str) -> None:
    """Drop the pieces of an answer that nobody may see yet."""


class Relay(Protocol):
    """A quicker way to other processes than heartbeats."""

    is_up: bool

    def publish(self, turn: str, piece: HeartbeatDetails) -> None: ...


class TokenPublisher:
    """A worker's outlet for streamed text."""

    def __init__(self, relay: Relay | None, *, is_embedded: bool) -> None:
        self._relay, self._is_embedded = relay, is_embedded

    @contextmanager
    def streaming(self, call: ModelCall, attempt: Attempt) -> Iterator[Callable[[str], None]]:
        """Yield the `on_text` of one attempt."""
        if not call.stream or call.withhold:
            yield discard_text
            return
        info, held, whole_at = attempt.info, ExitStack(), 0.0
        buffer = held.enter_context(token_buffer(info.workflow_run_id or "", info.activity_id))

        def streamed() -> dict[str, int | str]:
            nonlocal whole_at
            if is_due := time.monotonic() - whole_at >= _WHOLE_SECONDS:
                whole_at = time.monotonic()
            return buffer.latest(whole=is_due)

        def write(number: int, text: str) -> None:
            buffer.write(number, text)
            if relay := self._relay:
                piece = HeartbeatDetails(attempt=number, offset=buffer.length - len(text), text=text)
                relay.publish(f"{info.workflow_run_id}:{info.activity_id}", piece)

        def on_text(text: str) -> None:
            write(info.attempt, text)
            # Where heartbeats are billed, a viewer in this process is taken to be the one that counts.
            if not (self._relay and self._relay.is_up) and (self._is_embedded or not buffer.wakers):
                attempt.announce()

        buffer.is_local, attempt.streamed = True, streamed
        try:
            yield on_text
        except ModelFailure:
            # Viewers drop the text now, and not only once the next attempt speaks.
            write(info.attempt + 1, "")
            attempt.update(**buffer.latest())
            raise
        finally:
            buffer.is_local = False
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, held.close)
