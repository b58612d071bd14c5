"""What each contender's process does: take a batch of prompts on stdin, run it, and print what happened."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable

Run = Callable[[str, str, bool], Awaitable[tuple[str, list[str]]]]
"""From a name for the run, its prompt and whether it is a team's, to its id and each member's answer.

Given the name of a run that is under way, it waits for that run.
"""

QUEUE = os.environ.get("BENCH_QUEUE", "")


async def serve(run: Run) -> None:
    while line := await asyncio.to_thread(sys.stdin.readline):
        batch = json.loads(line)
        slots = asyncio.Semaphore(batch["at_once"])
        began = time.perf_counter()
        ended = await asyncio.gather(*(_one(run, slots, p, batch["team"]) for p in batch["prompts"]))
        print("\n=" + json.dumps({"seconds": time.perf_counter() - began, "runs": ended}), flush=True)


async def _one(run: Run, slots: asyncio.Semaphore, prompt: str, team: bool) -> tuple[str, list[str]]:
    async with slots:
        return await run(f"run-{prompt.split()[-1]}", prompt, team)
