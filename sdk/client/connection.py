"""A runtime's Temporal connection, its workers, and the choice of task queue for each agent."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from cachetools import TTLCache
from temporalio.client import Client

from perdure.activities.providers.endpoint import Endpoint, warm_up
from perdure.activities.registry import Compiled
from perdure.activities.storage.transcripts import TranscriptStore
from perdure.activities.tools.executor import ExecutionContext
from perdure.core import names
from perdure.core.definitions import AgentDef, functions_in, portable, with_functions
from perdure.core.errors import AgentNotFoundError, ConfigurationError, PerdureError
from perdure.sdk.client.catalog import Catalog, Entry, queue_with_functions, served_tool
from perdure.sdk.client.result import Answer
from perdure.sdk.compiler import ToolByName, compile_agent
from perdure.sdk.parts.base import BaseAgent
from perdure.worker.connection import Connection, connect
from perdure.worker.settings import Settings

if TYPE_CHECKING:
    from temporalio.worker import Interceptor

    from perdure.worker.pool import WorkerPool

AnyAgent: TypeAlias = BaseAgent[Answer] | AgentDef | str
"""An agent, its definition, or the name of one that a worker serves."""

_QUEUE_KEPT_SECONDS = 5
_STARTS_AT_ONCE = 32

FORKED = (
    "This runtime belongs to the process that this one was forked from, and its threads did not come along. "
    "Make a runtime in each process, after the fork."
)


@dataclass(frozen=True)
class Placement:
    """A compiled agent, and the task queue that its runs go to."""

    compiled: Compiled
    queue: str
    is_local: bool
    """Whether this runtime's own worker serves the runs."""

    @property
    def definition(self) -> AgentDef:
        """The definition to start a run with. For remote workers, any version of a function matches."""
        return self.compiled.definition if self.is_local else portable(self.compiled.definition)


