"""Time each feature through Python, the CLI and HTTP, at its usual size and at ten times that.

    python benchmarks/features.py [FEATURE ...]

A cell is "usual size → ten times", in milliseconds, and the best of a few tries. Growth beyond
ten times means that something grows faster than its work. Every answer is checked.
"""

import asyncio
import os
import re
import sys
import tempfile
import time
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import httpx2

from perdure import Agent, AsyncAgentRuntime, Pipeline, RegexGuardrail, Step, tool
from perdure.testing import ModelServer, Turn, calls, replay, says, scripted

TRIES = 2
CLI = (sys.executable, "-m", "perdure.cli")
DONE = "All done."

Work = Callable[[], Awaitable[object]]


@tool(effect="read")
def look(size: int = 20) -> str:
    return "x" * size


def same(value: str) -> str:
    return value


def looking(name: str, *turns: Turn, **options: Any) -> Agent:
    return Agent(
        name, scripted(*turns, DONE), **{"tools": [look], "max_turns": 10_000, "max_repeats": None, **options}
    )


def members(count: int) -> list[Agent]:
    return [Agent(f"member{n}", scripted(DONE)) for n in range(count)]


def times(count: int, turn: Turn) -> Turn:
    return sum([turn] * count, Turn())


AGENTS: dict[str, tuple[int, Callable[[str, int], Agent]]] = {
    "turns": (20, lambda name, n: looking(name, *[calls("look")] * n)),
    "calls in a turn": (20, lambda name, n: looking(name, times(n, calls("look")))),
    "tools offered": (
        50,
        lambda name, n: looking(name, *[calls("t0")] * 3, tools=[tool(same, name=f"t{i}") for i in range(n)]),
    ),
    "KB in a result": (500, lambda name, n: looking(name, calls("look", size=n * 1000))),
    "guardrails": (
        3,
        lambda name, n: looking(name, guardrails=[RegexGuardrail([f"no{i}"]) for i in range(n)]),
    ),
    "parallel members": (8, lambda name, n: Agent(name, agents=members(n), strategy="parallel")),
    "sequential members": (4, lambda name, n: Agent(name, agents=members(n), strategy="sequential")),
    "handoffs": (4, lambda name, n: looking(name, *[calls("transfer_to_member0")] * n, agents=members(1))),
    "discussion turns": (
        4,
        lambda name, n: Agent(name, agents=members(3), strategy="round_robin", max_turns=n),
    ),
    "pipeline steps": (
        10,
        lambda name, n: Pipeline(name=name, steps=[Step(same, name=f"s{i}") for i in range(n)]),
    ),
}


async def best(work: Work) -> float:
    async def once() -> float:
        began = time.perf_counter()
        await work()
        return time.perf_counter() - began

    return min([await once() for _ in range(TRIES)]) * 1000


