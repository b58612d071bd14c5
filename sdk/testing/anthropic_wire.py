"""The server's side of Anthropic's Messages API: read a request, write a scripted turn."""

import json
from collections.abc import Iterator
from contextlib import suppress

from perdure.core.base import Json, JsonObject
from perdure.core.messages import Attachment, Message, ToolCall
from perdure.core.model import ModelRequest, RequestConfig, ToolSpec
from perdure.sdk.testing.openai_wire import ChatWire
from perdure.sdk.testing.scripted_model import Turn, event


class MessagesWire(ChatWire):
    """`ChatWire` for the Messages API."""

    def request(self) -> ModelRequest:
        body, output = self.body, self.body.get("output_config", {})
        config = RequestConfig(
            system="\n\n".join(block["text"] for block in _blocks(body.get("system"))),
            tools=tuple(
                ToolSpec(name=t["name"], description=t.get("description", ""), input_schema=t["input_schema"])
                for t in body.get("tools", ())
            ),
            output_schema=output.get("format", {}).get("schema"),
            temperature=body.get("temperature"),
            max_tokens=body.get("max_tokens"),
            reasoning_effort=output.get("effort"),
        )
        return ModelRequest(config, tuple(_messages(self.entries)))

    @staticmethod
    def refusal(turn: Turn) -> JsonObject:
        return {"type": "error", "error": {"type": turn.code or "error", "message": turn.error()["message"]}}

    def opening(self, turn: Turn) -> bytes:
        empty: JsonObject = {"content": [], "stop_reason": None}
        usage = {"input_tokens": turn.input_tokens, "output_tokens": 0}
        return _event("message_start", message=self.whole(turn) | empty | {"usage": usage})

    def piece(self, turn: Turn, index: int | None, text: str) -> bytes:
        at, opened = 0 if index is None else index + bool(turn.text), b""
        if at not in self._opened:
            empty: JsonObject = {"text": ""} if index is None else {"input": {}}
            block = self._content(turn)[at] | empty
            opened = self._closed() + _event("content_block_start", index=at, content_block=block)
            self._opened.add(at)
        kind, field = ("text_delta", "text") if index is None else ("input_json_delta", "partial_json")
        return opened + _event("content_block_delta", index=at, delta={"type": kind, field: text})

    def error(self, turn: Turn) -> bytes:
        return _event("error", error=self.refusal(turn)["error"])

    def ending(self, turn: Turn) -> bytes:
        whole = self.whole(turn)
        delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        return (
            self._closed()
            + _event("message_delta", delta=delta, usage=whole["usage"])
            + _event("message_stop")
        )

    def whole(self, turn: Turn) -> JsonObject:
        stopped = {"length": "max_tokens", "content_filter": "refusal"}.get(turn.finish)
        return {
            "id": f"scripted-{self.position}",
            "type": "message",
            "role": "assistant",
            "model": self.body["model"],
            "content": self._content(turn),
            "stop_reason": stopped or ("tool_use" if turn.calls else "end_turn"),
            "stop_sequence": None,
            "usage": {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens},
        }

    def _closed(self) -> bytes:
        """The event that ends the open block, if there is one."""
        return _event("content_block_stop", index=max(self._opened)) if self._opened else b""

    def _content(self, turn: Turn) -> list[JsonObject]:
        blocks: list[JsonObject] = [{"type": "text", "text": turn.text}] if turn.text else []
        for call, call_id in zip(turn.calls, turn.call_ids(self.position), strict=True):
            blocks.append({"type": "tool_use", "id": call_id, "name": call.name, "input": {}})
            with suppress(ValueError, RecursionError):  # Only a stream can carry broken arguments.
                blocks[-1]["input"] = json.loads(call.arguments)
        return blocks


def _event(kind: str, **fields: Json) -> bytes:
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def _blocks(content: Json) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _messages(entries: list[JsonObject]) -> Iterator[Message]:
    """Decode the messages, with each tool result as one of its own."""
    names: dict[str, str] = {}
    for entry in entries:
        blocks = _blocks(entry["content"])
        for result in (block for block in blocks if block["type"] == "tool_result"):
            call_id, is_error = result["tool_use_id"], result.get("is_error", False)
            said = _said(_blocks(result.get("content")))
            yield Message(
                role="tool", call_id=call_id, name=names.get(call_id, ""), is_error=is_error, **said
            )
        if rest := [block for block in blocks if block["type"] != "tool_result"]:
            uses = (block for block in rest if block["type"] == "tool_use")
            calls = tuple(ToolCall(id=use["id"], name=use["name"], args=use["input"]) for use in uses)
            names.update((call.id, call.name) for call in calls)
            yield Message(role=entry["role"], calls=calls, **_said(rest))


def _said(blocks: list[JsonObject]) -> JsonObject:
    return {
        "content": "".join(block["text"] for block in blocks if block["type"] == "text"),
        "attachments": tuple(_attachment(block) for block in blocks if "source" in block),
    }


def _attachment(block: JsonObject) -> Attachment:
    source, linked = block["source"], "image/*" if block["type"] == "image" else "application/pdf"
    return Attachment(
        media_type=source.get("media_type", linked),
        url=source.get("url", ""),
        data=source.get("data", ""),
        name=block.get("title", ""),
    )
