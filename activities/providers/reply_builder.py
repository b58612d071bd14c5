"""Assemble a streamed reply, and decide when it is complete."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from perdure.activities.providers.thinking import ThinkingFilter
from perdure.core.base import Json, JsonObject, encodable
from perdure.core.json_values import storable
from perdure.core.limits import MAX_JSON_DEPTH
from perdure.core.long_integers import PLAIN_DIGITS
from perdure.core.messages import Message, ToolCall
from perdure.core.model import ModelFailure, ModelReply, ModelRequest
from perdure.core.usage import Usage
from perdure.core.written_values import structure_in, unique_keys

MAX_REPLY_CHARS = 16 * 1024 * 1024
"""Text, reasoning and arguments together: about four million tokens."""
_CALL_CHARS = 1024
"""The size charged for each tool call, so that an endless stream of empty calls also reaches the limit."""
_NAME_CHARS = 200

Finish = Literal["stop", "length", "content_filter"]


def as_object(value: Json) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_objects(value: Json) -> list[JsonObject]:
    """The objects in a list, or a lone object as a list of one. Anything else is dropped."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else ""


def as_arguments(value: Json) -> str:
    """Argument text, from a server that may have sent the object itself."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def too_large() -> ModelFailure:
    """The failure for a reply that passes a size limit."""
    return ModelFailure("bad_request", "The reply is too large to keep. Set `max_tokens` on the agent.")


@dataclass
class PartialCall:
    """A tool call whose arguments are still arriving."""

    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    native: JsonObject = field(default_factory=dict)


class ReplyBuilder:
    """Collects text, calls, opaque state and usage, whichever API they came through."""

    def __init__(
        self, on_text: Callable[[str], None], owner: str = "", request: ModelRequest | None = None
    ) -> None:
        self.calls: list[PartialCall] = []
        self.native: JsonObject = {}
        self.finish: Finish | None = None
        self.ended = False
        """The server said that nothing more will come."""
        self.refused = False
        self.is_out_of_context = False
        self.usage: JsonObject = {}
        self.model = ""
        self.id = ""
        self.size = 0
        """Grows whenever the model makes progress, and only then."""
        self._on_text = on_text
        self._owner = owner
        self._text: list[str] = []
        self._half = ""
        self._inline = ThinkingFilter(lambda tag: request is not None and _names(request, tag))

    @property
    def is_whole(self) -> bool:
        """Whether the reply is complete: it has a finish reason, or content and an end marker."""
        return self.finish is not None or (self.ended and bool(self._text or self.calls))

    def grow(self, characters: int) -> None:
        """Count received characters as progress. Raises `ModelFailure` past `MAX_REPLY_CHARS`."""
        self.size += characters
        if self.size > MAX_REPLY_CHARS:
            raise too_large()

    def say(self, piece: str) -> None:
        """Append a piece of text, and pass what is not reasoning to `on_text`."""
        self.grow(len(piece))
        self._pass_on(self._inline.answer_in(piece))

    def _pass_on(self, piece: str) -> None:
        if self._half or not piece.isascii():
            # A server that escapes its JSON may split a surrogate pair between two pieces.
            piece, self._half = self._half + piece, ""
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, self._half = piece[:-1], piece[-1]
            piece = encodable(piece)
        if piece:
            self._text.append(piece)
            self._on_text(piece)

    def new_call(self) -> PartialCall:
        """Append an empty tool call, and return it for the parser to fill."""
        self.grow(_CALL_CHARS)
        self.calls.append(PartialCall())
        return self.calls[-1]

    def tokens(self) -> Usage:
        """The tokens that the server reported, without a price."""
        usage = self.usage
        prompt = token_count(usage, "prompt_tokens", "input_tokens")
        prompt_details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        details = as_object(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
        completion = token_count(usage, "completion_tokens", "output_tokens")
        # Gemini and xAI count reasoning in the total only.
        hidden = max(0, token_count(usage, "total_tokens") - prompt - completion) if prompt else 0
        counts = usage | {name: value for name, value in prompt_details.items() if value}
        cached = token_count(counts, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
        written = token_count(counts, "cache_write_tokens", "cache_creation_input_tokens")
        return Usage(
            input_tokens=prompt,
            output_tokens=completion + hidden,
            cached_tokens=min(cached, prompt),
            cache_write_tokens=max(0, min(written, prompt - cached)),
            reasoning_tokens=token_count(details, "reasoning_tokens", "thinking_tokens") or hidden,
            requests=1,
        )

    def written_for_an_hour(self) -> int:
        """How many of the tokens that were written to the cache stay there for an hour, at a higher price."""
        return token_count(as_object(self.usage.get("cache_creation")), "ephemeral_1h_input_tokens")

    def reply(self, usage: Usage) -> ModelReply:
        """The finished reply. Raises `ModelFailure` if the stream stopped short of one."""
        if self.finish in (None, "stop") and not self.calls:
            self._pass_on(self._inline.unclosed())
        if not self.is_whole:
            raise ModelFailure("unavailable", "The stream ended before the reply was complete.")
        if self.is_out_of_context:
            raise ModelFailure("context_overflow", "The context filled up before the reply was complete.")
        if self._half:
            self._half = ""
            self._pass_on("\ufffd")
        answer = self._inline.corrected(has_calls=bool(self.calls))
        finish = "content_filter" if self.refused else self.finish or "stop"
        # Calls in a filtered reply are dropped, even if they look complete.
        made = () if finish == "content_filter" else self.calls
        calls = (call for call in made if call.id or call.name or any(call.arguments))
        message = Message(
            role="assistant",
            content="".join(self._text) if answer is None else encodable(answer),
            calls=tuple(self._call(call, was_stopped=finish != "stop") for call in calls),
            native=self._owned(self.native),
        )
        model, response_id = (encodable(text[:_NAME_CHARS]) for text in (self.model, self.id))
        return ModelReply(message=message, finish=finish, usage=usage, model=model, id=response_id)

    def _call(self, call: PartialCall, *, was_stopped: bool) -> ToolCall:
        args, problem = _parse_arguments("".join(call.arguments), was_stopped)
        return ToolCall(
            id=encodable(call.id),
            name=encodable(call.name.strip()),
            args=args,
            problem=problem,
            native=self._owned(call.native),
        )

    def _owned(self, state: JsonObject) -> dict[str, JsonObject]:
        try:
            return {self._owner: storable(state)} if state else {}
        except ValueError as error:
            raise ModelFailure("unavailable", f"The reply's reasoning state is unusable: {error}.") from None


def _names(request: ModelRequest, tag: str) -> bool:
    said = (message.content for message in request.messages if message.role in ("system", "user"))
    return any(tag in text for text in (request.frame.system, *said))


def token_count(usage: JsonObject, *names: str) -> int:
    """The first of these fields that holds a believable count, else 0."""
    for name in names:
        value = usage.get(name)
        if isinstance(value, int | float) and 0 < value < 2**40:
            return int(value)
    return 0


def _decoded(text: str) -> object:
    """JSON, or else a Python literal or a code block. An integer too long for history is its digits."""
    try:
        # Models often put a real line break inside a string, which can mean only one thing.
        return json.loads(
            text,
            strict=False,
            object_pairs_hook=unique_keys,
            parse_int=lambda n: int(n) if len(n) <= PLAIN_DIGITS else n,
        )
    except json.JSONDecodeError:
        if isinstance(value := next(structure_in(text), None), dict):
            return value
        raise


def _parse_arguments(text: str, was_stopped: bool) -> tuple[JsonObject, str]:
    cut_off = "The call was cut off before its arguments were complete."
    if text.strip() in ("", "null"):
        return {}, cut_off if was_stopped else ""
    try:
        value = _decoded(text)
        if isinstance(value, str) and value.startswith("{"):  # A proxy encoded them twice.
            value = _decoded(value)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        value = storable(value)
    except RecursionError:
        return {}, f"The arguments are not usable: it is nested more than {MAX_JSON_DEPTH} levels deep."
    except json.JSONDecodeError as error:
        return {}, cut_off if was_stopped else f"The arguments are not valid JSON: {error}."
    except ValueError as error:
        return {}, f"The arguments are not usable: {error}."
    return (value, "") if isinstance(value, dict) else ({}, "The arguments must be a JSON object.")
