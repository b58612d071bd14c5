"""The processes of one benchmark: two Temporal servers, the model, and the contenders."""

import asyncio
import json
import os
import socket
import sys
import time
from asyncio.subprocess import PIPE, Process
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from lineup import LINEUP, NO_TELEMETRY
from temporalio.client import Client
from workloads import TEAM, Workload

from perdure.worker.embedded.command import server_environment, temporal_binary
from perdure.worker.embedded.lease import Lease
from perdure.worker.settings import Settings

HERE = Path(__file__).parent
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Server:
    address: str
    process: psutil.Process
    client: Client


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, folder / "home"
        self.servers: dict[str, Server] = {}
        self._lease = Lease(Settings(home=self.home))
        self._started: list[Process] = []
        self._held: dict[str, asyncio.Future[None]] = {}

    async def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        stock = ["server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
        env = {name: value for name, value in server_environment().items() if not name.startswith("GO")}
        other = await self.spawn("stock", temporal_binary(), *stock, "--db-filename", "stock.db", env=env)
        self.servers["tuned"] = await _server(self._lease.server.address, self._lease.server.pid)
        self.servers["stock"] = await _server(f"127.0.0.1:{port}", other.pid)
        model = await self.spawn("model", sys.executable, HERE / "model.py")
        assert model.stdout
        self.model_url = (await model.stdout.readline()).decode().strip()
        self._listening = asyncio.create_task(self._listen(model.stdout))

    async def aclose(self) -> None:
        for process in self._started:
            if process.returncode is None:
                process.kill()
                await process.wait()
        self._lease.release()
        await asyncio.to_thread(psutil.Process(self._lease.server.pid).wait, 60)

    async def spawn(self, name: str, *command: str | Path, env: dict[str, str] | None = None) -> Process:
        """Start a process in a folder of its own, which also takes its log."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        with (folder / "log").open("a") as log:
            process = await asyncio.create_subprocess_exec(
                *command, cwd=folder, env=env, stdin=PIPE, stdout=PIPE, stderr=log, limit=1 << 24
            )
        self._started.append(process)
        return process

    def holding(self, prompt: str) -> asyncio.Future[None]:
        """Done once the model holds this prompt's request."""
        return self._held.setdefault(prompt, asyncio.Future())

    async def _listen(self, model: asyncio.StreamReader) -> None:
        async for line in model:
            self.holding(line.decode().strip()).set_result(None)


class Player:
    """One contender's process."""

    def __init__(self, stage: Stage, name: str) -> None:
        self._stage, self.name, self.contender = stage, name, LINEUP[name]
        self._server = stage.servers.get(self.contender.server or "")

    async def start(self) -> None:
        env = {
            **{name: os.environ[name] for name in ("PATH", "HOME")},
            **NO_TELEMETRY,
            **self.contender.env,
            "OPENAI_BASE_URL": self._stage.model_url,
            "OPENAI_API_KEY": "benchmark-key",
            "PERDURE_HOME": str(self._stage.home),
            "TEMPORAL_CONFIG_FILE": str(self._stage.folder / "none.toml"),
            "BENCH_ADDRESS": self._server.address if self._server else "",
            "BENCH_QUEUE": self.name,
        }
        script = HERE / f"{self.contender.script}.py"
        self._process = await self._stage.spawn(self.name, self.contender.python(), script, env=env)

    async def measure(self, workload: Workload) -> dict[str, float]:
        """Run a workload once. Times are for one run, or for all that run at once."""
        worker = psutil.Process(self._process.pid)
        processes = {"cpu": worker, **({"server_cpu": self._server.process} if self._server else {})}
        before = {key: _cpu(process) for key, process in processes.items()}
        reply = await self._ask(workload, [workload.prompt() for _ in range(workload.runs)])
        batches = workload.runs / workload.at_once
        figures = {key: (_cpu(process) - before[key]) / batches for key, process in processes.items()}
        figures |= {"seconds": reply["seconds"] / batches, "memory": worker.memory_info().rss}
        return figures | await self._recorded(reply["runs"][0][0])

    async def recover(self, workload: Workload, turn: asyncio.Lock) -> dict[str, float]:
        """Time from `kill -9` in a model call to the answer, by way of a new process.

        Contenders wait out their timeouts side by side, but take turns to start.
        """
        async with turn:
            self._send(workload, [prompt := workload.prompt()])
            await self._stage.holding(prompt)
            self._process.kill()
            killed = time.perf_counter()
            await self._process.wait()
            await self.start()
            answered = asyncio.create_task(self._ask(workload, [prompt]))
            await asyncio.wait([answered], timeout=8)
        await answered
        return {"seconds": time.perf_counter() - killed}

    def _send(self, workload: Workload, prompts: list[str]) -> None:
        assert self._process.stdin
        batch = {"prompts": prompts, "at_once": workload.at_once, "team": workload.team}
        self._process.stdin.write(json.dumps(batch).encode() + b"\n")

    async def _ask(self, workload: Workload, prompts: list[str]) -> Any:
        self._send(workload, prompts)
        assert self._process.stdout
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not (line := await self._process.stdout.readline()).startswith(b"="):
                if not line:
                    log = (self._stage.folder / self.name / "log").read_text()
                    raise RuntimeError(f"{self.name} stopped:\n{log[-3000:]}")
        reply = json.loads(line[1:])
        for prompt, (_, answers) in zip(prompts, reply["runs"], strict=True):
            if answers != [workload.answer(prompt)] * (TEAM if workload.team else 1):
                raise RuntimeError(f"{self.name} answered {answers} to {prompt!r}, which is wrong.")
        return reply

    async def _recorded(self, workflow_id: str) -> dict[str, float]:
        """The history of a run and its children, with any payload files."""
        if not self._server:
            return {}
        files = (self._stage.home / "payloads").glob(f"**/*{workflow_id}*/**/*")
        size, count, waiting = sum(file.stat().st_size for file in files if file.is_file()), 0, [workflow_id]
        while waiting:
            history = await self._server.client.get_workflow_handle(waiting.pop()).fetch_history()
            size, count = size + sum(e.ByteSize() for e in history.events), count + len(history.events)
            children = (e.child_workflow_execution_started_event_attributes for e in history.events)
            waiting += filter(None, (child.workflow_execution.workflow_id for child in children))
        return {"history_bytes": size, "events": count}


async def _server(address: str, pid: int) -> Server:
    async with asyncio.timeout(60):
        while True:
            try:
                return Server(address, psutil.Process(pid), await Client.connect(address))
            except RuntimeError:
                await asyncio.sleep(0.2)


def _cpu(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
