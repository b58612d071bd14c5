"""The parts behind the wire's routes, for as long as the gateway runs."""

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
    """Connect, and work on submitted definitions' runs until the runtime is shut down."""
    link = connection_of(runtime)
    connection, host = await link.connect(), await link.workers()
    policy = settings.outbound(encrypted=bool(connection.blobs.keyring))
    host.add_resolver(policy.resolve, policy.close)
    await host.poll(settings.task_queue)
    reader = HistoryReader(connection.client)
    seen = SeenApprovals(reader)
    launcher, bridge = Launcher(link, settings, policy), Bridge(connection.client, link.transcripts, settings)

    async def end_polls() -> None:
        await closing.wait()
        await bridge.close()

    ending = asyncio.create_task(end_polls())
    try:
        yield Service(runtime, reader, launcher, Reports(link, reader, seen), bridge, seen)
    finally:
        closing.set()
        await ending
        await launcher.close()


async def _of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Wire = Annotated[Service, Depends(_of)]
