"""Agents that write each step in a ledger. In a process with HOLD set, chosen steps wait for that file."""

import asyncio
import os
from pathlib import Path

from perdure import Agent, ToolContext, tool
from perdure.testing import calls, says, scripted
from support.durable import results_in
from support.processes import Ledger


def note(job, step, key=""):
    Ledger(os.environ["LEDGER"]).add({"job": job, "step": step, "key": key, "pid": os.getpid()})


async def act(name, job, context):
    note(job, name, context.idempotency_key)
    while "HOLD" in os.environ and not Path(os.environ["HOLD"]).exists():
        await asyncio.sleep(0.05)
    return f"{name} done"


@tool(effect="read")
def look(job: str) -> str:
    note(job, "look")
    return "looked"


@tool(effect="read")
async def read(job: str, context: ToolContext) -> str:
    return await act("read", job, context)


@tool(effect="write")
async def write(job: str, context: ToolContext) -> str:
    return await act("write", job, context)


@tool
async def once(job: str, context: ToolContext) -> str:
    return await act("once", job, context)


@tool(effect="once", task_queue="crash-far")
async def far(job: str, context: ToolContext) -> str:
    return await act("far", job, context)


@tool(approval_required=True)
async def gated(job: str, context: ToolContext) -> str:
    return await act("gated", job, context)


def follow(request):
    """Call the tools that the prompt names, one a turn, and answer with their results."""
    job, results = request.messages[0].content, [result.content for result in results_in(request)]
    note(job, f"turn {len(results)}")
    if steps := job.partition(":")[2].split()[len(results) :]:
        return calls(steps[0], job=job)
    if job.startswith("stream") and "HOLD" in os.environ:
        return says("partial " * 10_000, piece_delay=0.05)
    return ", ".join(results)


desk = Agent("desk", scripted(follow), tools=[look, read, write, once, gated])
remote = Agent("remote", scripted(follow), tools=[far])
team = Agent("team", agents=[desk], strategy="sequential")
