"""Turn the bytes of a 200 response into events, be they server-sent events or one JSON body."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Collection

from perdure.activities.providers import errors
from perdure.activities.providers.reply_builder import (
    MAX_REPLY_CHARS,
    ReplyBuilder,
    as_objects,
    as_text,
    too_large,
)
from perdure.core.base import Json, JsonObject
from perdure.core.model import ModelFailure, ToolSpec

_MAX_EVENT_BYTES = 4 * MAX_REPLY_CHARS
_MAX_STREAM_BYTES = 16 * MAX_REPLY_CHARS
_decode = json.JSONDecoder(strict=False).decode


class OtherProtocol(ModelFailure):
    """A successful response is not in the form of the API that was asked."""


class ReplyParser(ABC):
    """Splits a response body into events for a `ReplyBuilder`. Each API's subclass implements `take`."""

    def __init__(
        self, draft: ReplyBuilder, tools: Collection[ToolSpec] = (), keeps: Collection[str] = ()
    ) -> None:
        """`tools` are those offered in the request, and `keeps` is `Dialect.keeps`."""
        self.draft, self._tools, self._keeps = draft, tools, keeps
        self._opening = b""
        self.is_stream: bool | None = None
        self._rest = bytearray()
        self._held: list[bytes] = []
        self._is_error = False
        self._event_bytes = 0
        self._bytes = 0

    @abstractmethod
    def take(self, event: JsonObject) -> None:
        """Add one event, or a whole reply, to the builder."""

    def settle(self) -> None:  # noqa: B027
        """Add to the builder whatever can only be worked out once the response has ended."""

    def feed(self, data: bytes) -> None:
        """Parse the next chunk of the body. Raises `ModelFailure` for an error event or a broken stream."""
        self._bytes += len(data)
        if self._bytes > _MAX_STREAM_BYTES or len(self._rest) + self._event_bytes > _MAX_EVENT_BYTES:
            raise too_large()
        if self.is_stream is None:
            # Content types are often wrong, so the first character decides.
            self._opening = (self._opening + data).removeprefix(codecs.BOM_UTF8).lstrip()
            if codecs.BOM_UTF8.startswith(self._opening):
                return
            data, self._opening = self._opening, b""
            self.is_stream = not data.startswith((b"{", b"[", b"<"))
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if self.is_stream else 0
        if end:
            lines = (bytes(self._rest) + data[:end]).splitlines()
            self._rest.clear()
            for line in lines:
                self._line(line)
        self._rest += data[end:]

    def close(self) -> None:
        """Parse any buffered bytes once the body has ended, then call `settle`."""
        if self.is_stream:
            for line in bytes(self._rest).splitlines():
                self._line(line)
        elif self._rest:
            if (body := _parsed(bytes(self._rest))) is None:
                start = self._rest.decode(errors="replace")
                raise OtherProtocol("unavailable", f"The reply is not a model's: {errors.safe(start)[:200]}")
            self._take_all(body)
        self.settle()

    def _line(self, line: bytes) -> None:
        if self.draft.ended:
            return
        if line.startswith(b"data:"):
            self._data(line[5:].strip())
        elif not line:
            if self._held:
                # Skipping it would leave a hole in the text or in a call's arguments.
                raise ModelFailure("unavailable", "The stream held an event that is not valid JSON.")
            self._is_error = False
        elif line.startswith(b"event:"):
            self._is_error = line[6:].strip() == b"error"
        elif line.startswith(b"error:"):
            self._is_error = True
            self._data(line[6:].strip())
        elif line.startswith(b"{"):
            self._data(line)

    def _data(self, data: bytes) -> None:
        if not self._held and not data.startswith((b"{", b"[{")):
            if self._is_error:
                raise errors.from_error(data.decode(errors="replace"))
            self.draft.ended = data == b"[DONE]"
            return
        self._held.append(data)
        self._event_bytes += len(data)
        if len(self._held) > 10_000:
            raise too_large()
        # An event may span lines, yet some servers leave out the blank line between events.
        if not data.endswith((b"}", b"]")) or (event := _parsed(b"\n".join(self._held))) is None:
            return
        self._held.clear()
        self._event_bytes = 0
        if self._is_error:
            raise errors.from_error(event)
        self._take_all(event)

    def _take_all(self, events: Json) -> None:
        for event in as_objects(events):
            self.draft.id = self.draft.id or as_text(event.get("id"))
            self.take(event)


def _parsed(data: bytes) -> Json:
    try:
        return _decode(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
