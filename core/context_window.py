"""Choose which part of a long transcript the model reads.

Cuts fall only before a user or assistant message, so a call, its results and its reasoning
are kept or dropped together.
"""

import json
from bisect import bisect_left
from collections.abc import Sequence

from perdure.core import limits
from perdure.core.messages import Attachment, BlobRef, Message, Quote, Summary, notice

_PREVIEW_HEAD, _PREVIEW_TAIL = 12_000, 4_000
_IMAGE_CHARS = 6_000
_MAX_QUOTES, _SHORT_CHARS = 12, 500


def size_of(message: Message) -> int:
    """The bytes that a message takes in history."""
    return len(message.encoded())


def weight(message: Message) -> int:
    """Roughly the characters of context that a message takes. An image counts by tokens, not by bytes."""
    if not message.attachments:
        return size_of(message)
    files = (
        _IMAGE_CHARS if f.url or f.media_type.startswith("image/") else len(f.data)
        for f in message.attachments
    )
    return size_of(message.replace(attachments=())) + sum(files)


def task_start(prompt: Sequence[Message]) -> int:
    """Where the request begins in a prompt that may hold earlier turns: at its last run of user messages."""
    start = max((index for index, message in enumerate(prompt) if message.role == "user"), default=0)
    while start and prompt[start - 1].role == "user":
        start -= 1
    return start


def task_among(messages: Sequence[Message], task: int | None, summary: Summary | None) -> range:
    """Where `Transcript.task` is in the messages that follow a summary. It is negative within the summary."""
    upto = summary.upto if summary else 0
    asked = {quote.index - upto for quote in (summary.quotes if summary else ())}
    if task is None:  # The transcript was begun with no prompt, or by an earlier release.
        start = max(
            (i for i, message in enumerate(messages) if message.is_from_user), default=max(asked, default=-1)
        )
    else:
        start = task - upto
    end = start + 1
    while end in asked or (0 <= end < len(messages) and messages[end].is_from_user):
        end += 1
    return range(start, end)


def safe_cut(messages: Sequence[Message], index: int) -> int:
    """The nearest place at or before `index` where the transcript can be cut."""
    while 0 < index < len(messages) and messages[index].role == "tool":
        index -= 1
    return max(index, 0)


def latest(messages: Sequence[Message], count: int, task: range) -> tuple[list[Message], range]:
    """About the last `count` messages, after earlier system messages and the task. Also its new place."""
    cut = safe_cut(messages, len(messages) - count)
    kept = {index for index in range(cut) if index in task or messages[index].role == "system"}
    if messages and not messages[cut].is_from_user:
        kept.update([index for index in range(cut) if messages[index].is_from_user][-1:])
    indexes = [*sorted(kept), *range(cut, len(messages))]
    start, stop = (edge if edge < 0 else bisect_left(indexes, edge) for edge in (task.start, task.stop))
    return [messages[index] for index in indexes], range(start, stop)


def compaction_cut(messages: Sequence[Message]) -> int:
    """How many messages to summarise so that about a quarter of the text is kept.

    The newest user message is never summarised when it is the last: that is the question itself.
    """
    sizes = [weight(message) for message in messages]
    room, cut = sum(sizes) // 4, len(messages)
    for index in range(len(messages) - 1, 0, -1):
        room -= sizes[index]
        if room < 0:
            break
        if messages[index].role != "tool":
            cut = index
    if cut == len(messages) and messages and messages[-1].role == "user":
        return cut - 1
    return cut


def worth_quoting(quotes: Sequence[Quote], task: range, size: int) -> list[Quote]:
    """The user's messages to keep word for word, when a context of `size` characters is summarised.

    The task may take half of it; of a longer one, the two ends are kept. An eighth is for the
    conversation's first message and then the newest ones, without their attachments.
    """
    chosen, room = [], max(size // 2, _SHORT_CHARS)
    for quote in (quote for quote in quotes if quote.index in task):
        if weight(quote.message) > room:
            end, text = max(room // 4, _SHORT_CHARS // 2), as_text(quote.message)
            ends = f"{text[:end]}\n[The middle is left out.]\n{text[-end:]}" if len(text) > 3 * end else text
            quote = quote.replace(message=quote.message.replace(content=ends, attachments=()))
        chosen.append(quote)
        room -= weight(quote.message)
    others, room = [quote for quote in quotes if quote.index not in task], max(size // 8, _SHORT_CHARS)
    for quote in (*others[:1], *reversed(others[1:])):
        if len(chosen) < _MAX_QUOTES and 0 < len(text := quote.message.content) <= room:
            chosen.append(quote.replace(message=quote.message.replace(attachments=())))
            room -= len(text)
    return sorted(chosen, key=lambda quote: quote.index)


def as_text(message: Message) -> str:
    """A message's content with its text files, and the names of its other attachments."""
    text, others = with_text_files(message.content, message.attachments)
    return text + "".join(f"\n[Attached: {other.label}]" for other in others)


def as_prose(message: Message) -> str:
    """A message as the summariser reads it."""
    calls = "".join(f"\n{call.name}({json.dumps(call.args, ensure_ascii=False)})" for call in message.calls)
    return f"[{message.name or message.agent or message.role}] {as_text(message)}{calls}"


def summary_message(summary: Summary, task: int | None) -> Message:
    """The message that the model reads in place of the summarised ones."""
    parts, files = [], list[Attachment]()
    for quote in summary.quotes:
        is_current = task is None or quote.index >= task
        heading = "The user's request" if is_current else "An earlier message from the user"
        parts.append(f"{heading}, word for word:\n{quote.message.content}")
        files += quote.message.attachments * is_current
    parts.append(f"The earlier part of this conversation, summarised:\n\n{summary.text}")
    return notice("\n\n".join(parts)).replace(attachments=tuple(files))


def result_id(ref: BlobRef) -> str:
    """The id that the model passes to `read_result` to page through a stored result."""
    return ref.key.rpartition("/")[2]


def with_text_files(text: str, attachments: Sequence[Attachment]) -> tuple[str, tuple[Attachment, ...]]:
    """A result with its text files written into it, so that they are paged with it, and its other files."""
    parts, others = [text], []
    for attachment in attachments:
        try:
            if (inside := attachment.text) is None:
                others.append(attachment)
            else:
                parts.append(f"{attachment.name or attachment.label}:\n{inside}")
        except ValueError as error:
            parts.append(f"[Left out: {error}]")
    return "\n\n".join(parts), tuple(others)


def preview(text: str, ref: BlobRef) -> str:
    """What the model reads of a tool result: all of it, or its two ends and how to get the rest."""
    if len(text) <= limits.MODEL_RESULT_CHARS:
        return text
    return (
        f"{text[:_PREVIEW_HEAD]}\n\n[Shortened: this result has {len(text)} characters, and only its "
        f'beginning and end are shown. To read on, call read_result with result_id="{result_id(ref)}" and '
        f"offset={_PREVIEW_HEAD}.]\n\n{text[-_PREVIEW_TAIL:]}"
    )


def page(text: str, offset: int) -> str:
    """One page of a long result, followed by a note that says where the next page starts."""
    end = min(offset + limits.PAGE_CHARS, len(text))
    more = f"Read on with offset={end}." if end < len(text) else "This is the end."
    return f"{text[offset:end]}\n\n[Characters {min(offset, end)} to {end} of {len(text)}. {more}]"
