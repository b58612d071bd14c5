"""Follow a task, which a server may give in place of a call's result."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar

from mcp import Client, MCPError, types

from perdure.activities import backoff
from perdure.activities.tools.mcp.mending import send
from perdure.core.base import JsonObject

EXTENSION = "io.modelcontextprotocol/tasks"

_FAILED_POLLS = 8
_CANCEL_SECONDS = 0.5


class _TaskRequest(types.Request[dict[str, Any], str]):
    name_param: ClassVar[str | None] = "taskId"


async def request(client: Client, method: str, task_id: str, **params: Any) -> JsonObject:
    """Send one of the `tasks/` requests."""
    return await send(client, _TaskRequest(method=method, params={"taskId": task_id, **params}))


async def awaited(client: Client, task_id: str) -> JsonObject:
    """The result of a task of protocol 2025-11-25, whose server replies once it has one."""
    async with _cancelled_if_abandoned(client, task_id):
        return await request(client, "tasks/result", task_id)


async def polled(client: Client, task_id: str, answered: Collection[str]) -> JsonObject:
    """Poll a task until it has a result, or input requests besides those `answered`.

    A task that has failed gives an error result. One that cannot be found raises `ConnectionError`.
    """
    failures, pauses = 0, backoff.delays(0.1, 5)
    async with _cancelled_if_abandoned(client, task_id):
        while True:
            try:
                task, failures = await request(client, "tasks/get", task_id), 0
            except MCPError as error:
                task, failures = {}, failures + 1
                if failures == _FAILED_POLLS or error.code == types.INVALID_PARAMS:
                    raise ConnectionError(f"its task was lost ({error})") from None
            match task:
                case {"status": "completed", "result": dict(result)}:
                    return result
                case {"status": "cancelled" | "completed" as status}:
                    raise ConnectionError(f"its task was {status} without one")
                case {"status": "failed"}:
                    why = (task.get("error") or {}).get("message") or task.get("statusMessage")
                    return {"isError": True, "content": str(why or "no reason was given")}
                case {"status": "input_required", "inputRequests": dict(asked)} if asked.keys() - answered:
                    new = {key: each for key, each in asked.items() if key not in answered}
                    return {"resultType": "input_required", "inputRequests": new}
            wanted = task.get("pollIntervalMs")
            await asyncio.sleep(max(wanted / 1000, 0.05) if isinstance(wanted, int | float) else next(pauses))


@asynccontextmanager
async def _cancelled_if_abandoned(client: Client, task_id: str) -> AsyncIterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await request(client, "tasks/cancel", task_id)
        raise
