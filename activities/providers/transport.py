"""Send one request on the openai package's aiohttp client and feed the response to a parser.

The request is built here rather than by `AsyncOpenAI`, which takes keys and headers from the
environment whatever the address, and reads an error body of any size.
"""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache

import aiohttp
import httpx2
from openai import DefaultAioHttpClient

from perdure.activities.providers import errors
from perdure.activities.providers.config import IDLE_VARIABLE, ModelTarget
from perdure.activities.providers.sse import ReplyParser
from perdure.activities.tools.network.transport import tls_context
from perdure.core.model import ModelFailure

_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream, application/json",
    # A compressing proxy would hold tokens back, and the size limits count bytes as sent.
    "Accept-Encoding": "identity",
    "User-Agent": "perdure",
}
_LIMITS = httpx2.Limits(max_connections=0, keepalive_expiry=30)  # To aiohttp, 0 is no limit.
_TIMEOUTS = {"timeout": {"connect": 20.0}}
_USAGE_SECONDS = 5.0
"""How long usage may trail the finish reason."""
_DRAIN_SECONDS = 0.25
"""How long to wait after the end marker for the end of the body, which frees the connection."""
_MAX_ERROR_BYTES = 64 * 1024
_NETWORK_ERRORS = (httpx2.HTTPError, httpx2.InvalidURL, aiohttp.ClientError, aiohttp.http.HttpProcessingError)

_CLIENTS_KEPT = 200

_clients: dict[asyncio.AbstractEventLoop, dict[Hashable, httpx2.AsyncClient]] = {}
"""Least recently used first."""
_in_use: list[httpx2.AsyncClient] = []


class Rejection(ModelFailure):
    """A failure that came as an HTTP status, before any of the reply."""


async def exchange(target: ModelTarget, path: str, body: bytes, parser: ReplyParser) -> None:
    """Make the request and read the reply to its end, or raise `ModelFailure`."""
    url = _url(target.address.base + path, target.address.query)
    request = httpx2.Request(
        "POST", url, headers=_HEADERS | target.headers, content=body, extensions=_TIMEOUTS
    )
    response, client = None, _client(target)
    _in_use.append(client)
    try:
        await _close_idle()
        async with asyncio.timeout(target.idle_seconds) as deadline:
            response = await client.send(request, stream=True)
            if not response.is_success:
                raise await _rejection(response, target)
            await _read(response, parser, deadline, target.idle_seconds)
    except (*_NETWORK_ERRORS, OSError) as error:
        if not parser.draft.is_whole:
            raise ModelFailure("unavailable", _describe(error, target, response is not None)) from None
    finally:
        _in_use.remove(client)
        if response is not None:
            with suppress(*_NETWORK_ERRORS):
                await response.aclose()
    parser.close()


def load() -> None:
    """Read the trusted certificates, which is too slow for the event loop."""
    tls_context()


async def close() -> None:
    """Close the running event loop's clients."""
    for client in _clients.pop(asyncio.get_running_loop(), {}).values():
        await client.aclose()


async def _read(
    response: httpx2.Response, parser: ReplyParser, deadline: asyncio.Timeout, idle: float
) -> None:
    builder, now = parser.draft, asyncio.get_running_loop().time
    seen = (builder.size, builder.finish, builder.ended)
    async for data in response.aiter_bytes():
        parser.feed(data)
        # Keep-alive comments, pings and empty deltas change none of these.
        if seen != (seen := (builder.size, builder.finish, builder.ended)) and not deadline.expired():
            wait = _DRAIN_SECONDS if builder.ended else _USAGE_SECONDS if builder.finish else idle
            deadline.reschedule(now() + min(wait, idle))


async def _rejection(response: httpx2.Response, target: ModelTarget) -> Rejection:
    status = response.status_code
    if status < 400:
        text = f"{target.address.base} redirects elsewhere (HTTP {status}), and a key never follows."
        return Rejection("bad_request", f"{text} Set {target.url_setting} to the final address.")
    body = b""
    with suppress(*_NETWORK_ERRORS, OSError):
        async with asyncio.timeout(min(_USAGE_SECONDS, target.idle_seconds / 2)):
            async for data in response.aiter_bytes():
                if len(body := body + data) > _MAX_ERROR_BYTES:
                    break
    failure = errors.from_response(status, response.headers, body)
    text = str(failure)
    if status in (404, 405):
        text += f" (Check the model's name, and that {target.url_setting} is right: {target.address.base})"
    return Rejection(failure.kind, text, retry_after=failure.retry_after)


def _describe(error: Exception, target: ModelTarget, was_answered: bool) -> str:
    base = target.address.base
    if type(error) is TimeoutError:
        return f"{base} made no progress for {target.idle_seconds:g} s. {IDLE_VARIABLE} sets this limit."
    cause = errors.safe(str(error)) or type(error).__name__
    if was_answered:
        return f"The connection to {base} broke before the reply was complete: {cause}"
    return f"Cannot reach {base}: {cause}. Check that the server is up, or set {target.url_setting}."


@lru_cache(maxsize=256)
def _url(url: str, query: str) -> httpx2.URL:
    return httpx2.URL(f"{url}?{query}" if query else url)


def _client(target: ModelTarget) -> httpx2.AsyncClient:
    """The running loop's client for these credentials. It keeps cookies, which tenants must not share."""
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        for closed in [other for other in list(_clients) if other.is_closed()]:
            _clients.pop(closed, None)
    clients = _clients.setdefault(loop, {})
    # A proxy from the environment cannot reach this machine's loopback, and must not see its key.
    key = (is_direct := target.address.is_loopback, *target.headers.items())
    clients[key] = (
        clients.pop(key)
        if key in clients
        else DefaultAioHttpClient(
            limits=_LIMITS, follow_redirects=False, trust_env=not is_direct, verify=tls_context()
        )
    )
    return clients[key]


async def _close_idle() -> None:
    clients = _clients[asyncio.get_running_loop()]
    if len(clients) > _CLIENTS_KEPT:
        idle = [key for key, client in clients.items() if client not in _in_use]
        for client in [clients.pop(key) for key in idle[: len(clients) - _CLIENTS_KEPT]]:
            await client.aclose()
