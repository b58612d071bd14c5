"""Start and stop the objects that the routes of Conductor's API share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from perdure.gateway.conductor.launcher import Launcher
from perdure.gateway.conductor.seen_approvals import SeenApprovals
from perdure.gateway.conductor.status import Reports
from perdure.gateway.conductor.tasks.bridge import Bridge
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.client.internals import connection_of
from perdure.sdk.client.runtime import AsyncAgentRuntime
from perdure.sdk.history.reader import HistoryReader


@dataclass(frozen=True)
class Service:
    """The objects that the routes share. There is one for each running gateway."""

    runtime: AsyncAgentRuntime
    reader: HistoryReader
    launcher: Launcher
    reports: Reports
    bridge: Bridge
    seen: SeenApprovals


@asynccontextmanager
async def running(
    runtime: AsyncAgentRuntime, settings: GatewaySettings, closing: asyncio.Event
) -> AsyncIterator[Service]:
    """Connect, start a worker on the gateway's task queue, and yield the `Service`.

    Setting `closing` ends clients' polls. The worker goes on until the runtime is shut down.
    """
    runtime_connection = connection_of(runtime)
    connection, pool = await runtime_connection.connect(), await runtime_connection.workers()
    # Submitted definitions use this process's model keys, so another application's must not come here.
    own = await runtime_connection.claims.claim("task queue", settings.task_queue, "gateway")
    settings = settings.model_copy(update={"task_queue": own.name})
    policy = settings.outbound(encrypted=bool(connection.blobs.keyring))
    pool.add_resolver(policy.resolve, policy.close)
    await pool.poll(settings.task_queue)
    reader = HistoryReader(connection.client)
    seen = SeenApprovals(reader, runtime_connection.signals)
    launcher, bridge = (
        Launcher(runtime_connection, settings, policy),
        Bridge(connection.client, runtime_connection.transcripts, settings),
    )

    async def end_polls() -> None:
        await closing.wait()
        await bridge.close()

    ending = asyncio.create_task(end_polls())
    try:
        yield Service(runtime, reader, launcher, Reports(runtime_connection, reader, seen), bridge, seen)
    finally:
        closing.set()
        await ending
        await launcher.close()


async def _of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Gateway = Annotated[Service, Depends(_of)]
"""The FastAPI dependency that gives a route the gateway's `Service`."""
