"""Serve scripts over real HTTP on loopback, in OpenAI's and Anthropic's APIs."""

import asyncio
import json
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

from aiohttp import web

from perdure.core.base import JsonObject
from perdure.core.model import ModelFailure, ModelRequest
from perdure.sdk.testing.anthropic_wire import MessagesWire
from perdure.sdk.testing.openai_wire import ChatWire, ResponsesWire
from perdure.sdk.testing.scripted_model import ScriptedModel, Step, Turn, fails, scripted

Script = ScriptedModel | Step
_KEEP_ALIVE_SECONDS = 0.05
_MAX_BODY_BYTES = 1024**3
_STREAM_HEADERS = {"Content-Type": "text/event-stream"}


@dataclass(frozen=True)
class Received:
    """One HTTP request that a `ModelServer` received."""

    path: str
    headers: Mapping[str, str]
    """Looked up without regard to case."""
    body: JsonObject
    at: float
    """When it arrived, by `time.monotonic`."""
    port: int
    """The client's port, which tells one connection from another."""

    @property
    def request(self) -> ModelRequest:
        """The body, parsed as a `ModelRequest`."""
        return _wire_at(self.path)(self.body).request()


class ModelServer:
    """A local HTTP server that plays scripts. Use it as a context manager.

    It serves Chat Completions, Responses and Messages from a thread. A request does not name its agent,
    so its position in the script is the number of all its assistant messages.

    Args:
        script: A scripted model or a single turn, or a mapping from model ids to those.
        port: The port on loopback. The default is any free one.
        record: False keeps no requests, which suits benchmarks.
    """

    key = "scripted-model-key"
    """The API key that `env` gives to clients. The server does not check it."""

    def __init__(
        self, script: Script | Mapping[str, Script] = "OK", *, port: int = 0, record: bool = True
    ) -> None:
        self.script = script
        self.port = port
        self.received: list[Received] = []
        """Every request in order of arrival, with its path, headers and time."""
        self.open_streams = 0
        """The number of requests that are being answered."""
        self.disconnects = 0
        """The number of requests whose client disconnected before the reply ended."""
        self._record = record

    @property
    def script(self) -> ScriptedModel | dict[str, ScriptedModel]:
        """The script being played, or one for each model id. Assign to it to change the replies."""
        return self._script

    @script.setter
    def script(self, script: Script | Mapping[str, Script]) -> None:
        self._script: ScriptedModel | dict[str, ScriptedModel] = (
            {name: _model(one) for name, one in script.items()}
            if isinstance(script, Mapping)
            else _model(script)
        )

    @property
    def url(self) -> str:
        """The base URL for an OpenAI client."""
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that send `openai/…` models to this server."""
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": self.key}

    @property
    def requests(self) -> list[JsonObject]:
        """The JSON bodies, in order of arrival. `received` has their headers and times too."""
        return [received.body for received in self.received]

    def __enter__(self) -> Self:
        # Listening starts here, so a client can connect before the thread is up.
        listener = socket.create_server(("127.0.0.1", self.port), backlog=4096)
        self.port = listener.getsockname()[1]
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener)), name="perdure-model-server", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set_result(None)
        self._thread.join(10)

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/{prefix:(.*/)?}{api:chat/completions|responses|messages}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await asyncio.wrap_future(self._stop)
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        arrived, kind = time.monotonic(), _wire_at(request.path)
        try:
            body = json.loads(await request.read())
            wire, model = kind(body), body["model"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return _refusal(kind, fails(400, message=f"The body is not a model request: {error!r}"))
        if self._record:
            port = request.get_extra_info("peername", ("", 0))[1]
            self.received.append(Received(request.path, request.headers, body, arrived, port))
        script = self._script.get(model) if isinstance(self._script, dict) else self._script
        if script is None:
            return _refusal(
                kind, fails(404, code="model_not_found", message=f"No script has the id {model!r}.")
            )
        self.open_streams += 1
        try:
            return await _answer(request, wire, await script.turn_at(wire.position, wire.request))
        except ModelFailure as failure:
            status = 503 if failure.retryable else 400
            return _refusal(
                kind, fails(status, code=failure.kind, message=str(failure), retry_after=failure.retry_after)
            )
        except (asyncio.CancelledError, ConnectionError):
            self.disconnects += 1
            raise asyncio.CancelledError from None
        finally:
            self.open_streams -= 1


def _model(script: Script) -> ScriptedModel:
    return script if isinstance(script, ScriptedModel) else scripted(script)


def _wire_at(path: str) -> type[ChatWire]:
    return {"responses": ResponsesWire, "messages": MessagesWire}.get(path.rpartition("/")[2], ChatWire)


def _refusal(kind: type[ChatWire], turn: Turn) -> web.Response:
    headers = {} if turn.retry_after is None else {"Retry-After": str(turn.retry_after)}
    return web.json_response(kind.refusal(turn), status=turn.status, headers=headers)


async def _answer(request: web.Request, wire: ChatWire, turn: Turn) -> web.StreamResponse:
    if turn.delay:
        await asyncio.sleep(turn.delay)
    if turn.fault == "status":
        return _refusal(type(wire), turn)
    if turn.chunks is not None:
        opening, pieces, ending = b"", list(turn.chunks), b""
    elif not wire.body.get("stream") and not turn.fault:
        return web.json_response(wire.whole(turn))
    else:
        opening = wire.opening(turn)
        pieces = [wire.piece(turn, index, text) for index, text in turn.pieces()]
        ending = wire.error(turn) if turn.fault == "error" else b"" if turn.fault else wire.ending(turn)
    if not turn.piece_delay and turn.fault not in ("drop", "stall"):
        return web.Response(body=b"".join((opening, *pieces, ending)), headers=_STREAM_HEADERS)

    response = web.StreamResponse(headers=_STREAM_HEADERS)
    await response.prepare(request)
    await response.write(opening)
    for piece in pieces:
        await asyncio.sleep(turn.piece_delay)
        await response.write(piece)
    while turn.fault == "stall":
        await response.write(b": keep-alive\n\n")
        await asyncio.sleep(_KEEP_ALIVE_SECONDS)
    if turn.fault == "drop" and request.transport:
        request.transport.close()
    else:
        await response.write_eof(ending)
    return response
