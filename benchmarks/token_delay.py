"""Measure how long a token takes from the model to a viewer: python benchmarks/token_delay.py

Each token is the time at which the model wrote it. The viewer is in the worker's process, and
then in another. Both use a Temporal server of their own, in a temporary folder.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from perdure import Agent, AgentRuntime, Message
from perdure.core.model import ModelReply, ModelRequest


class Clock:
    """A model whose prompt says how many tokens to write, and how many a second."""

    name = "benchmark/clock"

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelReply:
        tokens, rate = map(int, request.messages[-1].content.split())
        text = ""
        for _ in range(tokens):
            await asyncio.sleep(1 / rate)
            text += (token := f"{time.time():.6f} ")
            on_text(token)
        return ModelReply(message=Message(role="assistant", content=text))


agent = Agent("clock", Clock())


def measure(label: str, runtime: AgentRuntime, options: argparse.Namespace) -> None:
    runtime.run(agent, "1 1000")  # Until the worker is up.
    delays: list[float] = []
    firsts: list[float] = []
    for _ in range(options.runs):
        run = [
            1000 * (time.time() - float(token))
            for event in runtime.stream(agent, f"{options.tokens} {options.rate}")
            if event.type == "text_delta"
            for token in event.content.split()
        ]
        if len(run) != options.tokens:
            sys.exit(f"{len(run)} of {options.tokens} tokens arrived.")
        delays += run
        firsts.append(run[0])
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    figures = (cuts[49], cuts[94], cuts[98], max(delays), statistics.median(firsts))
    print(f"{label:<18}" + "".join(f"{figure:>9.1f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=200, help="in each run")
    parser.add_argument("--rate", type=int, default=100, help="tokens a second")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return AgentRuntime().serve(agent)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "PERDURE_"))]:
            if name != "PERDURE_TEMPORAL_BIN":
                del os.environ[name]
        os.environ.update(PERDURE_HOME=home, TEMPORAL_CONFIG_FILE=os.path.join(home, "none.toml"))
        print(
            f"{'Delay in ms':<18}"
            + "".join(f"{name:>9}" for name in ("median", "p95", "p99", "max", "first"))
        )
        with AgentRuntime(worker=False) as client:
            client.runs()  # Holds the server between the two measurements.
            with AgentRuntime() as runtime:
                measure("in process", runtime, options)
            with subprocess.Popen([sys.executable, __file__, "--serve"]) as worker:
                try:
                    measure("across processes", client, options)
                finally:
                    worker.terminate()


if __name__ == "__main__":
    main()
