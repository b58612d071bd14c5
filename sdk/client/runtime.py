"""Start runs, find them again, and work on them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, Literal, Self, Unpack, cast

from temporalio.client import Client

from perdure.core.approvals import Approval
from perdure.core.base import JsonObject
from perdure.core.errors import DefinitionError, PerdureError
from perdure.core.events import Event
from perdure.sdk.client import import_guard, schedules
from perdure.sdk.client.catalog import Entry
from perdure.sdk.client.connection import AnyAgent, RuntimeConnection
from perdure.sdk.client.deletion import delete_conversation
from perdure.sdk.client.fork import ForkOptions, fork_run
from perdure.sdk.client.handle import AsyncHandle
from perdure.sdk.client.result import Answer, Result
from perdure.sdk.client.schedule_spec import Duration, schedule_policy, timetable
from perdure.sdk.client.schedules import Schedule
from perdure.sdk.client.sigterm import on_termination
from perdure.sdk.client.start import StartOptions, prepare_run, start_run
from perdure.sdk.history import listing
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.history.status import RunSummary
from perdure.sdk.parts.base import BaseAgent
from perdure.worker.settings import Settings, SettingsOptions

_CANCEL_SECONDS = 8


class AsyncEventStream(Generic[Answer]):
    """A run's events as it goes. The run begins with the first `await`, and outlives the stream."""

    def __init__(self, begin: Callable[[], Awaitable[AsyncHandle[Answer]]]) -> None:
        self._begin = begin
        self._handle: AsyncHandle[Answer] | None = None
        self._events: AsyncGenerator[Event, None] | None = None

    @property
    def handle(self) -> AsyncHandle[Answer]:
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
        services: Live objects, such as a dict of database clients, for `ToolContext.services`.
        client: Your own Temporal client, whose connection and codec are used.
        settings: Any `PERDURE_*` setting in lower case, such as `home` or `payload_store`.
    """

    def __init__(
        self,
        *agents: BaseAgent[Any],
        worker: bool = True,
        task_queue: str | None = None,
        services: object = None,
        client: Client | None = None,
        **settings: Unpack[SettingsOptions],
    ) -> None:
        self._link = RuntimeConnection(
            Settings(**settings), worker=worker, task_queue=task_queue, services=services, client=client
        )
        self._link.first_agents = agents

    async def __aenter__(self) -> Self:
        if self._link.first_agents:
            try:
                await self._link.connect()
            except BaseException:
                await self.shutdown()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    async def start(
        self,
        agent: AnyAgent[Answer],
        prompt: Any = None,
        *,
        stream: bool = False,
        **options: Unpack[StartOptions],
    ) -> AsyncHandle[Answer]:
        """Begin a run, which outlives its caller. With `stream`, its events include token deltas.

        The prompt is text, a list of messages, or a value for a pipeline's first step.
        """
        return await start_run(
            self._link, await prepare_run(self._link, agent, prompt, options, stream=stream)
        )

    async def run(
        self, agent: AnyAgent[Answer], prompt: Any = None, **options: Unpack[StartOptions]
    ) -> Result[Answer]:
        """Run to the end. If the caller is cancelled, as by Ctrl-C, so is the run."""
        async with attended_run(self, agent, prompt, options) as handle:
            return await handle.wait()

    def stream(
        self, agent: AnyAgent[Answer], prompt: Any = None, **options: Unpack[StartOptions]
    ) -> AsyncEventStream[Answer]:
        """Run, giving each event and each piece of text as it happens."""
        return AsyncEventStream(lambda: self.start(agent, prompt, stream=True, **options))

    def handle(self, workflow_id: str, agent: BaseAgent[Answer] | None = None) -> AsyncHandle[Answer]:
        """A run by its id. Given its `agent`, this runtime works on it too, and its output is typed."""
        return AsyncHandle(self._link, str(workflow_id).strip(), agent=agent)

    async def fork(self, run_id: str, **changes: Unpack[ForkOptions]) -> AsyncHandle:
        """Begin a new run from a `turn` of another. Nothing before that turn is done again."""
        return await fork_run(self._link, str(run_id).strip(), changes)

    async def plan(self, agent: BaseAgent[Any]) -> JsonObject:
        """The agent as a Conductor workflow definition. It needs no server."""
        from perdure.adapters.conductor import to_workflow_def

        return to_workflow_def(cast(Any, agent))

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
        connection = await self._link.connect()
        given = {"agent": agent, "status": status, "session_id": session_id, "tenant": tenant, "text": text}
        wanted = listing.Filter(**{name: str(value) for name, value in given.items() if value is not None})
        return await listing.runs(HistoryReader(connection.client), wanted, limit, indexed=connection.indexed)

    async def approvals(self) -> list[Approval]:
        """What waits for a person in any run, oldest first. Decide one with `handle(approval.run_id)`."""
        connection = await self._link.connect()
        return (await listing.inbox(HistoryReader(connection.client), indexed=connection.indexed)).approvals

    async def delete_conversation(
        self, agent: BaseAgent[Any] | str, session_id: str, *, tenant: str = ""
    ) -> int:
        """Remove a conversation with its runs and files, and return how many runs. None may be open."""
        reader = HistoryReader((await self._link.connect()).client)
        name = agent.name if isinstance(agent, BaseAgent) else agent
        return await delete_conversation(reader, self._link.transcripts.blobs, name, session_id, tenant)

    async def agents(self) -> list[Entry]:
        """The agents that can be started by name."""
        await self._link.connect()
        return await self._link.catalog.entries()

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
        when, policy = timetable(cron, every, timezone), schedule_policy(overlap, catch_up)
        return await schedules.save(self._link, agent, prompt, options, name, when, policy)

    async def schedules(self) -> list[Schedule]:
        return await schedules.every_one(self._link)

    async def pause_schedule(self, name: str) -> Schedule:
        """Start no more runs until `resume_schedule`. Times that pass meanwhile are not made up."""
        return await schedules.set_paused(self._link, name, True)

    async def resume_schedule(self, name: str) -> Schedule:
        return await schedules.set_paused(self._link, name, False)

    async def delete_schedule(self, name: str) -> None:
        """Remove a schedule. The runs that it started stay, and open ones go on."""
        await schedules.delete(self._link, name)

    async def register(self, *agents: BaseAgent[Any], only_queues: Sequence[str] = ()) -> list[str]:
        """Work on these agents' runs in the background, wherever they began. Returns their queues."""
        return list(dict.fromkeys(placed.queue for placed in await self._link.register(agents, only_queues)))

    async def serve(self, *agents: BaseAgent[Any], only_queues: Sequence[str] = ()) -> None:
        """Be a worker until SIGTERM, Ctrl-C or `shutdown`, then wait for running tools."""
        import_guard.refuse("serves agents")
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        with on_termination(lambda: loop.call_soon_threadsafe(stopping.set)):
            await self.register(*agents, only_queues=only_queues)
            host = await self._link.workers()
            if not host.queues:
                raise DefinitionError("serve() needs at least one agent.")
            failed = asyncio.wrap_future(host.failed)
            asked: asyncio.Future[Any] = asyncio.ensure_future(stopping.wait())
            try:
                with suppress(PerdureError):
                    async with self._link.waiting(""):
                        await asyncio.wait([failed, asked], return_when=asyncio.FIRST_COMPLETED)
            finally:
                asked.cancel()
                await self.shutdown()
        if failed.done():
            raise failed.result()

    async def shutdown(self) -> None:
        """Stop the worker, once its running tools have ended. Runs go on under any other worker."""
        await self._link.close()


@asynccontextmanager
async def attended_run(
    runtime: AsyncAgentRuntime, agent: AnyAgent[Answer], prompt: Any, options: StartOptions
) -> AsyncIterator[AsyncHandle[Answer]]:
    """Begin a run that is cancelled if its caller is."""
    ready = await prepare_run(runtime._link, agent, prompt, options)
    starting = asyncio.ensure_future(start_run(runtime._link, ready))
    try:
        yield await asyncio.shield(starting)
    except asyncio.CancelledError:
        with suppress(PerdureError, TimeoutError):
            if (handle := await starting).is_new:
                await handle.cancel("Its caller was interrupted.")
                await handle.wait(_CANCEL_SECONDS)
        raise
