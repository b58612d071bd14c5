"""Choose which part of a long transcript the model reads.

Cuts fall only before a user or assistant message, so a call, its results and its reasoning
are kept or dropped together.
"""

import json
from collections.abc import Sequence

from perdure.core import limits
from perdure.core.messages import Attachment, BlobRef, Message, Summary, user

_PREVIEW_HEAD, _PREVIEW_TAIL = 12_000, 4_000


def size_of(message: Message) -> int:
    """Roughly the characters that a message takes in a request."""
    return len(message.encoded())


def safe_cut(messages: Sequence[Message], index: int) -> int:
    """The nearest place at or before `index` where the transcript can be cut."""
    while 0 < index < len(messages) and messages[index].role == "tool":
        index -= 1
    return max(index, 0)


def latest(messages: Sequence[Message], count: int) -> list[Message]:
    """About the last `count` messages, preceded by earlier system messages and the request they answer."""
    cut = safe_cut(messages, len(messages) - count)
    opening = [message for message in messages[:cut] if message.role == "system"]
    if messages and messages[cut].role != "user":
        opening += [message for message in messages[:cut] if message.role == "user"][-1:]
    return [*opening, *messages[cut:]]


def compaction_cut(messages: Sequence[Message]) -> int:
    """How many messages to summarise so that about a quarter of the text is kept.

    The newest user message is never summarised when it is the last: that is the question itself.
    """
    sizes = [size_of(message) for message in messages]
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


def as_prose(message: Message) -> str:
    """A message as the summariser reads it."""
    calls = "".join(f"\n{call.name}({json.dumps(call.args, ensure_ascii=False)})" for call in message.calls)
    return f"[{message.name or message.agent or message.role}] {message.content}{calls}"


def summary_message(summary: Summary) -> Message:
    """The message that the model reads in place of the summarised ones."""
    return user(f"The earlier part of this conversation, summarised:\n\n{summary.text}")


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
