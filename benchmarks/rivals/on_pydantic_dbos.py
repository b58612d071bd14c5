"""Pydantic AI on DBOS with its default SQLite database. The tool is a step, and members are workflows."""

import asyncio

from contender import serve
from dbos import DBOS, SetWorkflowID
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_clerk import answers, clerk, lookup
from workloads import TEAM

DBOS(config={"name": "bench", "log_level": "ERROR", "enable_otlp": False, "run_admin_server": False})
agent = clerk(DBOSDurability(), DBOS.step()(lookup))


@DBOS.workflow()
async def work(prompt: str, team: bool) -> list[str]:
    if not team:
        return await answers(agent, prompt, 1)
    members = [await DBOS.start_workflow_async(work, prompt, False) for _ in range(TEAM)]
    return [(await member.get_result(polling_interval_sec=0.01))[0] for member in members]


async def run(name: str, prompt: str, team: bool) -> tuple[str, list[str]]:
    with SetWorkflowID(name):
        return name, await work(prompt, team)


async def main() -> None:
    DBOS.launch()
    await serve(run)
    DBOS.destroy()


if __name__ == "__main__":
    asyncio.run(main())
