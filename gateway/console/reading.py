"""The part of the console's API that only reads. None of it needs a worker."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic_core import to_json

from perdure.core.base import JsonObject
from perdure.core.diagram import outline
from perdure.core.errors import PerdureError, RunNotFoundError
from perdure.gateway.console import views
from perdure.gateway.sse import EventStream
from perdure.sdk.client.handle import AsyncHandle
from perdure.sdk.client.internals import connection_of
from perdure.sdk.client.runtime import AsyncAgentRuntime
from perdure.sdk.history import listing
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.history.status import status_of

_SCAN = 3_000
"""The most runs that one request searches. The page shows what it has, and asks for the rest."""
_EARLIER_MESSAGES = 200
_READING_SECONDS = 60


def add_routes(routes: APIRouter, runtime: AsyncAgentRuntime) -> None:
    _add_lists(routes, runtime)
    _add_run(routes, runtime)


def _add_lists(routes: APIRouter, runtime: AsyncAgentRuntime) -> None:
    @routes.get("/console/api/server")
    async def server() -> JsonObject:
        connection = await connection_of(runtime).connect()
        namespace, ui = connection.client.namespace, connection.ui_url
        return {
            "namespace": namespace,
            "embedded": connection.embedded,
            "temporal_ui": ui and f"{ui.rstrip('/')}/namespaces/{quote(namespace, safe='')}/workflows",
        }

    @routes.get("/console/api/runs")
    async def runs(
        agent: str = "",
        status: str = "",
        session_id: str = "",
        tenant: str = "",
        text: str = "",
        after: str = "",
        limit: Annotated[int, Query(ge=1, le=500)] = 50,
    ) -> listing.RunPage:
        connection = await connection_of(runtime).connect()
        wanted = listing.Filter(
            app=connection.settings.app,
            agent=agent,
            status=status,
            session_id=session_id,
            tenant=tenant,
            text=text,
        )
        return await listing.page(
            HistoryReader(connection.client),
            wanted,
            limit=limit,
            after=after,
            indexed=connection.indexed,
            scan=_SCAN,
        )

    @routes.get("/console/api/approvals")
    async def approvals(limit: Annotated[int, Query(ge=1, le=500)] = 50) -> JsonObject:
        connection = await connection_of(runtime).connect()
        inbox = await listing.inbox(
            HistoryReader(connection.client),
            indexed=connection.indexed,
            app=connection.settings.app,
            limit=limit,
        )
        return {"approvals": list(map(views.approval, inbox.approvals)), "more": inbox.more}

    @routes.get("/console/api/agents")
    async def agents() -> list[JsonObject]:
        # An agent that is both served and deployed starts as served.
        entries = sorted(await runtime.agents(), key=lambda entry: entry.source == "served")
        by_name = {entry.definition.name: entry for entry in entries}
        found = await connection_of(runtime).catalog.with_workers([by_name[name] for name in sorted(by_name)])
        return [
            {
                "name": entry.definition.name,
                "description": entry.definition.description,
                "shape": entry.definition.shape,
                "model": next((model.name for model in entry.definition.models), ""),
                "queue": entry.queue,
                "has_worker": is_up,
            }
            for entry, is_up in found
        ]

    @routes.get("/console/api/outline")
    async def agent_outline(agent: str) -> JsonObject:
        return outline((await connection_of(runtime).place(agent)).definition).model_dump()


def _add_run(routes: APIRouter, runtime: AsyncAgentRuntime) -> None:
    async def reader() -> HistoryReader:
        return HistoryReader((await connection_of(runtime).connect()).client)

    @routes.get("/console/api/runs/{run_id}")
    async def status(run_id: str) -> JsonObject:
        found, _ = await status_of(await reader(), run_id)
        return {
            **found.model_dump(mode="json", exclude={"pending_approvals", "waiting_for", "output"}),
            "approvals": list(map(views.approval, found.pending_approvals)),
        }

    @routes.get("/console/api/runs/{run_id}/input")
    async def given(run_id: str) -> JsonObject:
        began = await runtime.handle(run_id).input()
        agent, first = began.agent, max(0, began.transcript.length - _EARLIER_MESSAGES)
        earlier = await connection_of(runtime).transcripts.messages(began.transcript, first)
        kept, done = began.fork.messages if began.fork else (), began.progress
        return {
            "earlier": [views.message(message) for message in earlier if not message.blocked],
            "kept": [views.message(message) for message in kept[-_EARLIER_MESSAGES:] if not message.blocked],
            "first_turn": done.turns + 1 if done else began.fork.turn if began.fork else 1,
            "has_expired": bool(done),
            "spent": done.usage.model_dump() if done else {},
            "max_turns": agent.max_turns,
            "prompt": list(map(views.message, began.prompt)),
            "shape": agent.shape,
            "turn": agent.traits.turn,
            "model": next((model.name for model in agent.models), ""),
            "instructions": agent.instructions if isinstance(agent.instructions, str) else "",
            "context": views.as_json_text(began.lineage.context) if began.lineage.context else "",
            "budget": began.budget.model_dump(),
            "outline": outline(agent).model_dump(),
        }

    @routes.get("/console/api/runs/{run_id}/events")
    async def events(run_id: str, request: Request, after: str = "") -> Response:
        return EventStream(_frames(runtime.handle(run_id), after), request.app.state.closing)

    @routes.get("/console/api/runs/{run_id}/prompt/{index}", response_class=PlainTextResponse)
    async def whole_prompt(run_id: str, index: int) -> str:
        prompt = (await runtime.handle(run_id).input()).prompt
        if not 0 <= index < len(prompt):
            raise RunNotFoundError(f"The prompt of run {run_id} has no message {index}.")
        return prompt[index].content

    @routes.get("/console/api/runs/{run_id}/events/{seq}/{part}", response_class=PlainTextResponse)
    async def whole_part(run_id: str, seq: int, part: views.Part) -> str:
        """The full text of an event field that the stream truncated."""
        rest = runtime.handle(run_id).events(str(seq - 1), tokens=False, follow=False)
        with suppress(TimeoutError):
            async with asyncio.timeout(_READING_SECONDS), aclosing(rest):
                async for event in rest:
                    if (event.workflow_id, event.seq) == (run_id, seq):
                        return views.as_text(getattr(event, part))
        raise RunNotFoundError(f"Run {run_id} has no event {seq}.")


async def _frames(handle: AsyncHandle, after: str) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(handle.events(after)) as events:
            async for event in events:
                yield b"data:%b\n\n" % to_json(views.event(event))
    except PerdureError as error:
        yield b"event:problem\ndata:%b\n\n" % to_json(str(error), ensure_ascii=True)
