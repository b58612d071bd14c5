"""A run's events as the server-sent events of Conductor's API.

Reading a history always gives the same events in the same order, so an event's position serves as its id,
and any gateway can resume from it. Retention may remove earlier events, so positions are counted afresh in
each hour of the run, from a higher base. What has been removed is older than that, and shifts no new id.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from datetime import datetime

from pydantic_core import to_json

from perdure.core.base import JsonObject
from perdure.core.events import Event, EventType
from perdure.gateway.conductor.approvals import pending_tool
from perdure.gateway.conductor.calls import Pairing
from perdure.gateway.conductor.endings import ending_of
from perdure.gateway.conductor.schemas import epoch_ms
from perdure.gateway.conductor.seen_approvals import SeenApprovals
from perdure.sdk.client.internals import connection_of
from perdure.sdk.client.runtime import AsyncAgentRuntime

ERA_SECONDS = 3_600
"""The shortest retention that Temporal allows."""
_IDS_PER_ERA = 1_000_000


async def frames(
    runtime: AsyncAgentRuntime, seen: SeenApprovals, run_id: str, started: datetime, after: int
) -> AsyncGenerator[bytes, None]:
    """The frames whose ids follow `after`. The last is `done`, or `error` if the run did not complete."""
    number, pairing = 0, Pairing()
    async with aclosing(runtime.handle(run_id).events(tokens=False, ordered=True)) as events:
        async for event in events:
            found = (
                [await _last(runtime, run_id)]
                if event.type is EventType.DONE
                else _translated(event, pairing)
            )
            era = int(((event.time or started) - started).total_seconds() // ERA_SECONDS)
            number = max(number, era * _IDS_PER_ERA)
            for fields in found:
                number += 1
                if number > after:
                    if event.approval:
                        await seen.note(event.approval)
                    ids = {"executionId": event.workflow_id, "workflowId": event.workflow_id}
                    data = {"id": number, **ids, "timestamp": epoch_ms(event.time), **fields}
                    yield b"id:%d\nevent:%b\ndata:%b\n\n" % (number, fields["type"].encode(), _encoded(data))


def _encoded(data: JsonObject) -> bytes:
    # Some clients also end a line at U+2028 and the like, so all non-ASCII is escaped.
    return to_json({key: value for key, value in data.items() if value is not None}, ensure_ascii=True)


def _translated(event: Event, pairing: Pairing) -> Iterator[JsonObject]:
    """The Conductor events for one Perdure event. There may be none."""
    if call := pairing.read(event):
        # Clients pair a result with the latest call, so the two go out together.
        yield {"type": "tool_call", "toolName": call.name, "args": call.args}
        yield {
            "type": "tool_result",
            "toolName": call.name,
            "result": call.result,
            "isError": call.is_error or None,
        }
    match event.type:
        case EventType.THINKING:
            yield {"type": "thinking", "content": f"{event.agent}_llm"}
        case EventType.HANDOFF:
            yield {"type": "handoff", "target": event.target}
        case EventType.WAITING if event.approval:
            yield {"type": "waiting", "pendingTool": pending_tool(event.approval)}
        case EventType.PAUSED if event.workflow_id == event.root_id:
            yield {"type": "waiting", "pendingTool": {}}
        case EventType.GUARDRAIL_PASS | EventType.GUARDRAIL_FAIL:
            yield {"type": event.type.value, "guardrailName": event.name, "content": event.content or None}


async def _last(runtime: AsyncAgentRuntime, run_id: str) -> JsonObject:
    ending = await ending_of(connection_of(runtime), run_id)
    if ending.error is None:
        return {"type": "done", "output": ending.output}
    problem = {"content": ending.error, "error": ending.error}
    return {"type": "error", **problem, "toolName": "workflow", "status": ending.status}
