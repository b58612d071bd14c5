"""Perdure, with its default settings."""

import asyncio
import os
from typing import Any

from contender import QUEUE, serve
from workloads import INSTRUCTIONS, MAX_TURNS, MODEL, TEAM, looked_up

from perdure import Agent, AsyncAgentRuntime, tool

EFFECT: Any = os.environ["BENCH_EFFECT"]


@tool(effect=EFFECT, concurrent=True)  # The rivals run a turn's calls at once.
async def lookup(key: str, size: int) -> str:
    """Look up a key."""
    return looked_up(key, size)


def clerk(name: str) -> Agent:
    return Agent(name, f"openai/{MODEL}", instructions=INSTRUCTIONS, tools=[lookup], max_turns=MAX_TURNS)


async def main() -> None:
    alone = clerk("clerk")
    panel = Agent("panel", agents=[clerk(f"clerk{n}") for n in range(TEAM)], strategy="parallel")

    async def run(name: str, prompt: str, team: bool) -> tuple[str, list[str]]:
        result = await runtime.run(panel if team else alone, prompt, idempotency_key=name)
        return result.workflow_id, [each.output for each in result.children or [result]]

    async with AsyncAgentRuntime(task_queue=QUEUE) as runtime:
        await serve(run)


if __name__ == "__main__":
    asyncio.run(main())
