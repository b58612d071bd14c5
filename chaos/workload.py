"""Agents that write every step in the ledger before they take it.

A prompt is a job's name and then the tools to call. A clerk answers with the prompt and what each
tool gave, so an answer is right only if every step reached it. Two applications run this same code,
and each serves it for two tenants. A step says which application, tenant and key it was taken with.
"""

import asyncio
import functools
import hashlib
import os
import random
import secrets
import time

from notes import ledger, note, silence_since
from provider import paying_key

from perdure import Agent, Endpoint, Pipeline, Step, ToolContext, tool
from perdure.testing import calls, says, scripted

CENTS = 100
APPS, TENANTS = ("shop", "clinic"), ("north", "south")
TOOLS = {
    "read": {"effect": "read"},
    "write": {"effect": "write"},
    "big": {"effect": "write"},
    "once": {},
    "gated": {"approval_required": True},
}
_HOLD_SECONDS = 4
_PAST_SILENCE_SECONDS = 2


def receipt(job, agent, number, cents=CENTS):
    return hashlib.sha256(f"{job} {agent} {number} {cents}".encode()).hexdigest()[:8]


async def _pause(job, agent, position):
    """Take a moment. Half of the steps that a silence catches go on until it is over.

    A job named `hold-3-...` instead stays in its step 3 for some seconds, the first time.
    """
    if not job.startswith(f"hold-{position}-"):
        chance, began = random.Random(f"{job} {agent} {position}"), time.time()
        await asyncio.sleep(chance.uniform(0, 0.4))
        if chance.random() < 0.5 and (ends := silence_since(began)):
            await asyncio.sleep(ends + _PAST_SILENCE_SECONDS - time.time())
    elif [(entry.get("job"), entry.get("position")) for entry in ledger().entries].count(
        (job, position)
    ) == 1:
        await asyncio.sleep(_HOLD_SECONDS)
        note("released", job=job)


def _tool(name, tenant):
    async def act(job: str, number: int, cents: int, context: ToolContext) -> str:
        step, execution = (
            {"job": job, "agent": context.agent, "position": 2 * number + 1},
            secrets.token_hex(6),
        )
        whose = {"app": os.environ["CHAOS_APP"], "tenants": [tenant, context.tenant]}
        note("step", **step, **whose, tool=name, cents=cents, key=context.idempotency_key, id=execution)
        try:
            await _pause(**step)
        except BaseException:
            note("cut", job=job, id=execution)
            raise
        note("finish", job=job, id=execution)
        return receipt(job, context.agent, number, cents).ljust(200_000 if name == "big" else 0)

    return tool(act, name=name, **TOOLS[name])


def _model_key(context: ToolContext) -> str:
    return f"sk_{os.environ['CHAOS_APP']}_{context.tenant}_{os.getpid()}"


def _is_prompt(message):
    return message.role == "user" and message.content.startswith(("job-", "hold-"))


async def _turn(request, agent):
    """Note a paid model call, and return the prompt and the results that have come since."""
    asked = max(index for index, message in enumerate(request.messages) if _is_prompt(message))
    prompt = request.messages[asked].content
    results = [message.content for message in request.messages[asked:] if message.role == "tool"]
    step = {"job": prompt.split()[0], "agent": agent, "position": 2 * len(results)}
    if key := paying_key.get(None):
        _, app, tenant, pid = key.split("_")
        note("step", **step, paid=True, app=app, tenants=[tenant], pid=int(pid))
    else:
        note("step", **step, paid=True, app=os.environ["CHAOS_APP"])
    await _pause(**step)
    return prompt, results


async def _clerk(agent, request):
    """Call the tools one a turn, or all in one turn if they are joined by `+`."""
    prompt, results = await _turn(request, agent)
    job, *tools = prompt.partition("|")[0].replace("+", " ").split()
    if due := [calls(name, job=job, number=n, cents=CENTS) for n, name in enumerate(tools)][len(results) :]:
        return sum(due[1:], due[0]) if "+" in prompt else due[0]
    words = {"Outcome unknown": "unknown", "Not run: Not approved": "refused"}
    found = (next((word for start, word in words.items() if r.startswith(start)), r[:8]) for r in results)
    findings = " ".join(f"{agent}{number}={finding}" for number, finding in enumerate(found))
    heard = sum(map(_is_prompt, request.messages))
    return says(f"{prompt} | {findings} heard={heard}", piece_delay=0.005)


SCRIPTS = {name: functools.partial(_clerk, name) for name in "ab"}
"""The clerks' models, which the provider plays. The leaders' are custom models, played on the worker."""


async def _hand_over(request):
    _, results = await _turn(request, request.agent)
    return results[0] if results else calls("transfer_to_a")


async def _supervise(request):
    prompt, results = await _turn(request, request.agent)
    first, second = (calls("create_task", agent=name, prompt=prompt) for name in "ab")
    return " ".join(results) if results else first + second


def _receive(prompt: str) -> str:
    note("step", job=prompt.split()[0], agent="a", position=-1, app=os.environ["CHAOS_APP"])
    return prompt


@functools.cache
def shapes(tenant):
    """Each kind of job's agent for a tenant, and the clerks whose findings its answer must hold."""
    tools = [_tool(name, tenant) for name in TOOLS]
    a, b = (Agent(name, Endpoint(f"openai/{name}", api_key=_model_key), tools=tools) for name in "ab")
    return {
        "rolling": (a, "a"),
        "solo": (a, "a"),
        "batch": (a, "a"),
        "chat": (a, "a"),
        "cancelled": (a, "a"),
        "handoff": (Agent("handoff", scripted(_hand_over), agents=[a]), "a"),
        "sequential": (Agent("sequential", agents=[a, b], strategy="sequential"), "ab"),
        "parallel": (Agent("parallel", agents=[a, b], strategy="parallel"), "ab"),
        "supervisor": (Agent("supervisor", scripted(_supervise), agents=[a, b], strategy="supervisor"), "ab"),
        "pipeline": (Pipeline("pipeline", steps=[Step(_receive), a]), "a"),
    }


def served():
    return list(dict.fromkeys(agent for tenant in TENANTS for agent, _ in shapes(tenant).values()))
