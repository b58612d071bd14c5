"""Start runs, find them again, and work on them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, Self, Unpack

from temporalio.client import Client

from perdure.core.approvals import Approval
from perdure.core.base import JsonObject
from perdure.core.errors import DefinitionError, PerdureError
from perdure.core.events import Event
from perdure.sdk.agents.agent import Agent
from perdure.sdk.client import import_guard, schedules
from perdure.sdk.client.catalog import Entry
from perdure.sdk.client.connection import AnyAgent, RuntimeConnection
from perdure.sdk.client.fork import ForkOptions, fork_run
from perdure.sdk.client.handle import AsyncHandle
from perdure.sdk.client.result import Result
from perdure.sdk.client.schedule_spec import Duration
from perdure.sdk.client.schedules import Schedule
from perdure.sdk.client.sigterm import on_termination
from perdure.sdk.client.start import StartOptions, prepare_run, start_run
from perdure.sdk.history import listing
from perdure.sdk.history.export import delete_conversation
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.history.status import RunSummary
from perdure.worker.settings import Settings

_CANCEL_SECONDS = 8


class AsyncEventStream:
    """A run's events as it goes. The run begins with the first `await`, and outlives the stream."""

    def __init__(self, begin: Callable[[], Awaitable[AsyncHandle]]) -> None:
        self._begin = begin
        self._handle: AsyncHandle | None = None
        self._events: AsyncGenerator[Event, None] | None = None

    @property
    def handle(self) -> AsyncHandle:
        """The run, for approving, cancelling or getting the result."""
        if self._handle is None:
            raise PerdureError("The run has not begun. Read an event first, or await the stream's start().")
        return self._handle

    @property
    def workflow_id(self) -> str:
        return self.handle.workflow_id

    async def start(self) -> Self:
        self._handle = self._handle or await self._begin()
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._events = self._events or (await self.start()).handle.events()
        return await anext(self._events)

    async def aclose(self) -> None:
        if self._events:
            await self._events.aclose()


