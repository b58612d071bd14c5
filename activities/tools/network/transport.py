"""The HTTP client behind HTTP tools and MCP servers.

It keeps no cookies, follows no redirect by itself, bounds each response after decompression,
and for a submitted tool checks the very address that it connects to.
"""

import asyncio
import functools
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import ContextVar
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpcore2
import httpx2

from perdure.activities.tools.network.addresses import HostPatterns, is_forbidden
from perdure.activities.tools.network.proxies import Proxy, proxy_for
from perdure.core.errors import ConfigurationError

_IDLE_SECONDS = 4
"""Many servers drop an idle connection after 5 s, and a write sent at that moment has no known outcome."""
_IDLE_CONNECTIONS = 32
_LIMITS = httpx2.Limits(
    max_connections=None, max_keepalive_connections=_IDLE_CONNECTIONS, keepalive_expiry=_IDLE_SECONDS
)
_SECONDS_PER_ADDRESS = 3

log_mask: ContextVar[Callable[[str], str] | None] = ContextVar("log_mask", default=None)
"""Set while a tool's request is under way, because the libraries log whole URLs."""


class Refused(httpx2.RequestError):
    """The policy forbids the destination. Nothing was sent to it."""


class TooLarge(httpx2.RequestError):
    """A response passed its size limit."""


NEVER_SENT = (
    Refused,
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
    httpx2.InvalidURL,
)


def destination(url: httpx2.URL) -> tuple[str, int]:
    """A URL's host and port, with the scheme's default port filled in."""
    return url.raw_host.decode("ascii"), url.port or (443 if url.scheme == "https" else 80)


def refusal(url: httpx2.URL, allowed: HostPatterns | None) -> str:
    """Why a URL may not be asked for, or an empty string."""
    host, port = destination(url)
    if is_forbidden(host):
        return f"{host} is a link-local or metadata address, which tools may not reach"
    if allowed is not None and not allowed.match(host, port):
        return f"{host}:{port} is not one of the allowed hosts ({allowed})"
    return ""


async def new_client(max_bytes: int, allowed: HostPatterns | None) -> httpx2.AsyncClient:
    """A client with no timeout of its own. With `allowed` it is guarded, and uses no proxy."""

    async def check(request: httpx2.Request) -> None:
        if allowed is not None and (reason := refusal(request.url, allowed)):
            raise Refused(reason)

    async def bound(response: httpx2.Response) -> None:
        response.stream = _BoundedBody(response, max_bytes)
        response.headers.pop("content-encoding", None)

    tls = await asyncio.to_thread(tls_context)
    return httpx2.AsyncClient(
        timeout=None,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
        headers={"User-Agent": "perdure"},
        event_hooks={"request": [check], "response": [bound]},
        max_redirects=5,
        # A proxy would resolve the name itself, out of the guard's sight.
        transport=_RoutingTransport(tls) if allowed is None else _GuardedTransport(tls),
    )


class _RoutingTransport(httpx2.AsyncBaseTransport):
    """Sends each request, a redirected one too, directly or through the proxy that its own URL calls for."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._routes: dict[Proxy | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            proxy = proxy_for(str(request.url))
        except ConfigurationError as error:
            raise Refused(str(error)) from None
        if proxy not in self._routes:
            self._routes[proxy] = httpx2.AsyncHTTPTransport(
                self._tls, limits=_LIMITS, proxy=proxy.url if proxy else None
            )
        try:
            return await self._routes[proxy].handle_async_request(request)
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            if proxy is None:
                raise
            raise httpx2.ProxyError(f"{error} (through {proxy})") from None

    async def aclose(self) -> None:
        for route in self._routes.values():
            await route.aclose()


async def _look_up(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class GuardedBackend(httpcore2.AsyncNetworkBackend):
    """Looks a name up once and connects to the checked address, so rebinding has no second look-up."""

    def __init__(
        self,
        inner: httpcore2.AsyncNetworkBackend,
        look_up: Callable[[str, int], Awaitable[list[str]]] = _look_up,
    ) -> None:
        self._inner = inner
        self._look_up = look_up

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore2.SOCKET_OPTION] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        try:
            *others, last = addresses = await self._look_up(host, port)
        except (OSError, ValueError) as error:
            raise httpcore2.ConnectError(f"{host} could not be looked up: {error}") from None
        if any(map(is_forbidden, addresses)):
            raise Refused(f"{host} resolves to a link-local or metadata address, which tools may not reach")
        for address in others:
            try:
                return await self._inner.connect_tcp(address, port, _SECONDS_PER_ADDRESS)
            except (httpcore2.ConnectError, httpcore2.ConnectTimeout):
                continue
        return await self._inner.connect_tcp(last, port, timeout)


class _GuardedTransport(httpx2.AsyncHTTPTransport):
    def __init__(self, tls: ssl.SSLContext) -> None:
        # The base class builds only this pool, and has no parameter for its backend.
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=tls,
            max_connections=None,
            max_keepalive_connections=_IDLE_CONNECTIONS,
            keepalive_expiry=_IDLE_SECONDS,
            network_backend=GuardedBackend(httpcore2.AnyIOBackend()),
        )


class _BoundedBody(httpx2.AsyncByteStream):
    """A response's decompressed bytes, which end in `TooLarge` past the limit."""

    def __init__(self, response: httpx2.Response, limit: int) -> None:
        self._raw = httpx2.Response(
            response.status_code, headers=response.headers, stream=response.stream, request=response.request
        )
        self._limit = limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._raw.aiter_bytes():
            size += len(chunk)
            if size > self._limit:
                raise TooLarge(f"the response is larger than the limit of {self._limit:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._raw.aclose()


@functools.cache
def tls_context() -> ssl.SSLContext:
    """The trusted certificates. The first call is too slow for the event loop."""
    return httpx2.create_ssl_context()


def _masked_record(record: logging.LogRecord) -> bool:
    if mask := log_mask.get():
        trace = f"\n{logging.Formatter().formatException(record.exc_info)}" if record.exc_info else ""
        record.msg, record.args, record.exc_info = mask(record.getMessage() + trace), (), None
    return True


for _name in ("httpx2", "httpcore2.http11", "mcp.client.streamable_http", "mcp.client.stdio"):
    logging.getLogger(_name).addFilter(_masked_record)
