"""A server, workers and a ledger of their own, apart from anything else on the machine."""

import asyncio
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from perdure import ConfigurationError
from perdure.worker.embedded.lease import Lease, running_server
from perdure.worker.settings import Settings
from support.processes import TESTS, Ledger, Processes

QUEUE = "chaos"

_WORKER = f"""
import perdure, sabotage, workload
sabotage.apply()
runtime = perdure.AgentRuntime(*workload.served(), task_queue={QUEUE!r})
print("ready", flush=True)
runtime.serve()
"""


class Bench(ExitStack):
    def __init__(self, keep: Path | None) -> None:
        super().__init__()
        self.folder = (keep or Path(self.enter_context(tempfile.TemporaryDirectory()))).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ledger = Ledger(self.folder / "ledger.jsonl")
        for name in list(os.environ):
            if name.startswith(("TEMPORAL_", "PERDURE_")) and name != "PERDURE_TEMPORAL_BIN":
                del os.environ[name]
        os.environ.update(
            PERDURE_HOME=str(self.folder / "home"),
            TEMPORAL_CONFIG_FILE=str(self.folder / "none.toml"),
            CHAOS_LEDGER=str(self.ledger.path),
        )
        self.callback(Lease(Settings()).release)
        self._processes = self.enter_context(Processes(self.folder))

    def worker(self, **env):
        return self._processes.start(
            "-c", _WORKER, PYTHONPATH=f"{Path(__file__).parent}{os.pathsep}{TESTS}", **env
        )

    async def ready_workers(self, count, **env):
        workers = [self.worker(**env) for _ in range(count)]
        for worker in workers:
            await asyncio.to_thread(worker.line, "ready")
        return workers

    async def server_pid(self) -> int:
        return (await until(running_server)).pid


async def until(check, seconds=120, every=0.02):
    async with asyncio.timeout(seconds):
        while not (value := check()):
            await asyncio.sleep(every)
    return value


async def despite_outages(attempt):
    """Repeat a request for as long as the server does not answer, as a careful caller does."""
    while True:
        try:
            return await attempt()
        except ConfigurationError:
            await asyncio.sleep(0.2)
