"""A model that follows a script, so that a test decides every answer, call and fault.

A request's place in the script comes from its transcript, not from a counter. So one script
serves concurrent runs, retries and restarted workers alike.
"""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from perdure.activities.providers import errors
from perdure.activities.providers.apis.chat_reply import ChatParser
from perdure.activities.providers.config import idle_seconds
from perdure.activities.providers.reply_builder import Finish, ReplyBuilder
from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError, refuse_unknown
from perdure.core.model import ModelFailure, ModelReply, ModelRequest
from perdure.core.usage import Usage

PIECE_CHARS = 8


@dataclass(frozen=True)
class ScriptedCall:
    """A tool call in a scripted turn. `arguments` is JSON text, and an `id` of None is generated."""

    name: str
    arguments: str
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """One reply of a scripted model. Build it with `says`, `calls`, `fails`, `stalls` or `raw`."""

    text: str = ""
    calls: tuple[ScriptedCall, ...] = ()
    finish: Finish = "stop"
    """The finish reason to report, such as `stop` or `length`."""
    input_tokens: int = 10
    output_tokens: int = 5
    cost_usd: float = 0.0
    """The cost to report, in process only. Over HTTP the price follows from the model's name."""
    delay: float = 0.0
    """Seconds before the reply starts."""
    piece_delay: float = 0.0
    """Seconds before each piece of text or arguments."""
    piece_chars: int = PIECE_CHARS
    """The number of characters in each streamed piece of text."""
    chunks: tuple[bytes, ...] | None = None
    """The exact response body, as `raw` sets it."""

    fault: Literal["status", "cut", "drop", "error", "stall", "raw"] | None = None
    """How the reply fails, if it does. `fails`, `stalls`, `raw` and the `…_after` methods set it."""
    after: int = 0
    """The number of pieces sent before the fault."""
    status: int = 500
    """The HTTP status of a `fails` turn."""
    code: str | None = None
    """The `code` of the provider's error object."""
    message: str = ""
    """The `message` of the provider's error object."""
    retry_after: float | str | None = None
    """The `Retry-After` header of a `fails` turn."""

    def but(self, *, id: str | None = None, raw: str | None = None, **changes: Any) -> "Turn":
        """Return a copy with fields changed. `id` and `raw` (exact argument text) set the last call's."""
        refuse_unknown(changes, (*vars(self), "id", "raw"), "A turn")
        turn = replace(self, **changes)
        if id is None and raw is None:
            return turn
        if not turn.calls:
            raise DefinitionError("`id` and `raw` belong to a call, as in calls('name').but(id='call_0').")
        *others, last = turn.calls
        last = ScriptedCall(last.name, last.arguments if raw is None else raw, last.id if id is None else id)
        return replace(turn, calls=(*others, last))

    def __add__(self, other: "Turn") -> "Turn":
        """One turn with the text and calls of both, and the settings that either changed."""
        changed = {name: value for name, value in vars(other).items() if value != getattr(Turn, name)}
        return replace(replace(self, **changed), text=self.text + other.text, calls=self.calls + other.calls)

    def cut_after(self, pieces: int) -> "Turn":
        """Make the stream end early, after this many pieces, all of which reach the client."""
        return replace(self, fault="cut", after=pieces)

    def drop_after(self, pieces: int) -> "Turn":
        """Make the connection drop after this many pieces. The last ones may not reach the client."""
        return replace(self, fault="drop", after=pieces)

    def error_after(self, pieces: int, *, code: str = "server_error", message: str = "") -> "Turn":
        """Make the stream send an error object after this many pieces."""
        return replace(self, fault="error", after=pieces, code=code, message=message)

    def stall_after(self, pieces: int) -> "Turn":
        """Make the stream send only keep-alive comments after this many pieces."""
        return replace(self, fault="stall", after=pieces)

    def pieces(self) -> list[tuple[int | None, str]]:
        """The pieces streamed before the end or the fault, as `(call index, text)`. Text has index None."""
        size = self.piece_chars
        pieces: list[tuple[int | None, str]] = []
        pieces += [(None, self.text[at : at + size]) for at in range(0, len(self.text), size)]
        for index, call in enumerate(self.calls):
            step = max(size, len(call.arguments) // 3 + 1)
            pieces += [
                (index, call.arguments[at : at + step]) for at in range(0, len(call.arguments) or 1, step)
            ]
        return pieces[: self.after] if self.fault else pieces

    def call_ids(self, position: int) -> list[str]:
        """The ids of the turn's calls. A call without its own gets `call_<position>_<index>`."""
        return [f"call_{position}_{i}" if call.id is None else call.id for i, call in enumerate(self.calls)]

    def error(self) -> JsonObject:
        """The provider's error object for this turn's fault."""
        return {"message": self.message or "A scripted failure.", "code": self.code}


Step = Turn | str | Callable[[ModelRequest], Turn | str | Awaitable[Turn | str]]


def says(text: str, **settings: Any) -> Turn:
    """A turn that answers with text. `settings` are fields of `Turn`, such as `delay` or `output_tokens`."""
    return Turn(text=text).but(**settings)


def calls(name: str, /, **args: Json) -> Turn:
    """A turn that calls a tool. Join turns with `+` for parallel calls, and adjust one with `but`."""
    return Turn(calls=(ScriptedCall(name, json.dumps(args)),))


def fails(
    status: int = 500, *, code: str | None = None, message: str = "", retry_after: float | str | None = None
) -> Turn:
    """A turn that fails with an HTTP error."""
    return Turn(fault="status", status=status, code=code, message=message, retry_after=retry_after)


def stalls() -> Turn:
    """A turn whose stream opens and then sends only keep-alive comments."""
    return Turn(fault="stall")


def raw(*chunks: JsonObject | str | bytes, fault: bool = False) -> Turn:
    """A turn that sends exactly this body: a dict or a string as one `data:` event, and bytes unchanged.

    No end marker is added. With `fault`, the turn is played once, like any other fault.
    """
    encoded = (chunk if isinstance(chunk, bytes) else event(chunk) for chunk in chunks)
    return Turn(chunks=tuple(encoded), fault="raw" if fault else None)


def event(data: JsonObject | str) -> bytes:
    """One server-sent event."""
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


def scripted(*turns: Step) -> "ScriptedModel":
    """A model that plays these turns in order and then repeats the last.

    A turn may be text, or a function of the request that returns a turn. Each fault is played
    once in the model's life, before the turn that follows it.
    """
    return ScriptedModel(*turns)


class ScriptedModel:
    """A model that plays a script, for use as an agent's `model`. Create one with `scripted`."""

    name = "scripted/model"

    def __init__(self, *turns: Step) -> None:
        if not turns:
            raise DefinitionError("A script needs at least one turn, as in scripted(says('Hello')).")
        self.requests: list[ModelRequest] = []
        """The requests that it received in process. A `ModelServer` records those made over HTTP."""
        self._steps: list[Step] = []
        self._faults: dict[int, list[Turn]] = {}
        self._lock = threading.Lock()
        for number, turn in enumerate(turns, 1):
            if not isinstance(turn, Turn | str) and not callable(turn):
                raise DefinitionError(f"Turn {number} is {turn!r}. Give text, a turn or a function.")
            if isinstance(turn, Turn) and turn.fault and number < len(turns):
                self._faults.setdefault(len(self._steps), []).append(turn)
            else:
                self._steps.append(turn)

    async def turn_at(self, position: int, request: Callable[[], ModelRequest]) -> Turn:
        """The turn to play after `position` earlier replies. Any unplayed fault there comes first."""
        position = min(position, len(self._steps) - 1)
        with self._lock:
            if faults := self._faults.get(position):
                return faults.pop(0)
        step = self._steps[position]
        try:
            turn = step(request()) if callable(step) else step
            if inspect.isawaitable(turn):
                turn = await turn
            if not isinstance(turn, Turn | str):
                raise TypeError(f"It returned {turn!r}, not text or a turn.")
        except ModelFailure:
            raise
        except Exception as error:
            # A failed assertion must end the run, not be retried.
            return fails(400, code="script_error", message=f"The script's function failed: {error!r}")
        return says(turn) if isinstance(turn, str) else turn

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelReply:
        """Play the turn that follows this agent's replies in the request, streaming text to `on_text`."""
        request = replace(request, messages=tuple(request.messages))
        self.requests.append(request)
        authors = [message.agent for message in request.messages if message.role == "assistant"]
        turn = await self.turn_at(authors.count(request.agent), lambda: request)
        if turn.delay:
            await asyncio.sleep(turn.delay)
        builder = ReplyBuilder(on_text, "scripted", request)
        if turn.chunks is not None:
            parser = ChatParser(builder, request.frame.tools)
            for chunk in turn.chunks:
                parser.feed(chunk)
            parser.close()
            return builder.reply(builder.tokens())
        await _play(turn, builder, len(authors))
        tokens = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        return builder.reply(Usage(**tokens, requests=1, priced_usd=turn.cost_usd))


async def _play(turn: Turn, builder: ReplyBuilder, position: int) -> None:
    """Feed a turn to the reply builder, with the delays and faults that it would have over HTTP."""
    if turn.fault == "status":
        headers = {} if turn.retry_after is None else {"retry-after": str(turn.retry_after)}
        raise errors.from_response(turn.status, headers, json.dumps({"error": turn.error()}).encode())
    for scripted_call, call_id in zip(turn.calls, turn.call_ids(position), strict=True):
        call = builder.new_call()
        call.id, call.name = call_id, scripted_call.name
    for index, piece in turn.pieces():
        if turn.piece_delay:
            await asyncio.sleep(turn.piece_delay)
        if index is None:
            builder.say(piece)
        else:
            builder.calls[index].arguments.append(piece)
    if turn.fault == "error":
        raise errors.from_error(turn.error())
    if turn.fault == "stall":
        await asyncio.sleep(seconds := idle_seconds())
        raise ModelFailure("unavailable", f"The model made no progress for {seconds:g} s.")
    builder.finish = None if turn.fault else turn.finish
