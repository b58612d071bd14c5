"""The transcript as a workflow holds it: append-only, and sent to activities once."""

from collections.abc import Iterable

from perdure.core import limits
from perdure.core.activity_io import MessagePage, TranscriptDelta
from perdure.core.context_window import size_of
from perdure.core.messages import Message, SegmentRef, Transcript


class TranscriptBuffer:
    """A run's transcript: a reference to the part stored before this Temporal run, then `messages`."""

    def __init__(self, transcript: Transcript) -> None:
        self.base = transcript.head
        self.head = transcript.head
        """The latest stored segment. It advances each time the transcript is stored; `base` does not."""
        self.summary, self.task = transcript.summary, transcript.task
        self.messages = list(transcript.tail)
        self.left_out: dict[str, tuple[str, ...]] = {}
        """All that this run and its members have had to leave out. See `Message.left_out`."""
        self._is_news = False
        self._sent = 0

    def __len__(self) -> int:
        return _length(self.base) + len(self.messages)

    def add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._learn(message.left_out)
            self.messages.append(message.replace(left_out=self.left_out) if self._is_news else message)
            self._is_news = False

    def remember(self, left_out: dict[str, tuple[str, ...]]) -> None:
        """Have the next message carry what a member left out, since the member's own replies are not kept."""
        self._is_news |= bool(left_out)
        self._learn(left_out)

    def _learn(self, left_out: dict[str, tuple[str, ...]]) -> None:
        for model, keys in left_out.items():
            self.left_out = self.left_out | {model: tuple(sorted({*self.left_out.get(model, ()), *keys}))}

    def since(self, index: int) -> tuple[Message, ...]:
        """The messages in memory from `index` on, counting from the start of the whole transcript."""
        return tuple(self.messages[max(0, index - _length(self.base)) :])

    def snapshot(self) -> Transcript:
        """The transcript as a reference to its stored part, plus the messages not stored yet."""
        return Transcript(
            head=self.head, tail=self.since(_length(self.head)), summary=self.summary, task=self.task
        )

    def is_bulky(self, start: int = 0) -> bool:
        """Whether the unstored messages from `start` on are too long to copy between workflows."""
        unstored = self.since(max(start, _length(self.head)))
        return sum(map(size_of, unstored)) > limits.INLINE_TRANSCRIPT_BYTES

    def delta(self) -> TranscriptDelta:
        """The transcript for an activity, with only the messages added since the previous call."""
        known, self._sent = self._sent, len(self.messages)
        return TranscriptDelta(
            base=self.base,
            known=known,
            new=tuple(self.messages[known:]),
            summary=self.summary,
            task=self.task,
        )

    def page(self, start: int, end: int) -> MessagePage:
        """`messages[start:end]`, cut short once it passes `WINDOW_BYTES`."""
        page: list[Message] = []
        room = limits.WINDOW_BYTES
        for message in self.messages[start:end]:
            page.append(message)
            if (room := room - size_of(message)) < 0:
                break
        return MessagePage(messages=tuple(page))


def _length(segment: SegmentRef | None) -> int:
    return segment.length if segment else 0
