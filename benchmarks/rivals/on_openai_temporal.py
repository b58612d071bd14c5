"""OpenAI Agents on Temporal, with its tool as an activity and its README's 30 s model timeout."""

import asyncio
import os
from datetime import timedelta

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    import agents
    from contender import QUEUE, serve
    from plain_temporal import starter
    from temporalio import openai_agents
    from temporalio.client import Client
    from temporalio.worker import Worker
    from workloads import INSTRUCTIONS, MAX_TURNS, MODEL, TEAM, looked_up

TIMEOUT = timedelta(seconds=30)


@activity.defn
async def lookup(key: str, size: int) -> str:
    """Look up a key."""
    return looked_up(key, size)


@workflow.defn
class Clerk:
    @workflow.run
    async def run(self, prompt: str, team: bool) -> list[str]:
        tool = openai_agents.workflow.activity_as_tool(lookup, start_to_close_timeout=TIMEOUT)
        agent = agents.Agent(name="clerk", model=MODEL, instructions=INSTRUCTIONS, tools=[tool])
        runs = (agents.Runner.run(agent, prompt, max_turns=MAX_TURNS) for _ in range(TEAM if team else 1))
        return [result.final_output for result in await asyncio.gather(*runs)]


async def main() -> None:
    agents.set_default_openai_api("chat_completions")
    params = openai_agents.ModelActivityParameters(
        start_to_close_timeout=TIMEOUT, use_local_activity="BENCH_LOCAL_MODEL" in os.environ
    )
    plugin = openai_agents.OpenAIAgentsPlugin(model_params=params)
    client = await Client.connect(os.environ["BENCH_ADDRESS"], plugins=[plugin])
    async with Worker(client, task_queue=QUEUE, workflows=[Clerk], activities=[lookup]):
        await serve(starter(client, Clerk))


if __name__ == "__main__":
    asyncio.run(main())
