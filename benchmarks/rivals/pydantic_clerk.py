"""The Pydantic AI agent, for Temporal and for DBOS."""

import asyncio
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.usage import UsageLimits
from workloads import INSTRUCTIONS, MAX_TURNS, MODEL, looked_up


async def lookup(key: str, size: int) -> str:
    """Look up a key."""
    return looked_up(key, size)


def clerk(durability: Any, tool: Any = lookup) -> Agent:
    return Agent(
        f"openai-chat:{MODEL}",
        name="clerk",
        instructions=INSTRUCTIONS,
        tools=[tool],
        capabilities=[durability],
    )


async def answers(agent: Agent, prompt: str, members: int) -> list[str]:
    runs = (agent.run(prompt, usage_limits=UsageLimits(request_limit=MAX_TURNS)) for _ in range(members))
    return [result.output for result in await asyncio.gather(*runs)]
