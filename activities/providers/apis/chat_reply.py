"""Parse a Chat Completions reply, tolerating the ways in which compatible servers deviate from it."""

import json
import re
from typing import Any

from perdure.activities.providers import errors
from perdure.activities.providers.reply_builder import (
    Finish,
    PartialCall,
    as_arguments,
    as_object,
    as_objects,
    as_text,
)
from perdure.activities.providers.sse import ReplyParser
from perdure.core.base import Json, JsonObject
from perdure.core.model import ModelFailure

_STOPPED: dict[str, Finish] = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "max_completion_tokens"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "refusal", "blocklist"), "content_filter"),
    **dict.fromkeys(("prohibited_content", "spii", "sensitive", "guardrail_intervened"), "content_filter"),
}
_BROKEN = ("error", "abort", "cancel", "timeout", "insufficient_system_resource")
_INDEX = re.compile(r"-?[0-9]{1,9}")
_MISTAKEN = ("malformed_function_call", "unexpected_tool_call")


class ChatParser(ReplyParser):
    """Parses Chat Completions chunks, or one whole completion, into a `ReplyBuilder`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[JsonObject] = []
        self._by_id: dict[tuple[int | None, str], PartialCall] = {}
        self._by_index: dict[int | None, PartialCall] = {}
        self._has_deltas = False
        self._named_again: PartialCall | None = None

    def take(self, event: JsonObject) -> None:
        builder = self.draft
        groq = as_object(event.get("x_groq"))
        builder.model = as_text(event.get("model")) or builder.model
        self._usage(event.get("usage") or groq.get("usage"))
        if event.get("error") or "error" in (event.get("object"), event.get("type")):
            raise errors.from_error(event)
        if groq.get("error"):
            raise errors.from_error(groq)
        for choice in as_objects(event.get("choices"))[:1]:
            if choice.get("error"):
                raise errors.from_error(choice)
            self._usage(choice.get("usage"))
            delta, message = as_object(choice.get("delta")), as_object(choice.get("message"))
            if message and not self.is_stream:
                self._delta(message, is_whole=True)
                builder.finish = "stop"
            elif delta:
                self._has_deltas = True
                self._delta(delta, is_whole=False)
            elif not self._has_deltas:  # After deltas, a message only repeats them.
                self._delta(message, is_whole=True)
            if reason := as_text(choice.get("finish_reason")).lower():
                self._finish(reason)

    def settle(self) -> None:
        if self.draft.finish is None and any(map(self._lacks_arguments, self.draft.calls)):
            # With only an end marker to go by, the call would run on its defaults.
            self.draft.ended = False
        state = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        self.draft.native |= state | ({"reasoning_details": self._details} if self._details else {})

    def _lacks_arguments(self, call: PartialCall) -> bool:
        takes_some = any(t.name == call.name and t.input_schema.get("properties") for t in self._tools)
        return takes_some and not "".join(call.arguments).strip()

    def _usage(self, usage: Json) -> None:
        # Totals are running ones, so later figures replace earlier ones.
        if isinstance(usage, dict):
            self.draft.usage |= {name: value for name, value in usage.items() if value or name == "cost"}

    def _finish(self, reason: str) -> None:
        if any(word in reason for word in _MISTAKEN):
            raise ModelFailure("model_mistake", errors.safe(f"The model's call was unusable ({reason})."))
        if any(word in reason for word in _BROKEN):
            raise ModelFailure("unavailable", errors.safe(f"The server gave up on the reply ({reason})."))
        if reason not in ("null", "none") and self.draft.finish in (None, "stop"):
            self.draft.finish = _STOPPED.get(reason.partition(":")[0], "stop")
            self.draft.is_out_of_context = reason in ("model_length", "model_context_window_exceeded")

    def _delta(self, delta: JsonObject, *, is_whole: bool) -> None:
        builder = self.draft
        size = builder.size
        for name, value in delta.items():
            if not value:
                continue
            if name == "content":
                self._content(value)
            elif name == "tool_calls":
                for part in as_objects(value):
                    self._fragment(part, is_whole=is_whole)
            elif name == "function_call" and not delta.get("tool_calls"):
                self._fragment({"function": value}, is_whole=is_whole)
            elif name == "refusal":
                builder.refused = True
                builder.say(as_text(value))
            elif name in ("reasoning_content", "reasoning", "reasoning_details", "extra_content"):
                self._think(name, value)
        if builder.size > size and builder.finish == "stop":
            # That finish reason closed one call, not the reply.
            builder.finish = None

    def _content(self, content: Json) -> None:
        if isinstance(content, str):
            self.draft.say(content)
            return
        for part in as_objects(content):
            if part.get("type", "text") in ("text", "output_text"):
                self._content(as_text(part.get("text")))
            elif part["type"] == "thinking":
                pieces = (as_text(inner.get("text")) for inner in as_objects(part.get("thinking")))
                self._think("thinking", "".join(pieces))
            else:
                self.draft.grow(len(str(part)))

    def _think(self, name: str, value: Json) -> None:
        self.draft.grow(len(str(value)))
        if name not in self._keeps:
            return
        if name == "extra_content":
            self.draft.native[name] = value
        elif name != "reasoning_details":
            self._reasoning.setdefault(name, []).append(as_text(value))
        else:
            for detail in as_objects(value):
                self._detail(detail)

    def _detail(self, detail: JsonObject) -> None:
        """Join the pieces of a reasoning block, since its signature covers the whole text."""
        last = self._details[-1] if self._details else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(as_text(detail.get("type")))
        if (
            field
            and not last.get("signature")
            and all(last.get(k) == detail.get(k) for k in ("type", "index"))
        ):
            text = as_text(last.get(field)) + as_text(detail.get(field))
            last |= {name: value for name, value in detail.items() if value} | {field: text}
        else:
            self._details.append(detail)

    def _fragment(self, part: JsonObject, *, is_whole: bool) -> None:
        """Add one `tool_calls` delta to the call that it continues, or start a new call."""
        function = as_object(part.get("function"))
        index = int(part["index"]) if _INDEX.fullmatch(str(part.get("index"))) else None
        call_id, name = str(part.get("id") or ""), as_text(function.get("name"))
        arguments = as_arguments(function.get("arguments", function.get("parameters")))
        self.draft.grow(len(arguments))

        call = None if is_whole else self._continued(index, call_id, name)
        if call is None:
            call = self.draft.new_call()
        elif name and call.name:
            self._named_again = call
        if arguments.lstrip().startswith("{") and _is_complete(call):
            earlier = "".join(call.arguments)
            if earlier == arguments and call_id and call_id == call.id:
                arguments = ""  # The call, repeated whole.
            elif self._named_again is call and (earlier != "{}" or name):
                name, call = call.name, self.draft.new_call()
            elif earlier == "{}":
                call.arguments.clear()  # A placeholder, sent before the real arguments.

        call.id = call.id or call_id
        if name != call.name:
            call.name += name
        if arguments:
            call.arguments.append(arguments)
        if extra := part.get("extra_content"):
            call.native["extra_content"] = extra
        self._by_index[index] = self._by_index[None] = call
        if call_id:
            self._by_id[index, call_id] = self._by_id[None, call_id] = call

    def _continued(self, index: int | None, call_id: str, name: str) -> PartialCall | None:
        """The call that a fragment belongs to. Neither ids nor indexes can be trusted alone."""
        call = self._by_id.get((index, call_id)) or self._by_index.get(index)
        if call is None:
            # Some servers number every fragment afresh.
            last = self._by_id.get((None, call_id)) if call_id else self._by_index.get(None)
            return last if last and not name and not _is_complete(last) else None
        if call_id and call.id and call_id != call.id and (name or _is_complete(call)):
            return None
        if name and call.name and name != call.name:
            is_split = not call.arguments and any(t.name.startswith(call.name + name) for t in self._tools)
            return call if is_split else None
        return call


def _is_complete(call: PartialCall) -> bool:
    if not call.arguments or not call.arguments[-1].rstrip().endswith("}"):
        return False
    try:
        json.loads("".join(call.arguments), strict=False)
    except (ValueError, RecursionError):
        return False
    return True
