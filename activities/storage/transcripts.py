"""Read and write what the payload store holds of a run: transcript segments and large results."""

from collections.abc import Iterable

from perdure.activities.lru import Lru
from perdure.activities.storage.blobs import Blobs
from perdure.core.messages import Message, Segment, SegmentRef, Transcript
from perdure.core.runs import Value

RESULT_MARK = b"result\n"
"""Starts each stored result, so that paging by id cannot reach a segment or a payload."""

_BEGINNING = 1_000
_MERGED_SEGMENTS, _SMALL_BYTES = 32, 32 * 1024


def result_text(data: bytes) -> str:
    return str(memoryview(data)[len(RESULT_MARK) :], "utf-8")


class TranscriptStore:
    """For one event loop at a time."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self._segments: Lru[Segment] = Lru(entries=2_000, size=16 * 1024 * 1024)

    async def append(self, scope: str, head: SegmentRef | None, messages: Iterable[Message]) -> SegmentRef:
        """Add a segment. Many small ones in a row are stored again as one, to keep the chain short."""
        new, small, before = tuple(messages), list[Message](), head
        segment = Segment(previous=head, messages=new)
        for _ in range(_MERGED_SEGMENTS):
            if not before or before.blob.size > _SMALL_BYTES:
                break
            earlier = await self._segment(before)
            small[:0], before = earlier.messages, earlier.previous
        else:
            segment = Segment(previous=before, messages=(*small, *new))
        blob = await self.blobs.put(scope, segment.encoded())
        self._segments.put(blob.key, segment, blob.size)
        return SegmentRef(blob=blob, length=(head.length if head else 0) + len(new))

    async def stored(self, head: SegmentRef | None, start: int = 0) -> list[Message]:
        """The messages up to `head`, from index `start` on."""
        parts: list[tuple[Message, ...]] = []
        while head and head.length > start:
            segment = await self._segment(head)
            parts.append(segment.messages[max(0, start - (head.length - len(segment.messages))) :])
            head = segment.previous
        return [message for part in reversed(parts) for message in part]

    async def _segment(self, ref: SegmentRef) -> Segment:
        key = ref.blob.key
        segment = self._segments.get(key) or Segment.model_validate_json(await self.blobs.get(ref.blob))
        self._segments.put(key, segment, ref.blob.size)
        return segment

    async def messages(self, transcript: Transcript, start: int = 0) -> list[Message]:
        """A transcript from index `start` on, with every message whole."""
        tail = transcript.tail[max(0, start - (transcript.length - len(transcript.tail))) :]
        return [
            await self.whole_message(message)
            for message in (*await self.stored(transcript.head, start), *tail)
        ]

    async def whole_message(self, message: Message) -> Message:
        if not message.stored:
            return message
        return message.replace(content=result_text(await self.blobs.get(message.stored)), stored=None)

    async def whole(self, value: Value) -> Value:
        if not value.stored:
            return value
        return Value(text=result_text(await self.blobs.get(value.stored)), is_json=value.is_json)

    async def store_value(self, scope: str, value: Value) -> Value:
        """Store a value, and return its beginning with the reference."""
        stored = await self.blobs.put(scope, RESULT_MARK + value.text.encode())
        return value.replace(text=value.text[:_BEGINNING], stored=stored)
