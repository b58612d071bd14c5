"""Agents that write every step in the ledger before they take it.

A prompt is a job's name and then the tools to call, one a turn. A clerk answers with the prompt
and what each tool gave, so an answer is right only if every step reached it.
"""

import asyncio
import hashlib
import os
import random
import time

from perdure import Agent, Pipeline, Step, ToolContext, tool
from perdure.testing import calls, says, scripted
from support.processes import Ledger

CENTS = 100


def note(kind, **facts):
    Ledger(os.environ["CHAOS_LEDGER"]).add({"kind": kind, "at": time.time(), "pid": os.getpid(), **facts})


def receipt(job, agent, number, cents=CENTS):
    return hashlib.sha256(f"{job} {agent} {number} {cents}".encode()).hexdigest()[:8]


async def _pause(job, agent, position):
    """A job named `hold-3-...` stays in its step 3 for CHAOS_HOLD seconds, the first time."""
    if not job.startswith(f"hold-{position}-"):
        return await asyncio.sleep(random.Random(f"{job} {agent} {position}").uniform(0, 0.3))
    entries = Ledger(os.environ["CHAOS_LEDGER"]).entries
    if [(entry.get("job"), entry.get("position")) for entry in entries].count((job, position)) == 1:
        await asyncio.sleep(float(os.environ["CHAOS_HOLD"]))
        note("released", job=job)


def _tool(name, **options):
    async def act(job: str, number: int, cents: int, context: ToolContext) -> str:
        step = {"job": job, "agent": context.agent, "position": 2 * number + 1}
        note("step", **step, tool=name, cents=cents, key=context.idempotency_key)
        await _pause(**step)
        return receipt(job, context.agent, number, cents).ljust(200_000 if name == "big" else 0)

    return tool(act, name=name, **options)


TOOLS = [
    _tool("read", effect="read"),
    _tool("write", effect="write"),
    _tool("big", effect="write"),
    _tool("once"),
    _tool("gated", approval_required=True),
]


def _is_prompt(message):
    return message.role == "user" and message.content.startswith(("job-", "hold-"))


async def _turn(request):
    """Note a model call, and return the prompt and the results that have come since."""
    asked = max(index for index, message in enumerate(request.messages) if _is_prompt(message))
    prompt = request.messages[asked].content
    results = [message.content for message in request.messages[asked:] if message.role == "tool"]
    step = {"job": prompt.split()[0], "agent": request.agent, "position": 2 * len(results)}
    note("step", **step)
    await _pause(**step)
    return prompt, results


async def _clerk(request):
    prompt, results = await _turn(request)
    job, *tools = prompt.partition("|")[0].split()
    if len(results) < len(tools):
        return calls(tools[len(results)], job=job, number=len(results), cents=CENTS)
    words = {"Outcome unknown": "unknown", "Not run: Not approved": "refused"}
    found = (next((word for start, word in words.items() if r.startswith(start)), r[:8]) for r in results)
    findings = " ".join(f"{request.agent}{number}={finding}" for number, finding in enumerate(found))
    heard = sum(map(_is_prompt, request.messages))
    return says(f"{prompt} | {findings} heard={heard}", piece_delay=0.005)


async def _hand_over(request):
    _, results = await _turn(request)
    return results[0] if results else calls("transfer_to_a")


async def _supervise(request):
    prompt, results = await _turn(request)
    first, second = (calls("create_task", agent=name, prompt=prompt) for name in "ab")
    return " ".join(results) if results else first + second


def _receive(prompt: str) -> str:
    note("step", job=prompt.split()[0], agent="a", position=-1)
    return prompt


a, b = (Agent(name, scripted(_clerk), tools=TOOLS) for name in "ab")

SHAPES = {
    "solo": (a, "a"),
    "rolling": (a, "a"),
    "chat": (a, "a"),
    "cancelled": (a, "a"),
    "handoff": (Agent("handoff", scripted(_hand_over), agents=[a]), "a"),
    "sequential": (Agent("sequential", agents=[a, b], strategy="sequential"), "ab"),
    "parallel": (Agent("parallel", agents=[a, b], strategy="parallel"), "ab"),
    "supervisor": (Agent("supervisor", scripted(_supervise), agents=[a, b], strategy="supervisor"), "ab"),
    "pipeline": (Pipeline("pipeline", steps=[Step(_receive), a]), "a"),
}
"""Each kind of job's agent, and the clerks whose findings its answer must hold."""


@tool(effect="write")
def look_up(order: str) -> str:
    return order.ljust(4096)


@tool(approval_required=True)
def refund(order: str) -> str:
    note("refund", order=order)
    return "refunded"


desk = Agent("desk", "openai/desk", tools=[look_up, refund], max_repeats=None)
"""For the soaks. Its model is reached over HTTP, since one in process keeps every request."""


def served():
    return (
        [desk] if "CHAOS_DESK" in os.environ else list(dict.fromkeys(agent for agent, _ in SHAPES.values()))
    )