@dataclass(frozen=True)
class Throttles:
    """Limits on one runtime's concurrent requests, so that a burst of callers cannot swamp Temporal."""

    loop: asyncio.AbstractEventLoop
    to_start: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_STARTS_AT_ONCE))
    to_look: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held during a status check of a slow run, so that only one is made at a time."""


class RuntimeConnection:
    """The client, catalog, stores and workers behind a runtime. Use it from one event loop at a time."""

    def __init__(
        self,
        settings: Settings,
        *,
        worker: bool,
        task_queue: str | None,
        services: object,
        client: Client | None = None,
    ) -> None:
        self.settings, self.has_worker = settings, worker
        self.tool_loop: asyncio.AbstractEventLoop | None = None
        """Where async tools run, if not on the runtime's own loop."""
        self.first_agents: Sequence[BaseAgent[Any]] = ()
        """Agents to register as soon as the connection is made."""
        self.interceptors: list[Interceptor] = []
        """Worker interceptors. They take effect only if added before the worker pool is created."""
        self.is_closed = False
        self.transcripts: TranscriptStore
        self.catalog: Catalog
        self._task_queue, self._services, self._client = (
            task_queue,
            {} if services is None else services,
            client,
        )
        self._connection: Connection | None = None
        self._pid = 0
        """The process that connected."""
        self._workers: WorkerPool | None = None
        self._connecting = asyncio.Lock()
        self._closing: asyncio.Future[None] | None = None
        self._throttles: Throttles | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._queues: TTLCache[str, str] = TTLCache(10_000, _QUEUE_KEPT_SECONDS)

    async def connect(self) -> Connection:
        """Return the connection, opening it at first use. Raises after a shutdown or a process fork."""
        if self.is_closed:
            raise PerdureError(
                "This runtime has been shut down. Make another; its runs are still in Temporal."
            )
        if self._is_inherited:
            raise PerdureError(FORKED)
        if self._connection is None:
            async with self._connecting:
                if self._connection is None:
                    connection = await connect(self.settings, client=self._client, worker=self.has_worker)
                    self.transcripts = TranscriptStore(connection.blobs)
                    self.catalog = Catalog(connection.client, connection.blobs.keyring)
                    self._connection, self._pid = connection, os.getpid()
        if agents := self.first_agents:
            self.first_agents = ()
            await self.register(agents)
        return self._connection

    @property
    def throttles(self) -> Throttles:
        """The throttles for the running event loop."""
        if self._throttles is None or self._throttles.loop is not asyncio.get_running_loop():
            self._throttles = Throttles(asyncio.get_running_loop())
        return self._throttles

    @property
    def _is_inherited(self) -> bool:
        return self._pid not in (0, os.getpid())

    async def workers(self) -> "WorkerPool":
        """This runtime's worker pool, which polls nothing until it is given an agent."""
        connection = await self.connect()
        if not self.has_worker:
            raise ConfigurationError("This runtime was made with worker=False, so it cannot serve agents.")
        if self._workers is None:
            from perdure.worker.pool import WorkerPool

            execution = ExecutionContext(self.tool_loop or asyncio.get_running_loop(), self._services)
            self._workers = WorkerPool(connection, execution, self.interceptors)
        elif self._workers.registry.execution.loop.is_closed():
            self._workers.registry.execution.loop = asyncio.get_running_loop()
        return self._workers

    async def place(self, agent: AnyAgent) -> Placement:
        """Compile an agent, or look its name up in the catalog, and choose its task queue."""
        if isinstance(agent, str):
            await self.connect()
            if entry := await self.catalog.get(agent):
                return Placement(Compiled(entry.definition, {}), entry.queue, is_local=False)
            raise AgentNotFoundError(
                f"No worker serves an agent named {agent[:100]!r}. Start one with `perdure worker`."
            )
        try:
            compiled = compile_agent(agent)
        except ToolByName:
            await self.connect()
            groups = await self.catalog.served()
            compiled = compile_agent(agent, lambda name: served_tool(name, *groups))
            queues = [
                function.task_queue for function in functions_in(compiled.definition) if function.task_queue
            ]
            if queues and not compiled.runnables:
                return _beside_its_tools(compiled.definition, queues[0])
        if not self.has_worker:
            return Placement(
                compiled, self._task_queue or await self._queue_elsewhere(compiled.definition), False
            )
        _check_models(compiled)
        return Placement(
            compiled, self._task_queue or names.queue_for(compiled.definition.name), is_local=True
        )

    async def register(self, agents: Sequence[BaseAgent[Any]], only: Sequence[str] = ()) -> list[Placement]:
        """Serve the agents and publish them in the catalog. `only` limits the task queues polled."""
        placed = []
        for agent in agents:
            placed.append(each := await self.place(agent))
            workers = await self.workers()
            if each.is_local:  # An agent made of another worker's tools runs on that worker.
                await workers.serve(each.compiled, each.queue, served=True, only=only)
            await self.catalog.publish(Entry(definition=portable(each.compiled.definition), queue=each.queue))
        return placed

    async def take_on(self, agent: BaseAgent[Any], queue: str) -> Compiled:
        """Compile an agent and, if this runtime has a worker, serve its runs on `queue`."""
        compiled = (await self.place(agent)).compiled
        if self.has_worker:
            await (await self.workers()).serve(compiled, queue, served=True)
        return compiled

    def release(self, run_id: str) -> None:
        """Drop the function objects that were kept for a run which has ended."""
        if self._workers:
            self._workers.registry.release(run_id)

    @asynccontextmanager
    async def waiting(self, run_id: str) -> AsyncIterator[None]:
        """Wrap a wait so that a shutdown interrupts it with `PerdureError`. The run is not affected."""
        try:
            async with asyncio.timeout(0 if self.is_closed else None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if not wait.expired():
                raise
            raise PerdureError(
                f"The runtime was shut down. Run {run_id} goes on under any other worker."
            ) from None

    async def close(self) -> None:
        """Drain the workers and disconnect. Callers share one drain, which outlives a cancelled caller."""
        self.is_closed = True
        if self._is_inherited:
            return
        self._closing = self._closing or asyncio.ensure_future(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)
        try:
            if self._workers:
                await self._workers.shutdown()
        finally:
            if self._connection:
                await self._connection.close()

    async def _queue_elsewhere(self, definition: AgentDef) -> str:
        """The queue of the worker that serves this agent or, failing that, all its functions."""
        await self.connect()
        with suppress(KeyError):
            return self._queues[definition.name]
        if entry := await self.catalog.get(definition.name, ["served"]):
            self._queues[definition.name] = entry.queue
            return entry.queue
        live, _ = await self.catalog.served()
        return queue_with_functions(definition, live) or names.queue_for(definition.name)


def _beside_its_tools(definition: AgentDef, queue: str) -> Placement:
    """Place an agent that has no functions of its own on the task queue that serves its tools."""
    definition = with_functions(
        definition, lambda f: f.replace(task_queue="") if f.task_queue == queue else f
    )
    return Placement(Compiled(definition, {}), queue, is_local=False)


def _check_models(compiled: Compiled) -> None:
    """Raise for a missing API key before the run starts, instead of failing its first turn."""
    endpoints = [runnable for _, runnable in compiled.runnables.values() if isinstance(runnable, Endpoint)]
    used = {
        model.name
        for agent in compiled.definition.walk()
        if agent.traits.model == "required"
        for model in agent.models
        if not model.function
    }
    for endpoint in (*endpoints, *map(Endpoint, used)):
        endpoint.check()
        _warm_up()


@functools.cache
def _warm_up() -> None:
    threading.Thread(target=warm_up, name="perdure-warm-up").start()
