"""The platform's floor: the least that a workflow can do and still record each step. It is not a product.

The transcript lives in a dictionary, so this cannot recover. A team is one child workflow per member.
"""

import asyncio
import json
import os
from datetime import timedelta
from typing import Any

import aiohttp
from contender import QUEUE, serve
from plain_temporal import starter
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workloads import MODEL, TEAM, looked_up

LOCAL_TOOLS = os.environ["BENCH_EFFECT"] == "read"
TIMEOUT = timedelta(minutes=5)

_transcripts: dict[str | None, list[Any]] = {}
_sessions: list[aiohttp.ClientSession] = []


@activity.defn
async def ask(new: list[Any]) -> Any:
    messages = _transcripts.setdefault(activity.info().workflow_id, [])
    messages += new
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    async with _sessions[0].post(url, json={"model": MODEL, "messages": messages}) as response:
        messages.append(reply := (await response.json())["choices"][0]["message"])
    return reply


@activity.defn
async def lookup(call: Any) -> Any:
    content = looked_up(**json.loads(call["function"]["arguments"]))
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


@workflow.defn
class Loop:
    @workflow.run
    async def run(self, prompt: str, team: bool) -> list[str]:
        if team:
            members = (workflow.execute_child_workflow(Loop.run, args=[prompt, False]) for _ in range(TEAM))
            return [answer for (answer,) in await asyncio.gather(*members)]
        use: Any = workflow.execute_local_activity if LOCAL_TOOLS else workflow.execute_activity
        new = [{"role": "user", "content": prompt}]
        while True:
            reply = await workflow.execute_activity(ask, new, start_to_close_timeout=TIMEOUT)
            if not (calls := reply.get("tool_calls")):
                return [reply["content"]]
            new = await asyncio.gather(*(use(lookup, call, start_to_close_timeout=TIMEOUT) for call in calls))


async def main() -> None:
    client = await Client.connect(os.environ["BENCH_ADDRESS"])
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        Worker(
            client,
            task_queue=QUEUE,
            workflows=[Loop],
            activities=[ask, lookup],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_concurrent_activities=1_000,
            max_eager_activity_reservations_per_workflow_task=16,
        ),
    ):
        _sessions.append(session)
        await serve(starter(client, Loop, request_eager_start=True))


if __name__ == "__main__":
    asyncio.run(main())
