"""Send a model's text to its viewers: directly in this process, and by heartbeat to others."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from perdure.activities.attempts import Attempt
from perdure.activities.token_buffer import token_buffer
from perdure.core.activity_io import ModelCall
from perdure.core.model import ModelFailure

_WHOLE_SECONDS = 1.0
"""How often a heartbeat carries the text from its start, for viewers that came late."""
_LINGER_SECONDS = 5
"""How long a finished token buffer is kept, for a viewer that learns of the turn only after it ended."""


def discard_text(text: str) -> None:
    """Drop the pieces of an answer that nobody may see yet."""


class TokenPublisher:
    """A worker's outlet for streamed text."""

    def __init__(self, *, is_embedded: bool) -> None:
        self._is_embedded = is_embedded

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

        def on_text(text: str) -> None:
            buffer.write(info.attempt, text)
            # Where heartbeats are billed, a viewer in this process is taken to be the one that counts.
            if self._is_embedded or not buffer.wakers:
                attempt.announce()

        buffer.is_local, attempt.streamed = True, streamed
        try:
            yield on_text
        except ModelFailure:
            # Viewers drop the text now, and not only once the next attempt speaks.
            buffer.write(info.attempt + 1, "")
            attempt.update(**buffer.latest())
            raise
        finally:
            buffer.is_local = False
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, held.close)
