"""Write a request to Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from perdure.activities.providers.apis import claude, encoding
from perdure.activities.providers.apis.encoding import Encodings, Writer, dump
from perdure.activities.providers.apis.ordering import arrange
from perdure.activities.providers.apis.output_format import closed_for_claude
from perdure.core.base import JsonObject
from perdure.core.messages import Attachment, Message, ToolCall
from perdure.core.model import ModelRequest, RequestConfig, ToolSpec

THOUGHTS = ("thinking", "redacted_thinking")
_READABLE = ("application/pdf", "image/png", "image/jpeg", "image/gif", "image/webp")


class MessagesWriter(Writer):
    """Writes streaming Messages requests. `MessagesParser` describes the state that a reply carries."""

    path = "/messages"
    package = "anthropic"

    @cached_property
    def _without_thoughts(self) -> Encodings:
        return Encodings()

    def body(self, request: ModelRequest) -> bytes:
        opening, messages = arrange(request, self.dialect)
        config = request.frame
        start = self._first_valid_thought(messages)
        thinking = self._thinking(config)
        # A budget holds for a whole turn of calls, so it cannot be set in one that began without thinking.
        if _has_budget(thinking) and not self._began_with_thought(messages, start):
            options, start = self._options(config, may_think=False), len(messages)
        else:
            options = self.frames.of(config, self._options)
        if opening:
            options = options[:-1] + self._system(config, *opening) + b"}"
        elif config.system:
            options = options[:-1] + self.systems.of(config, self._system) + b"}"

        parts = self._without_thoughts.each(messages[:start], lambda each: self._blocks(each, {}))
        parts += self.messages.each(messages[start:], lambda each: self._blocks(each, self._state(each)))
        if self.cache_control:
            for at in claude.breakpoints(messages):
                parts[at] = b'%s,"cache_control":%s}' % (parts[at][:-1], dump(self.cache_control))
        return encoding.joined(options, b"messages", list(_by_role(messages, parts)))

    def _state(self, message: Message) -> JsonObject:
        return message.native.get(self.owner, {})

    def _first_valid_thought(self, messages: Sequence[Message]) -> int:
        """The index of the first message whose thinking goes back.

        A signature may cover all that came before it, so thinking that was once left out stays out.
        """
        if not self.dialect.encrypted_reasoning:
            return len(messages)
        indexes = reversed(range(len(messages)))
        return next(
            (at for at in indexes if messages[at].native and "afresh" in self._state(messages[at])), 0
        )

    def _began_with_thought(self, messages: Sequence[Message], start: int) -> bool:
        """Whether the turn of calls that is under way, if any, opens with thinking that goes back."""
        first = None
        for at in reversed(range(len(messages))):
            if messages[at].role == "assistant":
                if not messages[at].calls:
                    break
                first = at
        if first is None:
            return True
        blocks = self._state(messages[first]).get("blocks") if first >= start else None
        return bool(blocks and blocks[0]["type"] in THOUGHTS)

    def _cap(self, config: RequestConfig) -> int:
        return self.dialect.default_cap if config.max_tokens is None else config.max_tokens

    def _thinking(self, config: RequestConfig) -> JsonObject:
        if "thinking" in self.extra:
            return {"thinking": self.extra["thinking"]}
        effort, cap = config.reasoning_effort, self.extra.get("max_tokens") or self._cap(config)
        return claude.thinking(effort, cap, self.dialect) if effort else {}

    def _options(self, config: RequestConfig, *, may_think: bool = True) -> bytes:
        config = self.portable(config)
        options: JsonObject = {"model": self.model, "stream": True, "max_tokens": self._cap(config)}
        options |= self._thinking(config)
        if config.tools:
            options["tools"] = tools = [self._tool(tool) for tool in config.tools]
            if self.cache_control:
                tools[-1]["cache_control"] = self.cache_control
        if schema := closed_for_claude(config, self.dialect):
            options.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
        if config.temperature is not None:
            options["temperature"] = config.temperature
        options |= self.extra
        if not may_think:
            del options["thinking"]
        return dump(options)

    def _tool(self, tool: ToolSpec) -> JsonObject:
        declared = encoding.function(tool)
        declared["input_schema"] = declared.pop("parameters")
        return declared

    def _system(self, config: RequestConfig, *opening: str) -> bytes:
        blocks = [block for text in (config.system, *opening) for block in _text(text)]
        if blocks and self.cache_control:
            # Only the first is the same in every run of the agent.
            blocks[0]["cache_control"] = self.cache_control
        return b',"system":' + dump(blocks) if blocks else b""

    def _blocks(self, message: Message, state: JsonObject) -> bytes:
        """A message's content blocks, without the brackets of their list."""
        if message.role == "assistant":
            return dump(self._assistant(message, state.get("blocks", ())))[1:-1]
        blocks = [*_text(message.content), *map(_attachment, message.attachments)]
        if message.role != "tool":
            return dump(blocks or _text("(empty)"))[1:-1]
        result: JsonObject = {
            "type": "tool_result",
            "tool_use_id": encoding.call_id(message.call_id, self.dialect),
            "content": blocks or _text("(empty)"),
        }
        if message.is_error and not message.attachments:  # An error may hold only text.
            result["is_error"] = True
        return dump(result)

    def _assistant(self, message: Message, layout: Sequence[JsonObject]) -> list[JsonObject]:
        blocks: list[JsonObject] = []
        text, calls = message.content, list(message.calls)
        is_as_written = len(text) == sum(entry.get("length", 0) for entry in layout)
        for entry in layout:
            if entry["type"] in THOUGHTS:
                blocks.append(entry)
            elif entry["type"] == "text":
                end = entry["length"] if is_as_written else len(text)
                blocks += _text(text[:end])
                text = text[end:]
            elif calls:
                blocks.append(self._call(calls.pop(0)))
        return [*blocks, *_text(text), *map(self._call, calls)]

    def _call(self, call: ToolCall) -> JsonObject:
        call_id = encoding.call_id(call.id, self.dialect)
        return {"type": "tool_use", "id": call_id, "name": encoding.call_name(call.name), "input": call.args}


def _has_budget(fields: JsonObject) -> bool:
    return isinstance(thinking := fields.get("thinking"), dict) and thinking.get("type") == "enabled"


def _by_role(messages: Sequence[Message], parts: list[bytes]) -> Iterator[bytes]:
    """Wrap the blocks in messages. Tool results, and what a user said after them, share one."""
    roles = [None, *(b"assistant" if each.role == "assistant" else b"user" for each in messages), None]
    for before, role, after, part in zip(roles, roles[1:], roles[2:], parts, strict=False):
        opening = b"" if role == before else b'{"role":"%s","content":[' % role
        yield b"".join((opening, part, b"" if role == after else b"]}"))


def _text(text: str) -> list[JsonObject]:
    """A text block, or none for blank text, which the API refuses."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _attachment(attachment: Attachment) -> JsonObject:
    if (text := encoding.inline_text(attachment)) is not None:
        return {"type": "text", "text": text}
    # The API refuses an image whose stated type is not its real one.
    media_type = attachment.with_true_type().media_type.partition(";")[0].strip().lower()
    is_image = media_type.startswith("image/")
    if media_type not in _READABLE and not (is_image and attachment.url):
        raise encoding.unreadable(attachment, "text, a PDF, or a PNG, JPEG, GIF or WebP image")
    source = (
        {"type": "url", "url": attachment.url}
        if attachment.url
        else {"type": "base64", "media_type": media_type, "data": attachment.data}
    )
    if is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": encoding.file_name(attachment)}