class AsyncAgentRuntime:
    """A client of Temporal, and a worker for the agents that it is given. It connects at first use.

    Args:
        agents: Agents to serve from the start, as `register` does.
        worker: False makes a client only, whose runs go to workers elsewhere.
        task_queue: Replaces the queue that is named after each root agent.
        services: Live objects, such as a database client, for `ToolContext.services`.
        client: Your own Temporal client, whose connection and codec are used.
        settings: Any `PERDURE_*` setting in lower case, such as `home` or `payload_store`.
    """

    def __init__(
        self,
        *agents: Agent,
        worker: bool = True,
        task_queue: str | None = None,
        services: Mapping[str, Any] | None = None,
        client: Client | None = None,
        **settings: Any,
    ) -> None:
        self.link = RuntimeConnection(
            Settings(**settings), worker=worker, task_queue=task_queue, services=services or {}, client=client
        )
        """The connection and the worker, for code that builds on a runtime."""
        self.link.first_agents = agents

    async def __aenter__(self) -> Self:
        if self.link.first_agents:
            try:
                await self.link.connect()
            except BaseException:
                await self.shutdown()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    async def start(
        self, agent: AnyAgent, prompt: Any = None, *, stream: bool = False, **options: Unpack[StartOptions]
    ) -> AsyncHandle:
        """Begin a run, which outlives its caller. With `stream`, its events include token deltas.

        The prompt is text, a list of messages, or a value for a pipeline's first step.
        """
        return await start_run(self.link, await prepare_run(self.link, agent, prompt, options, stream=stream))

    async def run(self, agent: AnyAgent, prompt: Any = None, **options: Unpack[StartOptions]) -> Result:
        """Run to the end. If the caller is cancelled, as by Ctrl-C, so is the run."""
        async with self.attended(agent, prompt, options) as handle:
            return await handle.wait()

    @asynccontextmanager
    async def attended(
        self, agent: AnyAgent, prompt: Any, options: StartOptions
    ) -> AsyncIterator[AsyncHandle]:
        """Begin a run that is cancelled if its caller is."""
        ready = await prepare_run(self.link, agent, prompt, options)
        starting = asyncio.ensure_future(start_run(self.link, ready))
        try:
            yield await asyncio.shield(starting)
        except asyncio.CancelledError:
            with suppress(PerdureError, TimeoutError):
                if (handle := await starting).is_new:
                    await handle.cancel("Its caller was interrupted.")
                    await handle.wait(_CANCEL_SECONDS)
            raise

    def stream(
        self, agent: AnyAgent, prompt: Any = None, **options: Unpack[StartOptions]
    ) -> AsyncEventStream:
        """Run, giving each event and each piece of text as it happens."""
        return AsyncEventStream(lambda: self.start(agent, prompt, stream=True, **options))

    def handle(self, workflow_id: str, agent: Agent | None = None) -> AsyncHandle:
        """A run by its id. Given its `agent`, this runtime works on it too, and its output is typed."""
        return AsyncHandle(self.link, str(workflow_id).strip(), agent=agent)

    async def fork(self, run_id: str, **changes: Unpack[ForkOptions]) -> AsyncHandle:
        """Begin a new run from a `turn` of another. Nothing before that turn is done again."""
        return await fork_run(self.link, str(run_id).strip(), changes)

    async def plan(self, agent: Agent) -> JsonObject:
        """The agent as a Conductor workflow definition. It needs no server."""
        from perdure.adapters.conductor import to_workflow_def

        return to_workflow_def(agent)

    async def runs(
        self,
        *,
        agent: str | None = None,
        status: str | None = None,
        session_id: str | None = None,
        tenant: str | None = None,
        text: str | None = None,
        limit: int = 50,
    ) -> list[RunSummary]:
        """Root runs: open ones first, then the latest to end.

        `status` may also be `WAITING`. `text` is looked for in the id, session, tenant and request.
        """
        connection = await self.link.connect()
        return await listing.runs(
            HistoryReader(connection.client),
            agent=agent,
            status=status,
            session_id=session_id,
            tenant=tenant,
            text=text,
            limit=limit,
            indexed=connection.indexed,
        )

    async def approvals(self) -> list[Approval]:
        """What waits for a person in any run, oldest first. Decide one with `handle(approval.run_id)`."""
        connection = await self.link.connect()
        return await listing.inbox(HistoryReader(connection.client), indexed=connection.indexed)

    async def delete_conversation(self, agent: Agent | str, session_id: str, *, tenant: str = "") -> int:
        """Remove a conversation with its runs and files, and return how many runs. None may be open."""
        reader = HistoryReader((await self.link.connect()).client)
        name = agent.name if isinstance(agent, Agent) else agent
        return await delete_conversation(reader, self.link.transcripts.blobs, name, session_id, tenant)

    async def agents(self) -> list[Entry]:
        """The agents that can be started by name."""
        await self.link.connect()
        return await self.link.catalog.entries()

    async def schedule(
        self,
        agent: AnyAgent,
        prompt: Any = None,
        *,
        name: str,
        cron: str | Sequence[str] | None = None,
        every: Duration | None = None,
        timezone: str | None = None,
        overlap: Literal["skip", "queue", "allow"] = "skip",
        catch_up: Duration = "1d",
        **options: Unpack[StartOptions],
    ) -> Schedule:
        """Start a run at each `cron` time, or `every` so often. The same `name` again updates it."""
        return await schedules.save(
            self.link,
            agent,
            prompt,
            name=name,
            cron=cron,
            every=every,
            timezone=timezone,
            overlap=overlap,
            catch_up=catch_up,
            options=options,
        )

    async def schedules(self) -> list[Schedule]:
        return await schedules.every_one(self.link)

    async def pause_schedule(self, name: str) -> Schedule:
        """Start no more runs until `resume_schedule`. Times that pass meanwhile are not made up."""
        return await schedules.set_paused(self.link, name, True)

    async def resume_schedule(self, name: str) -> Schedule:
        return await schedules.set_paused(self.link, name, False)

    async def delete_schedule(self, name: str) -> None:
        """Remove a schedule. The runs that it started stay, and open ones go on."""
        await schedules.delete(self.link, name)

    async def register(self, *agents: Agent, only_queues: Sequence[str] = ()) -> list[str]:
        """Work on these agents' runs in the background, wherever they began. Returns their queues."""
        return list(dict.fromkeys(placed.queue for placed in await self.link.register(agents, only_queues)))

    async def serve(self, *agents: Agent, only_queues: Sequence[str] = ()) -> None:
        """Be a worker until SIGTERM, Ctrl-C or `shutdown`, then wait for running tools."""
        import_guard.refuse("serves agents")
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        with on_termination(lambda: loop.call_soon_threadsafe(stopping.set)):
            await self.register(*agents, only_queues=only_queues)
            host = await self.link.workers()
            if not host.queues:
                raise DefinitionError("serve() needs at least one agent.")
            failed = asyncio.wrap_future(host.failed)
            asked: asyncio.Future[Any] = asyncio.ensure_future(stopping.wait())
            try:
                with suppress(PerdureError):
                    async with self.link.waiting(""):
                        await asyncio.wait([failed, asked], return_when=asyncio.FIRST_COMPLETED)
            finally:
                asked.cancel()
                await self.shutdown()
        if failed.done():
            raise failed.result()

    async def shutdown(self) -> None:
        """Stop the worker, once its running tools have ended. Runs go on under any other worker."""
        await self.link.close()
