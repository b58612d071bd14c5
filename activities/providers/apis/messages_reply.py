"""Parse a reply of Anthropic's Messages API."""

from dataclasses import dataclass, field
from typing import Any

from perdure.activities.providers import errors
from perdure.activities.providers.apis.messages_request import THOUGHTS
from perdure.activities.providers.reply_builder import (
    Finish,
    PartialCall,
    as_arguments,
    as_object,
    as_objects,
    as_text,
    token_count,
)
from perdure.activities.providers.sse import OtherProtocol, ReplyParser
from perdure.core.base import Json, JsonObject

_STOPPED: dict[str, Finish] = {
    "max_tokens": "length",
    "refusal": "content_filter",
}
_PROMPT_PARTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BLOCK_CHARS = 64
"""The size charged for each block, so that an endless stream of empty ones also reaches the limit."""


@dataclass
class _Block:
    opening: JsonObject
    pieces: list[str] = field(default_factory=list)
    signature: str = ""
    call: PartialCall | None = None


class MessagesParser(ReplyParser):
    """Parses Messages events, or one whole message, into a `ReplyBuilder`.

    Thinking must go back unchanged and in its place. So a reply that has any keeps `blocks` as its state:
    each thought whole, and for text and calls only their places. `afresh` marks a reply to a request that
    left all earlier thinking out.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._blocks: list[_Block] = []
        self._by_index: dict[str, _Block] = {}

    def take(self, event: JsonObject) -> None:
        kind, index = event.get("type"), str(event.get("index"))
        if kind == "content_block_delta":
            self._add(self._by_index.get(index), as_object(event.get("delta")), index)
        elif kind == "content_block_start":
            self._open(as_object(event.get("content_block")), index)
        elif kind == "message_start":
            self._message(as_object(event.get("message")))
        elif kind == "message_delta":
            self._message({**as_object(event.get("delta")), "usage": event.get("usage")})
        elif kind == "message_stop":
            self.draft.ended = True
        elif kind == "message":
            self._message(event)
            self.draft.finish = self.draft.finish or "stop"
        elif kind == "error" or event.get("error"):
            raise errors.from_error(event)
        elif "choices" in event:
            raise OtherProtocol(
                "unavailable", "The reply is in the form of Chat Completions, not of Messages."
            )

    def settle(self) -> None:
        builder = self.draft
        layout: list[JsonObject] = []
        for block in self._blocks:
            kind, text = block.opening.get("type"), "".join(block.pieces)
            if block.call:
                block.call.arguments = [text or as_arguments(block.opening.get("input") or None)]
                layout.append({"type": kind})
            elif kind == "text":
                layout.append({"type": kind, "length": len(text)})
            elif kind == "redacted_thinking":
                layout.append({"type": kind, "data": as_text(block.opening.get("data"))})
            elif kind == "thinking" and (block.signature or builder.finish == "stop"):
                layout.append({"type": kind, "thinking": text, "signature": block.signature})
        if any(entry["type"] in THOUGHTS for entry in layout):
            builder.native["blocks"] = layout
        # With only an end marker to go by, a call might run on its defaults.
        builder.ended = builder.finish is not None or (builder.ended and not builder.calls)

    def _message(self, message: JsonObject) -> None:
        builder = self.draft
        builder.model = as_text(message.get("model")) or builder.model
        builder.id = as_text(message.get("id")) or builder.id
        self._usage(message.get("usage"))
        for index, block in enumerate(as_objects(message.get("content"))):
            self._open(block, str(index))
        if reason := as_text(message.get("stop_reason")):
            builder.finish = _STOPPED.get(reason, "stop")
            builder.is_out_of_context = reason == "model_context_window_exceeded"

    def _usage(self, usage: Json) -> None:
        # Totals are running ones. This API's `input_tokens` leaves out what the cache read and wrote.
        known = self.draft.usage
        known |= {name: value for name, value in as_object(usage).items() if value or name == "cost"}
        known["prompt_tokens"] = sum(token_count(known, name) for name in _PROMPT_PARTS)

    def _open(self, opening: JsonObject, index: str) -> _Block:
        self._blocks.append(block := _Block(opening))
        self._by_index[index] = block
        self.draft.grow(_BLOCK_CHARS + len(str(opening)))
        if opening.get("type") == "tool_use":
            block.call = self.draft.new_call()
            block.call.id, block.call.name = as_text(opening.get("id")), as_text(opening.get("name"))
        self._add(block, opening, index)
        return block

    def _add(self, block: _Block | None, delta: JsonObject, index: str) -> None:
        block = block or self._open({"type": as_text(delta.get("type")).removesuffix("_delta")}, index)
        if block.opening.get("type") == "text":
            piece = as_text(delta.get("text"))
            self.draft.say(piece)
        else:
            piece = as_text(delta.get("thinking") or delta.get("partial_json"))
            block.signature += (signature := as_text(delta.get("signature")))
            self.draft.grow(len(piece) + len(signature))
        if piece:
            block.pieces.append(piece)
