import secrets
from contextlib import AsyncExitStack

import pytest

from perdure.gateway.server import serving
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.client.internals import async_runtime, run_on
from support.wire import Wire


@pytest.fixture
def gateway(runtime, model_server):
    """Starts gateways in this process, all on one queue, and gives a client of each."""
    opened, queue = AsyncExitStack(), f"gateway-{secrets.token_hex(6)}"

    def start(**settings):
        server = serving(
            async_runtime(runtime), GatewaySettings(**{"port": 0, "task_queue": queue, **settings})
        )
        return opened.enter_context(Wire(run_on(runtime, opened.enter_async_context(server))))

    yield start
    run_on(runtime, opened.aclose())


@pytest.fixture
def wire(gateway):
    return gateway()
