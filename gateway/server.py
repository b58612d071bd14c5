"""Serve the gateway's app over HTTP."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from perdure.core.errors import ConfigurationError
from perdure.gateway.app import create_app
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.client.runtime import AsyncAgentRuntime

_GRACE_SECONDS = 2
"""How long open requests, such as event streams, may hold up a shutdown."""
_KEEP_ALIVE_SECONDS = 620
"""Longer than the idle timeouts of clients and load balancers, so that they close a connection first."""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out Uvicorn's error about an unfinished response: event streams drop connections on purpose."""
    return "without completing response" not in str(record.msg)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the caller, which has a worker to drain as well."""
        yield


@asynccontextmanager
async def serving(runtime: AsyncAgentRuntime, settings: GatewaySettings | None = None) -> AsyncIterator[str]:
    """Run a gateway for the length of the block, and give its URL. Port 0 takes a free port."""
    settings = settings or GatewaySettings()
    with _listen(settings) as listener:
        app = create_app(runtime, settings)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = _Server(config)
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
        # The lifespan runs here, since Uvicorn would report a failure in it as a traceback, and exit.
        async with app.router.lifespan_context(app):
            running = asyncio.create_task(server.serve([listener]))
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            try:
                yield f"http://{host}:{listener.getsockname()[1]}"
            finally:
                app.state.closing.set()
                server.should_exit = True
                await running


def _listen(settings: GatewaySettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ConfigurationError(
            f"Cannot listen on {settings.host}, port {settings.port}: {cause}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, each response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
