"""LangGraph with a SQLite checkpointer that saves each step before the next. Its caller resumes a run."""

import asyncio
from typing import Any

from contender import serve
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from workloads import INSTRUCTIONS, MAX_TURNS, MODEL, TEAM, looked_up


async def lookup(key: str, size: int) -> str:
    """Look up a key."""
    return looked_up(key, size)


async def main() -> None:
    async def member(thread: str, prompt: str) -> str:
        config: Any = {"configurable": {"thread_id": thread}, "recursion_limit": 2 * MAX_TURNS}
        given = None if await saver.aget_tuple(config) else {"messages": [("user", prompt)]}
        state = await agent.ainvoke(given, config, durability="sync")
        return str(state["messages"][-1].content)

    async def run(name: str, prompt: str, team: bool) -> tuple[str, list[str]]:
        return name, await asyncio.gather(
            *(member(f"{name}-{n}", prompt) for n in range(TEAM if team else 1))
        )

    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        agent = create_agent(
            ChatOpenAI(model=MODEL), [lookup], system_prompt=INSTRUCTIONS, checkpointer=saver
        )
        await serve(run)


if __name__ == "__main__":
    asyncio.run(main())
