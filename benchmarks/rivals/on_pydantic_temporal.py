"""Pydantic AI on Temporal, with its default settings."""

import asyncio
import os

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import pydantic_clerk
    from contender import QUEUE, serve
    from plain_temporal import starter
    from pydantic_agent import agent
    from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow
    from temporalio.client import Client
    from temporalio.worker import Worker
    from workloads import TEAM


@workflow.defn
class Clerk(PydanticAIWorkflow):
    __pydantic_ai_agents__ = [agent]

    @workflow.run
    async def run(self, prompt: str, team: bool) -> list[str]:
        return await pydantic_clerk.answers(agent, prompt, TEAM if team else 1)


async def main() -> None:
    client = await Client.connect(os.environ["BENCH_ADDRESS"], plugins=[PydanticAIPlugin()])
    async with Worker(client, task_queue=QUEUE, workflows=[Clerk]):
        await serve(starter(client, Clerk))


if __name__ == "__main__":
    asyncio.run(main())
