"""Send requests through the `openai` and `anthropic` packages, on clients that Perdure makes.

Those packages take keys, organisations and headers from the environment, whatever the address. So each
request omits every header of the client's own, and carries only its target's.
"""

import asyncio
from collections.abc import AsyncGenerator, Hashable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import aiohttp
import httpx2

from perdure.activities.providers.config import ModelTarget
from perdure.activities.providers.http_errors import ErrorStatus, read_error_async
from perdure.activities.tools.network.proxies import Proxy
from perdure.activities.tools.network.transport import tls_context

_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream, application/json",
    # A compressing proxy would hold tokens back, and the size limits count bytes as sent.
    "Accept-Encoding": "identity",
    "User-Agent": "perdure",
}
_MESSAGES_VERSION = "2023-06-01"
_TIMEOUT = httpx2.Timeout(None, connect=20.0)
_NETWORK_ERRORS = (httpx2.HTTPError, httpx2.InvalidURL, aiohttp.ClientError, aiohttp.http.HttpProcessingError)
_CLIENTS_KEPT = 200


@dataclass
class _Client:
    """A package's client for one address and one set of credentials."""

    package: Any
    client: Any
    options: dict[str, Any]
    requests: int = 0
    """How many are under way."""


_clients: dict[asyncio.AbstractEventLoop, dict[Hashable, _Client]] = {}
"""Least recently used first."""


def load(package: str) -> None:
    """Import a package and read the trusted certificates, which is too slow for the event loop."""
    _new_client(package, "http://localhost", None, {})


async def post(package: str, target: ModelTarget, url: str, body: bytes) -> AsyncGenerator[bytes]:
    """Yield the body of a successful response. Raises `ErrorStatus` or `ConnectionError`."""
    held = _client(package, target)
    held.requests += 1
    module, stream = held.package, None
    try:
        await _close_idle()
        stream = await held.client.post(
            url,
            cast_to=object,
            content=body,
            options=held.options,
            stream=True,
            stream_cls=module.AsyncStream[object],
        )
        yield b""
        async for data in stream.response.aiter_bytes():
            yield data
    except module.APIStatusError as error:
        raise ErrorStatus(error.status_code, error.response.headers, error.response.content) from None
    except (module.APIConnectionError, *_NETWORK_ERRORS) as error:
        cause = (isinstance(error, module.APIConnectionError) and error.__cause__) or error
        raise ConnectionError(str(cause) or type(cause).__name__) from None
    finally:
        held.requests -= 1
        if stream is not None:
            with suppress(module.APIConnectionError, *_NETWORK_ERRORS):
                await stream.response.aclose()


async def close() -> None:
    """Close the running event loop's clients."""
    for held in _clients.pop(asyncio.get_running_loop(), {}).values():
        await held.client.close()


def _new_client(package: str, base: str, proxy: Proxy | None, headers: dict[str, str]) -> _Client:
    module = import_module(package)
    is_socks = proxy and proxy.url.startswith("socks")  # The faster aiohttp has no SOCKS.
    http = (module.DefaultAsyncHttpxClient if is_socks else module.DefaultAioHttpClient)(
        # To aiohttp, 0 is no limit.
        limits=httpx2.Limits(max_connections=None if is_socks else 0, keepalive_expiry=30),
        follow_redirects=False,
        trust_env=False,
        proxy=proxy and proxy.url,
        verify=tls_context(),
        event_hooks={"response": [read_error_async]},
    )
    # A key of any kind stops the search for one in the environment and on disk.
    settings = {"api_key": "unused", "base_url": base, "http_client": http, "max_retries": 0}
    if package == "anthropic":
        client = module.AsyncAnthropic(**settings, open_telemetry=False)
        headers = {"anthropic-version": _MESSAGES_VERSION, **headers}
    else:
        client = module.AsyncOpenAI(**settings)
    its_own = (*client.default_headers, *client.auth_headers, "Authorization", "X-Api-Key")
    sent = {name.title(): module.omit for name in its_own}
    sent |= {name.title(): value for name, value in (_HEADERS | headers).items()}
    return _Client(module, client, {"headers": sent, "timeout": _TIMEOUT})


def _client(package: str, target: ModelTarget) -> _Client:
    """The running loop's client for these credentials. It keeps cookies, which tenants must not share."""
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        for closed in [other for other in list(_clients) if other.is_closed()]:
            _clients.pop(closed, None)
    clients = _clients.setdefault(loop, {})
    settings = (package, target.address.base, target.proxy)
    key = (*settings, *target.headers.items())
    clients[key] = clients.pop(key) if key in clients else _new_client(*settings, target.headers)
    return clients[key]


async def _close_idle() -> None:
    clients = _clients[asyncio.get_running_loop()]
    if len(clients) > _CLIENTS_KEPT:
        idle = [key for key, held in clients.items() if not held.requests]
        for held in [clients.pop(key) for key in idle[: len(clients) - _CLIENTS_KEPT]]:
            await held.client.close()
