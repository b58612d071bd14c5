"""Put a transcript in an order of roles that a server accepts, losing nothing that was said."""

import json
from collections.abc import Sequence

from perdure.activities.providers.apis.encoding import call_id, file_name
from perdure.core.messages import Message
from perdure.core.model import ModelRequest
from perdure.core.providers import Dialect

_GO_ON = Message(role="user", content="Continue.")
_NOTED = Message(role="assistant", content="I have the tool results.")
_SILENCE = Message(role="assistant", content="(no reply)")


def arrange(request: ModelRequest, dialect: Dialect) -> tuple[list[str], Sequence[Message]]:
    """Return the texts of the opening system messages, and the messages to send after them.

    A message that needs no change is passed on as the same object, so its encoding is reused.
    """
    messages = request.messages
    start = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    opening = [message.content for message in messages[:start]]
    messages = messages[start:]
    if dialect.calls_need_tools and not request.frame.tools:
        messages = [_narrated(message) for message in messages]
    if dialect.api == "chat" and any(message.attachments for message in messages):
        messages = _with_attachments_moved(messages, dialect)
    if dialect.order != "free":
        messages = _alternating(messages, is_strict=dialect.order == "strict")
    if not messages or (dialect.prefills and messages[-1].role == "assistant"):
        messages = [*messages, _GO_ON]
    return opening, messages


def _narrated(message: Message) -> Message:
    """Rewrite tool calls and results as plain text, for a request that offers no tools."""
    if message.role == "tool":
        text = f"Result of {message.name or 'the tool'}:\n{message.content}"
        return Message(role="user", content=text, attachments=message.attachments)
    if not message.calls:
        return message
    told = (
        f"I called {call.name} with {json.dumps(call.args, ensure_ascii=False)}." for call in message.calls
    )
    return Message(role="assistant", content="\n".join((message.content, *told)).strip())


def _with_attachments_moved(messages: Sequence[Message], dialect: Dialect) -> list[Message]:
    moved: list[Message] = []
    results: list[Message] = []
    for message in messages:
        if results and message.role != "tool":
            moved.append(_shown_by_user(results, dialect))
            results = []
        if message.role == "tool" and message.attachments:
            results.append(message)
        moved.append(message)
    return [*moved, _shown_by_user(results, dialect)] if results else moved


def _shown_by_user(results: list[Message], dialect: Dialect) -> Message:
    """A user message with the attachments of tool results, since in this API no other may carry them."""
    files = [(result, attachment) for result in results for attachment in result.attachments]
    labels = (
        f"{n}. {file_name(file)}, from {result.name or 'a tool'} (call {call_id(result.call_id, dialect)})"
        for n, (result, file) in enumerate(files, 1)
    )
    text = "\n".join(("The tool results above came with these attachments, in this order:", *labels))
    return Message(role="user", content=text, attachments=tuple(file for _, file in files))


def _alternating(messages: Sequence[Message], *, is_strict: bool) -> list[Message]:
    ordered: list[Message] = []
    last = "assistant"
    for message in messages:
        if message.role == "system":
            message = message.replace(role="user")
        if message.role == "assistant":
            if last == "assistant":
                ordered.append(_GO_ON)
            if not message.content.strip() and not message.calls:
                message = _SILENCE
        elif message.role == "user" and last == "user":
            earlier = ordered.pop()
            message = earlier.replace(
                content=f"{earlier.content}\n\n{message.content}",
                attachments=earlier.attachments + message.attachments,
            )
        elif message.role == "user" and last == "tool" and is_strict:
            ordered.append(_NOTED)
        ordered.append(message)
        last = message.role
    return ordered
