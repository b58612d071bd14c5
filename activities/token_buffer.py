"""Buffers for streamed model text, shared within a process.

A model activity writes its pieces here, and viewers in the same process read them at once. For an
activity elsewhere, its text is copied in from a relay or from heartbeat details.
None of this touches history.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure.core.activity_io import HeartbeatDetails
from perdure.core.limits import EXTERNAL_PAYLOAD_BYTES

_WINDOW_CHARS = 4_000
_WHOLE_BYTES = EXTERNAL_PAYLOAD_BYTES - 2_048
"""A larger heartbeat would leave a file in the payload store."""


class TokenBuffer:
    """The text that one model activity has streamed so far, over all its attempts."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, str]] = []
        """Append-only pairs of attempt number and text. An empty text voids earlier attempts."""
        self.is_local = False
        """An activity in this process is writing it."""
        self.polled_at = 0.0
        self.wakers: list[Callable[[], object]] = []
        self.holders = 0
        self._attempt, self._length, self._recent = 0, 0, ""

    @property
    def length(self) -> int:
        """How many characters the latest attempt has written."""
        return self._length

    def write(self, attempt: int, text: str) -> None:
        """Append a piece and wake the viewers. A piece from an outdated attempt is ignored."""
        if attempt < self._attempt:
            return
        if attempt > self._attempt:
            self._attempt, self._length, self._recent = attempt, 0, ""
        self._length += len(text)
        self._recent = (self._recent + text)[-_WHOLE_BYTES:]
        self.pieces.append((attempt, text))
        for wake in tuple(self.wakers):
            wake()

    def latest(self, *, whole: bool = False) -> dict[str, int | str]:
        """Heartbeat fields that carry the end of the text, or the `whole` text if that fits."""
        fits = whole and len(json.dumps(self._recent, ensure_ascii=False).encode()) < _WHOLE_BYTES
        text = self._recent if fits else self._recent[-_WINDOW_CHARS:]
        return {"attempt": self._attempt, "offset": self._length - len(text), "text": text}

    def merge(self, beat: HeartbeatDetails) -> None:
        """Append the new text in a heartbeat. After a gap, wait for a heartbeat that covers it."""
        with _lock:
            if self.is_local:
                return
            if beat.attempt > self._attempt:
                self.write(beat.attempt, "")
            if beat.offset <= self._length < beat.offset + len(beat.text):
                self.write(beat.attempt, beat.text[self._length - beat.offset :])


_buffers: dict[tuple[str, str], TokenBuffer] = {}
_lock = threading.RLock()


@contextmanager
def token_buffer(temporal_run_id: str, activity_id: str) -> Iterator[TokenBuffer]:
    """The buffer of one model activity, kept for as long as anyone is inside this context."""
    key = (temporal_run_id, activity_id)
    with _lock:
        buffer = _buffers.setdefault(key, TokenBuffer())
        buffer.holders += 1
    try:
        yield buffer
    finally:
        with _lock:
            buffer.holders -= 1
            if not buffer.holders:
                del _buffers[key]
