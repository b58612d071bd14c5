"""A runtime's Temporal connection, its workers, and the choice of task queue for each agent."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakSet

from cachetools import TTLCache
from temporalio.client import Client

from perdure.activities.providers.endpoint import Endpoint, warm_up
from perdure.activities.registry import Compiled
from perdure.activities.storage.transcripts import TranscriptStore
from perdure.activities.tools.executor import ExecutionContext
from perdure.core import names
from perdure.core.definitions import AgentDef, functions_in, without
from perdure.core.errors import AgentNotFoundError, ConfigurationError, PerdureError
from perdure.sdk.client.catalog import Catalog, Entry, queue_with_functions, served_tool
from perdure.sdk.client.claims import Claims, Kind, Scoped
from perdure.sdk.client.garbage import mark_writes
from perdure.sdk.client.keys import WorkerKeys, key_checks
from perdure.sdk.client.peers import Peers
from perdure.sdk.client.placement import Placement, on_queues
from perdure.sdk.client.presence import Presence
from perdure.sdk.client.result import Answer
from perdure.sdk.client.signals import Signals
from perdure.sdk.compiler import ToolByName, compile_agent
from perdure.sdk.parts.base import BaseAgent
from perdure.sdk.parts.project import project_name
from perdure.worker.connection import Connection, connect
from perdure.worker.retries import OUTAGE_SECONDS, retrying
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
        self.claims: Claims
        self.signals: Signals
        self._worker_keys: WorkerKeys
        self._peers: Peers
        self._presence: Presence | None = None
        self._task_queue, self._services, self._client = (
            task_queue,
            {} if services is None else services,
            client,
        )
        self._connection: Connection | None = None
        self._for_workers: Connection
        """The same connection without the long retries, since activities have their own."""
        self._pid = 0
        """The process that connected."""
        self._workers: WorkerPool | None = None
        self._connecting = asyncio.Lock()
        self._closing: asyncio.Future[None] | None = None
        self._throttles: Throttles | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._entries: TTLCache[str, Entry] = TTLCache(10_000, _QUEUE_KEPT_SECONDS)
        self._compared: TTLCache[str, bool] = TTLCache(10_000, _QUEUE_KEPT_SECONDS)
        """Task queues whose workers were just compared, so that a burst of first runs asks few times."""
        self._served: WeakSet[BaseAgent[Any]] = WeakSet()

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
                    self._for_workers = await connect(
                        self.settings, client=self._client, worker=self.has_worker
                    )
                    connection = replace(self._for_workers, client=retrying(self._for_workers.client))
                    connection.blobs.outage_seconds = OUTAGE_SECONDS
                    await mark_writes(connection.client, connection.blobs)
                    self.transcripts = TranscriptStore(connection.blobs)
                    self.claims = Claims(connection.client, self.settings.app)
                    keys = key_checks(connection.client, self.settings)
                    self.catalog = Catalog(connection.client, self.claims, connection.blobs.keyring, keys)
                    self._worker_keys = WorkerKeys(self.catalog, self._polls)
                    self._peers = Peers(connection.client, connection.blobs, keys)
                    self.signals = Signals(connection.client, self._worker_keys)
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
        await self.connect()
        if not self.has_worker:
            raise ConfigurationError("This runtime was made with worker=False, so it cannot serve agents.")
        if self._workers is None:
            from perdure.worker.pool import WorkerPool

            execution = ExecutionContext(self.tool_loop or asyncio.get_running_loop(), self._services)
            self._workers = WorkerPool(self._for_workers, execution, self.interceptors)
        elif self._workers.registry.execution.loop.is_closed():
            self._workers.registry.execution.loop = asyncio.get_running_loop()
        return self._workers

    async def place(self, agent: AnyAgent) -> Placement:
        """Compile an agent, or look its name up in the catalog, and choose its task queue."""
        if isinstance(agent, str):
            return await self._place_by_name(agent)
        tools_queue = ""
        try:
            compiled = compile_agent(agent)
        except ToolByName:
            await self.connect()
            groups = await self.catalog.served()
            compiled = compile_agent(agent, lambda name: served_tool(name, *groups))
            if not compiled.runnables:
                tools_queue = next(
                    filter(None, (f.task_queue for f in functions_in(compiled.definition))), ""
                )
        if self.has_worker and not tools_queue:
            _check_models(compiled)
        scoped = await self._claim("agent", compiled.definition.name, agent)
        if tools_queue:  # An agent with no functions of its own runs on the worker that has its tools.
            return Placement(on_queues(compiled, {tools_queue: ""}), tools_queue, False, scoped)
        own = {function.task_queue for function, _ in compiled.runnables.values()} | {self._task_queue or ""}
        queues = {name: (await self._claim("task queue", name, agent)).name for name in sorted(own - {""})}
        compiled, queue = on_queues(compiled, queues), queues.get(self._task_queue or "")
        if self.has_worker:
            is_served = isinstance(agent, BaseAgent) and agent in self._served
            return Placement(compiled, queue or names.queue_for(scoped.name), True, scoped, is_served)
        held = {function.credentials for function, _ in compiled.runnables.values()} - {""}
        entry = await self._served_entry(compiled.definition.name) if held or not queue else None
        queue = queue or (entry.queue if entry else await self._queue_with(compiled.definition, scoped))
        served = (
            {function.credentials for function in functions_in(entry.definition)} if held and entry else ()
        )
        return Placement(compiled, queue, False, scoped, held.issubset(served))

    async def register(self, agents: Sequence[BaseAgent[Any]], only: Sequence[str] = ()) -> list[Placement]:
        """Serve the agents and publish them in the catalog. `only` limits the task queues polled."""
        placed = [await self.place(agent) for agent in agents]  # A clash is refused before any is served.
        polled = [(self.claims.held("task queue", name) or Scoped(name, "")).name for name in only]
        if self.has_worker:
            await asyncio.gather(*(self._peers.require_alike(each, on_any_queue=True) for each in placed))
        for each in placed:  # Before any polling, or one agent's functions could stand in for another's.
            if each.is_local:
                (await self.workers()).registry.add(each.compiled, each.queue, served=True)
        for agent, each in zip(agents, placed, strict=True):
            workers = await self.workers()
            if each.is_local:
                await workers.serve(each.compiled, each.queue, served=True, only=polled)
            if isinstance(agent, BaseAgent):
                self._served.add(agent)
            definition = without(each.definition, "variant", "captured")
            version = await self.catalog.add_version(
                Entry(definition=definition, queue=each.queue, app=each.app)
            )
            self._presence = self._presence or Presence((await self.connect()).client)
            showing = [self._peers.show(each, self._presence)]
            # A worker of its tools' queues alone could not carry a run of this version.
            if not polled or each.queue in polled:
                renew = functools.partial(self.catalog.restore_version, definition.name)
                showing.append(self._presence.show(definition.name, version, renew))
            await asyncio.gather(*showing)
        return placed

    async def require_workers_keys(self, placed: Placement, *, shares_conversation: bool) -> None:
        """Raise `ConfigurationError` if a run, or its conversation, would go to workers with other keys.

        A runtime that is about to work beside them must have their payload store too.
        """
        if placed.is_local:
            await self._require_alike(placed)
        if placed.is_local and not shares_conversation:
            return
        try:
            await self._worker_keys.require(placed.definition.name, placed.queue)
        except ConfigurationError:
            if not placed.is_local or await self.catalog.is_polled(placed.queue):
                raise

    async def _require_alike(self, placed: Placement) -> None:
        """Compare this runtime with an agent's workers on a task queue, before it first polls there."""
        if not self._polls(placed.queue):
            async with self.throttles.to_start:
                if placed.queue not in self._compared:
                    await self._peers.require_alike(placed, on_any_queue=False)
                    self._compared[placed.queue] = True

    def _polls(self, queue: str) -> bool:
        return self._workers is not None and queue in self._workers.queues

    async def take_on(self, agent: BaseAgent[Any], run_id: str, queue: str, app: str) -> Compiled:
        """Compile an agent and, if this runtime has a worker, let it work on a run that `app` started."""
        placed = await self.place(agent)
        if self.has_worker:
            if app not in ("", placed.app):
                raise ConfigurationError(
                    f"Run {run_id} belongs to the application {app!r}, and this is {placed.app!r}. "
                    f"Leave the agent out, or set PERDURE_APP={app}."
                )
            await self._require_alike(replace(placed, queue=queue))
            workers = await self.workers()
            workers.registry.offer(names.root_of(run_id), placed.compiled)
            await workers.serve(placed.compiled, queue, served=False)
        return placed.compiled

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
            if self._presence:
                await self._presence.close()
            if self._workers:
                await self._workers.shutdown()
        finally:
            if self._connection:
                await self._connection.close()

    async def _claim(self, kind: Kind, name: str, agent: BaseAgent[Any] | AgentDef) -> Scoped:
        """Claim a name for the application of this agent. A bare definition is of no project."""
        connection = await self.connect()
        if held := self.claims.held(kind, name):
            return held
        home = self.settings.home.resolve()
        root = home.parent if connection.embedded and home.name == ".perdure" else None
        if not (project := self.claims.app) and isinstance(agent, BaseAgent):
            project = project_name(agent._folder or Path.cwd(), root)
        async with self.throttles.to_start:
            return await self.claims.claim(kind, name, project, root) if project else Scoped(name, "")

    async def _place_by_name(self, name: str) -> Placement:
        await self.connect()
        if entry := await self.catalog.get(name):
            scoped = await self.claims.find("agent", name) if self.claims.app else Scoped(name, entry.app)
            return Placement(
                Compiled(without(entry.definition, "credentials"), {}), entry.queue, False, scoped
            )
        owner = self.claims.app and await self.claims.owner("agent", name)
        other = f" The application {owner!r} has one, and PERDURE_APP is {self.claims.app!r}."
        raise AgentNotFoundError(
            f"No worker serves an agent named {name[:100]!r}. Start one with `perdure worker`."
            + other * (owner not in ("", self.claims.app))
        )

    async def _served_entry(self, name: str) -> Entry | None:
        with suppress(KeyError):
            return self._entries[name]
        if entry := await self.catalog.get(name, ["served"]):
            self._entries[name] = entry
        return entry

    async def _queue_with(self, definition: AgentDef, scoped: Scoped) -> str:
        """The queue of this application's worker that has all the agent's functions, else its own."""
        live = [entry for entry in (await self.catalog.served())[0] if entry.app in ("", scoped.app)]
        return queue_with_functions(definition, live) or names.queue_for(scoped.name)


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
