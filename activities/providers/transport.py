"""Make one request and feed the response to a parser, for as long as the model makes progress."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib import import_module

from perdure.activities.providers import errors
from perdure.activities.providers.config import IDLE_VARIABLE, ModelTarget
from perdure.activities.providers.http_errors import ErrorStatus, Rejection
from perdure.activities.providers.sse import ReplyParser
from perdure.core.model import ModelFailure

_USAGE_SECONDS = 5.0
"""How long usage may trail the finish reason."""
_DRAIN_SECONDS = 0.25
"""How long to wait after the end marker for the end of the body, which frees the connection."""

_loading = threading.Lock()
_loaded: set[str] = set()


def load(name: str) -> None:
    """Do the slow imports for `prices`, or for the client of a package. Safe on any thread."""
    with _loading:
        if name == "prices":
            import_module("perdure.activities.providers.prices").load()
        else:
            import_module("perdure.activities.providers.clients").load(name)
        _loaded.add(name)


async def loaded(name: str) -> None:
    """`load`, off the event loop and only once."""
    if name not in _loaded:
        await asyncio.to_thread(load, name)


async def close() -> None:
    """Close the running loop's connections. A later call opens new ones."""
    if _loaded - {"prices"}:
        from perdure.activities.providers import clients

        await clients.close()


async def exchange(target: ModelTarget, package: str, path: str, body: bytes, parser: ReplyParser) -> None:
    """Make the request and read the reply to its end, or raise `ModelFailure`."""
    builder, idle, now = parser.draft, target.idle_seconds, asyncio.get_running_loop().time
    seen, was_answered = (builder.size, builder.finish, builder.ended), False
    try:
        async with aclosing(_post(target, package, path, body)) as chunks, asyncio.timeout(idle) as deadline:
            async for data in chunks:
                was_answered = True
                parser.feed(data)
                # Keep-alive comments, pings and empty deltas change none of these.
                if seen != (seen := (builder.size, builder.finish, builder.ended)) and not deadline.expired():
                    wait = _DRAIN_SECONDS if builder.ended else _USAGE_SECONDS if builder.finish else idle
                    deadline.reschedule(now() + min(wait, idle))
    except ErrorStatus as response:
        raise Rejection(response, target) from None
    except OSError as error:
        if not builder.is_whole:
            raise ModelFailure("unavailable", _describe(error, target, was_answered)) from None
    parser.close()


def _post(target: ModelTarget, package: str, path: str, body: bytes) -> AsyncGenerator[bytes]:
    """The response's body, after an empty chunk for its headers."""
    if target.client:
        return target.client.post(path, body, target.headers, target.idle_seconds)
    from perdure.activities.providers import clients

    base, query = target.address.base, target.address.query
    # An address for the Messages API is given with or without the version.
    url = (base.removesuffix("/v1") + "/v1" if package == "anthropic" else base) + path
    return clients.post(package, target, f"{url}?{query}" if query else url, body)


def _describe(error: Exception, target: ModelTarget, was_answered: bool) -> str:
    base = target.address.base
    if type(error) is TimeoutError:
        return f"{base} made no progress for {target.idle_seconds:g} s. {IDLE_VARIABLE} sets this limit."
    cause = errors.safe(str(error)) or type(error).__name__
    if target.proxy:
        cause += f" (through {target.proxy})"
    if was_answered:
        return f"The connection to {base} broke before the reply was complete: {cause}"
    return f"Cannot reach {base}: {cause}. Check that the server is up, or set {target.url_setting}."