async def command(*words: str, shows: str = "") -> None:
    process = await asyncio.create_subprocess_exec(*words, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    printed = (await process.communicate())[0].decode()
    assert process.returncode == 0 and shows in printed, printed[-2000:]


class Bench:
    def __init__(self, runtime: AsyncAgentRuntime, http: httpx2.AsyncClient) -> None:
        self.runtime, self.http = runtime, http

    async def get(self, path: str, shows: str = "") -> None:
        assert shows in (await self.http.get(path)).raise_for_status().text

    async def run(self, agent: Agent, **options: Any) -> str:
        result = await self.runtime.run(agent, DONE, **options)
        assert DONE in str(result.output), result
        return result.workflow_id

    async def run_over_http(self, name: str) -> None:
        started = await self.http.post("/api/workflow", json={"name": name, "input": {"prompt": DONE}})
        await self.get(f"/api/agent/stream/{started.raise_for_status().text}", DONE)

    async def events(self, run_id: str) -> None:
        assert [event async for event in self.runtime.handle(run_id).events()][-1].status == "COMPLETED"

    async def replayed(self, run_id: str) -> None:
        await asyncio.to_thread(replay, await self.runtime.handle(run_id).history())

    async def agent(self, agent: Agent) -> dict[str, Work]:
        await self.runtime.register(agent)
        run_id = await self.run(agent)
        return {
            "Python run": lambda: self.run(agent),
            "Python read": lambda: self.events(run_id),
            "Replay": lambda: self.replayed(run_id),
            "CLI run": lambda: command(*CLI, "run", agent.name, DONE, shows=DONE),
            "CLI read": lambda: command(*CLI, "show", run_id, shows=DONE),
            "HTTP run": lambda: self.run_over_http(agent.name),
            "HTTP read": lambda: self.get(f"/api/agent/stream/{run_id}", DONE),
        }

    async def viewers(self, name: str, count: int) -> dict[str, Work]:
        agent = Agent(name, scripted(says(DONE * 200, piece_delay=0.002)))

        async def watched(watch: Callable[[str], Awaitable[None]]) -> None:
            handle = await self.runtime.start(agent, DONE, stream=True)
            await asyncio.gather(*(watch(handle.workflow_id) for _ in range(count)))

        return {
            "Python run": lambda: watched(self.events),
            "HTTP run": lambda: watched(lambda run_id: self.get(f"/api/agent/stream/{run_id}", DONE)),
        }

    async def conversation(self, name: str, count: int) -> dict[str, Work]:
        await self.runtime.register(agent := looking(name))
        for _ in range(count):
            await self.run(agent, session_id="one")
        return {
            "Python run": lambda: self.run(agent, session_id="one"),
            "CLI run": lambda: command(*CLI, "run", name, DONE, "--session", "one", shows=DONE),
        }

    async def stored(self, name: str, count: int) -> dict[str, Work]:
        agent = looking(name)
        await asyncio.gather(*(self.run(agent) for _ in range(count)))
        return {
            "Python read": lambda: self.runtime.runs(),
            "CLI read": lambda: command(*CLI, "runs", shows=name),
            "HTTP read": lambda: self.get("/console/api/runs", name),
        }

    async def approvals(self, name: str, count: int) -> dict[str, Work]:
        agent = looking(name, calls("pay"), tools=[tool(lambda: "paid", name="pay", approval_required=True)])
        await asyncio.gather(*(self.runtime.start(agent, DONE) for _ in range(count)))
        while sum(approval.agent == name for approval in await self.runtime.approvals()) < count:
            await asyncio.sleep(0.5)
        return {
            "Python read": lambda: self.runtime.approvals(),
            "CLI read": lambda: command(*CLI, "approvals", shows=name),
            "HTTP read": lambda: self.get("/console/api/approvals", name),
        }


async def scaling(bench: Bench, only: list[str]) -> None:
    features: dict[str, tuple[int, Callable[[str, int], Awaitable[dict[str, Work]]]]] = {
        **{
            title: (size, lambda name, n, make=make: bench.agent(make(name, n)))
            for title, (size, make) in AGENTS.items()
        },
        "viewers": (5, bench.viewers),
        "earlier messages": (20, bench.conversation),
        "stored runs": (100, bench.stored),
        "waiting approvals": (30, bench.approvals),
    }
    columns = ["Python run", "CLI run", "HTTP run", "Python read", "CLI read", "HTTP read", "Replay"]
    print(f"| Usual size | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for title, (size, prepare) in features.items():
        if not only or title in only:
            cells: dict[str, list[str]] = {column: [] for column in columns}
            for count in (size, 10 * size):
                for column, work in (await prepare(f"{title.replace(' ', '_')}_{count}", count)).items():
                    cells[column].append(f"{await best(work):.0f}")
            print(f"| {size} {title} | {' | '.join(map(' → '.join, cells.values()))} |", flush=True)


async def start_up() -> None:
    example = str(Path(__file__).parents[1] / "examples" / "weather.py")
    with ModelServer(scripted(calls("get_weather", city="Oslo"), DONE)) as model:
        os.environ.update(model.env, AGENT_LLM_MODEL="openai/gpt-4o")

        async def alone() -> None:
            await command(
                "env", f"PERDURE_HOME={tempfile.mkdtemp(dir='.')}", sys.executable, example, shows=DONE
            )

        starts: dict[str, Work] = {
            "`import perdure`": lambda: command(sys.executable, "-c", "import perdure"),
            "`perdure --help`": lambda: command(*CLI, "--help"),
            "A one-tool script, with the server up": lambda: command(sys.executable, example, shows=DONE),
            "The same, making and starting the server": alone,
        }
        print("\n| From process start to exit | ms |\n|---|--:|")
        for title, work in starts.items():
            print(f"| {title} | {await best(work):.0f} |")


async def main(only: list[str]) -> None:
    async with AsyncAgentRuntime() as runtime:
        gateway = await asyncio.create_subprocess_exec(*CLI, "gateway", "--port", "0", stdout=PIPE)
        try:
            assert gateway.stdout
            url = re.findall(r"http://[\d.:]+", (await gateway.stdout.readline()).decode())[0]
            async with httpx2.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
                await scaling(Bench(runtime, http), only)
            if not only or "start" in only:
                await start_up()
        finally:
            gateway.terminate()
            await gateway.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        for variable in [name for name in os.environ if name.startswith(("TEMPORAL_", "PERDURE_"))]:
            del os.environ[variable]
        os.environ.update(PERDURE_HOME=f"{folder}/home", TEMPORAL_CONFIG_FILE=f"{folder}/none.toml")
        asyncio.run(main(sys.argv[1:]))
