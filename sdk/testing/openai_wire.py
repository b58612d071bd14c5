"""The server's side of Chat Completions and Responses: read a request, write a scripted turn."""

import json
from typing import Literal

from perdure.core.base import Json, JsonObject
from perdure.core.messages import Attachment, Message, ToolCall
from perdure.core.model import ModelRequest, RequestConfig, ToolSpec
from perdure.sdk.testing.scripted_model import Turn, event


class ChatWire:
    """Parses one Chat Completions request, and encodes a scripted turn as its response."""

    def __init__(self, body: JsonObject) -> None:
        self.body = body
        self.entries = self._entries()
        self.position = sum(entry["role"] == "assistant" for entry in self.entries)
        self._opened: set[int] = set()

    def request(self) -> ModelRequest:
        """The request as a `ModelRequest`, without the fields that HTTP does not carry."""
        entries, system = self.entries, ""
        if entries and entries[0]["role"] in ("system", "developer"):
            entries, system = entries[1:], _message(entries[0], {}).content
        names: dict[str, str] = {}
        body = self.body
        wanted = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format", {})
        functions = [tool.get("function", tool) for tool in body.get("tools", ())]
        config = RequestConfig(
            system=system,
            tools=tuple(
                ToolSpec(
                    name=f["name"], description=f.get("description", ""), input_schema=f.get("parameters", {})
                )
                for f in functions
            ),
            output_schema=wanted.get("schema"),
            temperature=body.get("temperature"),
            max_tokens=body.get("max_tokens")
            or body.get("max_completion_tokens")
            or body.get("max_output_tokens"),
            reasoning_effort=body.get("reasoning_effort") or body.get("reasoning", {}).get("effort"),
        )
        return ModelRequest(config, tuple(_message(entry, names) for entry in entries))

    @staticmethod
    def refusal(turn: Turn) -> JsonObject:
        """The body of an HTTP error."""
        return {"error": turn.error()}

    def opening(self, turn: Turn) -> bytes:
        """The server-sent events that start a streamed reply."""
        return self._chunk({"role": "assistant", "content": ""})

    def piece(self, turn: Turn, index: int | None, text: str) -> bytes:
        """The events for one delta: of the text if `index` is None, else of that call's arguments."""
        if index is None:
            return self._chunk({"content": text})
        call: JsonObject = {"index": index, "function": {"arguments": text}}
        if index not in self._opened:
            self._opened.add(index)
            call |= {"id": turn.call_ids(self.position)[index], "type": "function"}
            call["function"]["name"] = turn.calls[index].name
        return self._chunk({"tool_calls": [call]})

    def error(self, turn: Turn) -> bytes:
        """The event that reports an error in the middle of a stream."""
        return event({"error": turn.error()})

    def ending(self, turn: Turn) -> bytes:
        """The events that end a streamed reply, with its finish reason and usage."""
        usage = self._head("chat.completion.chunk") | {"choices": [], "usage": _chat_usage(turn)}
        return self._chunk({}, _finish_reason(turn)) + event(usage) + event("[DONE]")

    def whole(self, turn: Turn) -> JsonObject:
        """The body of a reply that is not streamed."""
        message: JsonObject = {"role": "assistant", "content": turn.text or None}
        if turn.calls:
            message["tool_calls"] = [
                {
                    "id": call_id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call, call_id in zip(turn.calls, turn.call_ids(self.position), strict=True)
            ]
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(turn)}
        return self._head("chat.completion") | {"choices": [choice], "usage": _chat_usage(turn)}

    def _entries(self) -> list[JsonObject]:
        return list(self.body["messages"])

    def _head(self, kind: str) -> JsonObject:
        return {"id": f"scripted-{self.position}", "object": kind, "created": 0, "model": self.body["model"]}

    def _chunk(self, delta: JsonObject, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return event(self._head("chat.completion.chunk") | {"choices": [choice]})


class ResponsesWire(ChatWire):
    """`ChatWire` for the Responses API. Input items are read as the equivalent chat messages."""

    _sequence = 0

    def opening(self, turn: Turn) -> bytes:
        return self._event("response.created", response=self._response("in_progress", []))

    def piece(self, turn: Turn, index: int | None, text: str) -> bytes:
        at = 0 if index is None else index + bool(turn.text)
        place: JsonObject = {"item_id": f"item_{self.position}_{at}", "output_index": at}
        added = b""
        if at not in self._opened:
            self._opened.add(at)
            empty: JsonObject = {"content": []} if index is None else {"arguments": ""}
            item = self._items(turn)[at] | empty | {"status": "in_progress"}
            added = self._event("response.output_item.added", output_index=at, item=item)
            if index is None:
                added += self._event("response.content_part.added", **place, content_index=0, part=_part(""))
        if index is None:
            place |= {"content_index": 0, "logprobs": []}
            return added + self._event("response.output_text.delta", **place, delta=text)
        return added + self._event("response.function_call_arguments.delta", **place, delta=text)

    def error(self, turn: Turn) -> bytes:
        return self._event("response.failed", response=self._response("failed", []) | {"error": turn.error()})

    def ending(self, turn: Turn) -> bytes:
        whole = self.whole(turn)
        done = b"".join(
            self._event("response.output_item.done", output_index=at, item=item)
            for at, item in enumerate(whole["output"])
        )
        return done + self._event(f"response.{whole['status']}", response=whole)

    def whole(self, turn: Turn) -> JsonObject:
        reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(turn.finish)
        return self._response("incomplete" if reason else "completed", self._items(turn)) | {
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": turn.input_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": turn.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": turn.input_tokens + turn.output_tokens,
            },
        }

    def _entries(self) -> list[JsonObject]:
        items, system = self.body["input"], self.body.get("instructions")
        entries: list[JsonObject] = [{"role": "system", "content": system}] if system else []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            if item.get("type") == "function_call":
                if not entries or entries[-1]["role"] != "assistant":
                    entries.append({"role": "assistant"})
                entries[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": item})
            elif item.get("type") == "function_call_output":
                entries.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            elif "role" in item:
                entries.append(dict(item))
        return entries

    def _items(self, turn: Turn) -> list[JsonObject]:
        items: list[JsonObject] = []
        if turn.text:
            items.append({"type": "message", "role": "assistant", "content": [_part(turn.text)]})
        for call, call_id in zip(turn.calls, turn.call_ids(self.position), strict=True):
            items.append(
                {"type": "function_call", "call_id": call_id, "name": call.name, "arguments": call.arguments}
            )
        return [
            item | {"id": f"item_{self.position}_{at}", "status": "completed"}
            for at, item in enumerate(items)
        ]

    def _response(self, status: str, output: list[JsonObject]) -> JsonObject:
        return self._head("response") | {"created_at": 0, "status": status, "output": output}

    def _event(self, kind: str, **fields: Json) -> bytes:
        self._sequence += 1
        return f"event: {kind}\n".encode() + event(
            {"type": kind, "sequence_number": self._sequence, **fields}
        )


def _part(text: str) -> JsonObject:
    return {"type": "output_text", "text": text, "annotations": []}


def _finish_reason(turn: Turn) -> str:
    return "tool_calls" if turn.calls and turn.finish == "stop" else turn.finish


def _chat_usage(turn: Turn) -> JsonObject:
    total = turn.input_tokens + turn.output_tokens
    return {
        "prompt_tokens": turn.input_tokens,
        "completion_tokens": turn.output_tokens,
        "total_tokens": total,
    }


def _message(entry: JsonObject, names: dict[str, str]) -> Message:
    """Decode one message. `names` remembers which tool each call id belongs to."""
    content = entry.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    calls = tuple(
        ToolCall(id=call["id"], name=call["function"]["name"], args=json.loads(call["function"]["arguments"]))
        for call in entry.get("tool_calls") or ()
    )
    names.update((call.id, call.name) for call in calls)
    role: Literal["system", "user", "assistant", "tool"] = entry["role"].replace("developer", "system")
    return Message(
        role=role,
        content="".join(part["text"] for part in parts if "text" in part),
        attachments=tuple(_attachment(part) for part in parts if "text" not in part),
        calls=calls,
        call_id=entry.get("tool_call_id", ""),
        name=names.get(entry.get("tool_call_id", ""), ""),
    )


def _attachment(part: JsonObject) -> Attachment:
    inner = part.get(part["type"])
    fields = inner if isinstance(inner, dict) else part
    if "format" in fields:
        return Attachment(media_type=f"audio/{fields['format']}", data=fields["data"])
    source = next(
        fields[key] for key in ("url", "image_url", "file_data", "file_url", "document_url") if key in fields
    )
    name = fields.get("filename", "")
    if source.startswith("data:"):
        media_type, _, data = source.removeprefix("data:").partition(";base64,")
        return Attachment(media_type=media_type, data=data, name=name)
    return Attachment(media_type="image/*" if "image" in part["type"] else "*/*", url=source, name=name)
