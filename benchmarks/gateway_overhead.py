"""How much time the gateway adds to a start, a task poll and a status call.

    python benchmarks/gateway_overhead.py [--rounds 200] [--json]

Each is timed through `perdure gateway`, in a process of its own, and through the Python API, in
turns, on one embedded Temporal server. The Python API has no task poll, so that one is compared
with a bare Temporal poll. It exits with 1 if a median adds 20 ms or more.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable
from datetime import timedelta
from typing import Any

import httpx2
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest

from perdure import AsyncAgentRuntime
from perdure.adapters.conductor import from_agent_config
from perdure.core.activity_io import CallResult
from perdure.sdk.client.internals import connection_of
from perdure.testing import ModelServer, calls, scripted

LIMIT_MS = 20
WARM_UP = 10
QUEUE = "benchmark-client"
TOOL = {"name": "look", "description": "Look something up.", "inputSchema": {"type": "object"}}
CONFIG = {"name": "benchmark", "model": "openai/scripted", "tools": [TOOL]}

Samples = dict[tuple[str, str], list[float]]


async def timed(into: list[float], work: Awaitable[Any]) -> Any:
    began = time.perf_counter()
    result = await work
    into.append((time.perf_counter() - began) * 1000)
    return result


async def until_scheduled(runtime: AsyncAgentRuntime, run_id: str) -> None:
    """Wait until the run's tool call is queued, so that no timing includes the model's turn."""
    run = (await connection_of(runtime).connect()).client.get_workflow_handle(run_id)
    while True:
        pending = (await run.describe()).raw_description.pending_activities
        if any("client" in activity.activity_options.task_queue.name for activity in pending):
            return await asyncio.sleep(0.02)
        await asyncio.sleep(0.01)


async def through_python(runtime: AsyncAgentRuntime, samples: Samples) -> None:
    client = (await connection_of(runtime).connect()).client
    definition = from_agent_config(CONFIG, queue_for=lambda _: QUEUE)
    handle = await timed(samples["start", "python"], runtime.start(definition, "Go"))
    await until_scheduled(runtime, handle.workflow_id)
    await timed(samples["status", "python"], handle.get_status())
    request = PollActivityTaskQueueRequest(namespace=client.namespace, task_queue=TaskQueue(name=QUEUE))
    poll = client.workflow_service.poll_activity_task_queue(request, timeout=timedelta(seconds=30))
    task = await timed(samples["task poll", "python"], poll)
    await client.get_async_activity_handle(task_token=task.task_token).complete(CallResult())
    assert (await handle.wait()).is_success
    await timed(samples["status, ended", "python"], handle.get_status())


async def through_gateway(runtime: AsyncAgentRuntime, http: httpx2.AsyncClient, samples: Samples) -> None:
    async def ask(path: str, body: Any = None) -> Any:
        response = await (http.post(path, json=body) if body else http.get(path))
        return response.raise_for_status().content and response.json()

    started = await timed(
        samples["start", "gateway"], ask("/agent/start", {"agentConfig": CONFIG, "prompt": "Go"})
    )
    run_id = started["executionId"]
    await until_scheduled(runtime, run_id)
    await timed(samples["status", "gateway"], ask(f"/agent/{run_id}/status"))
    (task,) = await timed(samples["task poll", "gateway"], ask("/tasks/poll/batch/look?timeout=30000"))
    await ask("/tasks/update-v2", {"taskId": task["taskId"], "status": "COMPLETED", "outputData": {}})
    assert (await runtime.handle(run_id).wait()).is_success
    await timed(samples["status, ended", "gateway"], ask(f"/agent/{run_id}/status"))


async def measure(rounds: int) -> Samples:
    command = (sys.executable, "-m", "perdure.cli", "gateway", "--port", "0")
    gateway = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        assert gateway.stdout
        url = (await gateway.stdout.readline()).decode().split()[-1]
        samples: Samples = defaultdict(list)
        async with (
            AsyncAgentRuntime() as runtime,
            httpx2.AsyncClient(base_url=f"{url}/api", trust_env=False, timeout=60) as http,
        ):
            for _ in range(WARM_UP + rounds):
                await through_python(runtime, samples)
                await through_gateway(runtime, http, samples)
        return {key: times[WARM_UP:] for key, times in samples.items()}
    finally:
        gateway.terminate()
        await gateway.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", "PERDURE_")) and name != "PERDURE_TEMPORAL_BIN":
            del os.environ[name]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        ModelServer(scripted(calls("look"), "Done."), record=False) as models,
    ):
        os.environ.update(models.env, PERDURE_HOME=home, TEMPORAL_CONFIG_FILE=f"{home}/none.toml")
        samples = asyncio.run(measure(max(options.rounds, 2)))

    rows = {}
    for call in dict.fromkeys(call for call, _ in samples):
        python, gateway = (statistics.median(samples[call, way]) for way in ("python", "gateway"))
        slowest = statistics.quantiles(samples[call, "gateway"], n=20)[-1]
        rows[call] = {"python": python, "gateway": gateway, "added": gateway - python, "gateway_p95": slowest}
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print("| Call | Python API, ms | Gateway, ms | Added, ms | Gateway p95, ms |\n|---|---|---|---|---|")
        for call, row in rows.items():
            print(f"| {call} | " + " | ".join(f"{value:.1f}" for value in row.values()) + " |")
    return int(any(row["added"] >= LIMIT_MS for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
