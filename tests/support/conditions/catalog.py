"""The production conditions. Each is set up once, and may also do something around every test."""

import asyncio
import functools
import secrets
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import pytest
from aiohttp import web

from perdure import AgentRuntime, AsyncAgentRuntime, AsyncHandle, PerdureError
from perdure.activities.providers import errors
from perdure.sdk.client.connection import RuntimeConnection
from perdure.sdk.client.internals import connection_of
from perdure.sdk.parts.base import BaseAgent
from perdure.testing import ModelServer, ScriptedModel
from perdure.worker.embedded.lease import Lease
from perdure.worker.settings import Settings
from support.conditions import workers
from support.network import Network
from support.servers import StockServer, namespace_on
from support.store import Store


class Condition(ExitStack):
    """No hardship: the server that the command line names, or else the embedded one."""

    stock_server = None
    """Arguments for a `StockServer`, if the embedded server will not do."""

    def __init__(self, folder, options):
        super().__init__()
        self.folder, self.options = folder, options
        self.env = {"PERDURE_HOME": str(folder), "PERDURE_PAYLOAD_STORE": str(folder / "payloads")}

    def start(self):
        self.patch = self.enter_context(pytest.MonkeyPatch.context())
        if self.options.server:
            self.env |= self.enter_context(namespace_on(self.options.server, self.options.server_namespace))
        elif self.stock_server is not None:
            self.env |= self.enter_context(StockServer(self.folder / "server", **self.stock_server)).env
        else:
            self.callback(Lease(Settings(home=self.folder)).release)
        self.set_up()

    def set_up(self):
        """Add to `env`, and change this process with `patch`."""

    def around_test(self, chance):
        """A context for one test. `chance` is a `Random` that depends on the seed and the test alone."""
        return nullcontext()


class Rollover(Condition):
    """A run continues as new at every boundary."""

    def set_up(self):
        self.env["PERDURE_HISTORY_EVENTS"] = "10"


class Cold(Condition):
    """Every step lands on either of two workers, and neither keeps a workflow in its cache."""

    def set_up(self):
        workers.set_options(self.patch, max_cached_workflows=0, disable_eager_activity_execution=True)
        workers.double_pools(self.patch)


class Far(Condition):
    """Temporal has stock settings and is 20 ms away."""

    stock_server = {}

    def set_up(self):
        self.env["PERDURE_ADDRESS"] = self.enter_context(Network(self.env["PERDURE_ADDRESS"], 0.02)).address


class Stall(Condition):
    """Every worker loses the network, once in each test, as one of its first activities begins."""

    stock_server = {}

    def set_up(self):
        self._networks, self._tripwire = workers.WorkerNetworks(self.patch), workers.Tripwire(self.patch)

    def around_test(self, chance):
        return self._tripwire.set(chance.randrange(3), self._networks.stalled(), self.options.stall_seconds)


class Limited(Condition):
    """The namespace takes 50 requests a second, and keeps a closed run for 15 s."""

    stock_server = {"config": {"frontend.namespaceRPS": 50}, "retention_seconds": 15}


class BadStore(Condition):
    """The store is an encrypted bucket that takes 70 ms, and is full or away for 3 s of each test."""

    def set_up(self):
        self._store = self.enter_context(Store(self.folder / "payloads", delay_seconds=0.07))
        self._tripwire = workers.Tripwire(self.patch)
        self.env |= self._store.env | {"PERDURE_ENCRYPTION_KEYS": secrets.token_hex(32)}
        self.env["PERDURE_HISTORY_EVENTS"] = "10"  # Or a short run would never use the store.

    def around_test(self, chance):
        return self._tripwire.set(0, self._store.failing(chance.choice(["full", "away"])), 3)


class BusyProvider(Condition):
    """Every scripted model takes a second, and answers 429 to a test's first request and above 4 a second."""

    _REFUSAL = b'{"error": {"message": "Rate limit reached.", "code": "rate_limit_exceeded"}}'
    _HEADERS = {"retry-after": "0.25"}

    def set_up(self):
        self._accepted, self._lock = None, threading.Lock()
        complete, handle = ScriptedModel.complete, ModelServer._handle

        async def complete_slowly(model, request, on_text):
            if not await self._admits():
                raise errors.from_response(429, self._HEADERS, self._REFUSAL)
            return await complete(model, request, on_text)

        async def handle_slowly(server, request):
            if not await self._admits():
                return web.Response(status=429, headers=self._HEADERS, body=self._REFUSAL)
            return await handle(server, request)

        self.patch.setattr(ScriptedModel, "complete", complete_slowly)
        self.patch.setattr(ModelServer, "_handle", handle_slowly)

    def around_test(self, chance):
        self._accepted = None
        return nullcontext()

    async def _admits(self):
        with self._lock:
            is_first, now = self._accepted is None, time.monotonic()
            self._accepted = [at for at in self._accepted or () if at > now - 1]
            if is_first or len(self._accepted) >= 4:
                return False
            self._accepted.append(now)
        await asyncio.sleep(1)
        return True


class Neighbour(Condition):
    """Another application was first to serve each agent, on the same queue. It must be handed no work."""

    def set_up(self):
        self._runtimes, self._served, self._trespasses = {}, [], []
        self._lock, place = threading.Lock(), RuntimeConnection.place

        async def place_second(link, agent):
            if isinstance(agent, BaseAgent) and link.settings.app.startswith("test-"):
                await asyncio.to_thread(self._serve, agent, link._task_queue)
            return await place(link, agent)

        self.patch.setattr(RuntimeConnection, "place", place_second)

    def _serve(self, agent, queue):
        with self._lock, suppress(PerdureError):  # The test's own runtime reports a wrong definition.
            if queue not in self._runtimes:
                self._runtimes[queue] = AgentRuntime(app="neighbour", task_queue=queue, drain_seconds=0)
                spy = workers.OnActivity(lambda: self._trespasses.append(queue))
                connection_of(self._runtimes[queue]).interceptors.append(spy)
            if not any(agent is served for served in self._served):
                self._served.append(agent)
                self._runtimes[queue].register(agent)

    @contextmanager
    def around_test(self, chance):
        yield
        with self._lock:
            runtimes, trespasses = self._runtimes, self._trespasses
            self._runtimes, self._served, self._trespasses = {}, [], []
        for runtime in runtimes.values():
            runtime.shutdown()
        assert not trespasses, "Another application's worker was handed this test's activities."


class Unattended(Condition):
    """No worker can be reached while a person decides, cancels or reads."""

    _CALLS = {
        AsyncHandle: "approve reject answer cancel send pause resume stop get_status input history",
        AsyncAgentRuntime: "approvals runs",
    }

    def set_up(self):
        networks = workers.WorkerNetworks(self.patch)

        def alone(method):
            @functools.wraps(method)
            async def call(*args, **options):
                with networks.stalled():
                    return await method(*args, **options)

            return call

        for owner, names in self._CALLS.items():
            for name in names.split():
                self.patch.setattr(owner, name, alone(getattr(owner, name)))


CONDITIONS = {
    "rollover": Rollover,
    "cold": Cold,
    "far": Far,
    "stall": Stall,
    "limited": Limited,
    "store": BadStore,
    "provider": BusyProvider,
    "neighbour": Neighbour,
    "unattended": Unattended,
}
