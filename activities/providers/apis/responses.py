"""Write and read OpenAI's Responses API. Nothing is stored there: reasoning travels with the run."""

from typing import Any

from perdure.activities.providers import errors
from perdure.activities.providers.apis import encoding
from perdure.activities.providers.apis.encoding import Writer, dump
from perdure.activities.providers.apis.ordering import arrange
from perdure.activities.providers.apis.output_format import output_format
from perdure.activities.providers.reply_builder import (
    PartialCall,
    as_arguments,
    as_object,
    as_objects,
    as_text,
)
from perdure.activities.providers.sse import ReplyParser
from perdure.core.base import JsonObject
from perdure.core.messages import Attachment, Message
from perdure.core.model import ModelRequest, RequestConfig

_REASONING_FIELDS = ("type", "id", "summary", "encrypted_content")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class ResponsesWriter(Writer):
    """Writes streaming Responses API requests, with `store` off."""

    path = "/responses"

    def body(self, request: ModelRequest) -> bytes:
        opening, messages = arrange(request, self.dialect)
        items = [dump({"role": "system", "content": text}) for text in opening]
        items += self.messages.each(messages, self._message)
        return encoding.joined(self.frames.of(request.frame, self._options), b"input", items)

    def _options(self, config: RequestConfig) -> bytes:
        config = self.portable(config)
        options: JsonObject = {"model": self.model, "stream": True, "store": False}
        if self.dialect.encrypted_reasoning:
            options["include"] = ["reasoning.encrypted_content"]
        if config.system:
            options["instructions"] = config.system
        if config.tools:
            # Without `strict`, this API turns strict mode on and makes optional parameters required.
            options["tools"] = [
                {"type": "function", **encoding.function(tool), "strict": False} for tool in config.tools
            ]
        if schema := output_format(config, self.dialect):
            options["text"] = {"format": {"type": "json_schema", **schema}}
        if config.temperature is not None:
            options["temperature"] = config.temperature
        if config.max_tokens is not None:
            options["max_output_tokens"] = config.max_tokens
        if config.reasoning_effort:
            options["reasoning"] = {"effort": config.reasoning_effort}
        return dump(options | self.extra)

    def _message(self, message: Message) -> bytes:
        if message.role == "tool":
            call_id = encoding.call_id(message.call_id, self.dialect)
            return dump({"type": "function_call_output", "call_id": call_id, "output": _content(message)})
        if message.role == "assistant":
            return dump(self._assistant(message))[1:-1]
        return dump({"role": message.role, "content": _content(message)})

    def _assistant(self, message: Message) -> list[JsonObject]:
        state = message.native.get(self.owner, {})
        # The API refuses a reasoning item that no message or call follows.
        is_wanted = self.dialect.encrypted_reasoning and (message.content or message.calls)
        items = list(state.get("items", ())) if is_wanted else []
        if message.content or not message.calls:
            phase = {"phase": state["phase"]} if "phase" in state else {}
            items.append({"role": "assistant", "content": message.content, **phase})
        for call in message.calls:
            items.append(
                {
                    "type": "function_call",
                    "call_id": encoding.call_id(call.id, self.dialect),
                    "name": encoding.call_name(call.name),
                    "arguments": dump(call.args).decode(),
                }
            )
        return items


def _content(message: Message) -> str | list[JsonObject]:
    if not message.attachments:
        return message.content
    text = [{"type": "input_text", "text": message.content}] if message.content else []
    return [*text, *map(_attachment, message.attachments)]


def _attachment(attachment: Attachment) -> JsonObject:
    if (text := encoding.inline_text(attachment)) is not None:
        return {"type": "input_text", "text": text}
    source = encoding.source(attachment)
    if attachment.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": source, "detail": "auto"}
    if attachment.url:
        return {"type": "input_file", "file_url": source}
    return {"type": "input_file", "filename": encoding.file_name(attachment), "file_data": source}


class ResponsesParser(ReplyParser):
    """Streams text as it comes, and takes everything else from the finished items."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._items: list[JsonObject] = []
        self._has_spoken = False
        self._is_new_paragraph = False

    def take(self, event: JsonObject) -> None:
        kind = as_text(event.get("type"))
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._say(as_text(event.get("delta")), is_refusal=kind == "response.refusal.delta")
        elif kind.endswith(".delta"):
            self.draft.grow(len(as_text(event.get("delta"))))
        elif kind == "response.output_item.added":
            self.draft.grow(1)
        elif kind == "response.output_item.done":
            self.draft.grow(1)
            self._items.append(as_object(event.get("item")))
            self._is_new_paragraph = self._has_spoken
        elif kind in _ENDINGS:
            self._end(as_object(event.get("response")), kind.removeprefix("response."))
        elif kind in ("error", "response.error") or event.get("error"):
            raise errors.from_error(event)
        elif "output" in event:
            self._end(event, as_text(event.get("status")) or "completed")

    def _say(self, text: str, *, is_refusal: bool) -> None:
        if text:
            self.draft.refused |= is_refusal
            self.draft.say("\n\n" * self._is_new_paragraph + text)
            self._has_spoken, self._is_new_paragraph = True, False

    def _end(self, response: JsonObject, status: str) -> None:
        builder = self.draft
        builder.usage = as_object(response.get("usage"))
        builder.model, builder.id = as_text(response.get("model")), as_text(response.get("id"))
        if response.get("error") or status not in ("completed", "incomplete"):
            raise errors.from_error(response.get("error") or f"The response is {status}.")
        was_streamed = self._has_spoken
        for item in as_objects(response.get("output")) or self._items:
            if item.get("type") == "function_call":
                _fill(builder.new_call(), item)
            elif item.get("type") == "reasoning" and item.get("encrypted_content"):
                kept = {name: item[name] for name in _REASONING_FIELDS if name in item}
                kept.setdefault("summary", [])
                builder.native.setdefault("items", []).append(kept)
            elif item.get("type") == "message":
                if item.get("phase"):
                    builder.native["phase"] = item["phase"]
                self._is_new_paragraph = self._has_spoken
                for part in () if was_streamed else as_objects(item.get("content")):
                    self._say(as_text(part.get("text") or part.get("refusal")), is_refusal="refusal" in part)
        is_filtered = as_object(response.get("incomplete_details")).get("reason") == "content_filter"
        builder.finish = "content_filter" if is_filtered else "stop" if status == "completed" else "length"
        builder.ended = True

    def settle(self) -> None:
        # A bare end marker cannot stand in for the final event, which holds the calls.
        self.draft.ended = self.draft.finish is not None


def _fill(call: PartialCall, item: JsonObject) -> None:
    call.id = as_text(item.get("call_id"))
    call.name = as_text(item.get("name"))
    call.arguments = [as_arguments(item.get("arguments"))]
