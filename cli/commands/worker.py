"""`perdure worker`: serve agents until told to stop."""

import logging
import os
import signal
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from perdure.cli.exits import ExitCode
from perdure.cli.health import serving_health
from perdure.cli.loader import load_agents, load_services, naming
from perdure.cli.options import Services, TaskQueue, Tools
from perdure.cli.terminal import output
from perdure.cli.terminal.logs import log_as_worker
from perdure.sdk.client.internals import connection_of, run_on

if TYPE_CHECKING:
    from perdure.worker.pool import WorkerPool

_ANSWER_SECONDS = 5

_log = logging.getLogger("perdure.worker")


def worker(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="MODULE[:AGENT]",
            help="Modules, .py files, and YAML or JSON agent files. Without :AGENT, all their agents.",
        ),
    ],
    tools: Tools = None,
    task_queue: TaskQueue = None,
    only_queue: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Poll only this queue, such as a tool's own.")
    ] = None,
    services: Services = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(case_sensitive=False, help="What to log.")
    ] = "info",
    health_address: Annotated[
        str | None,
        typer.Option(
            metavar="[IP:]PORT", envvar="PERDURE_HEALTH_ADDRESS", help="Answer health checks at /health here."
        ),
    ] = None,
) -> None:
    """Serve agents: work on their runs, wherever they began.

    On SIGTERM or Ctrl-C it takes no more work and waits for running tools. A second Ctrl-C ends it at once.
    """
    from perdure.sdk.client.sync import AgentRuntime

    serving: list[WorkerPool] = []
    with ExitStack() as stack:
        stack.enter_context(serving_health(health_address, lambda: _problem(*serving)))
        agents = load_agents(targets, tools)
        log_as_worker(log_level.upper())
        runtime = stack.enter_context(AgentRuntime(task_queue=task_queue, services=load_services(services)))
        connection = connection_of(runtime)
        with suppress(KeyboardInterrupt):
            drain_on_signals(connection.settings.drain_seconds)
            with naming(*targets):
                queues = runtime.register(*agents, only_queues=only_queue or ())
            if not (pool := run_on(runtime, connection.workers())).queues:
                return _log.info(
                    "%s can now be run by name. The worker on %s has the tools and does the work.",
                    ", ".join(agent.name for agent in agents),
                    ", ".join(queues),
                )
            serving.append(pool)
            temporal = run_on(runtime, connection.connect())
            _log.info(
                "Serving %s on %s, with %s at %s.",
                ", ".join(agent.name for agent in agents),
                ", ".join(only_queue or queues),
                "the embedded Temporal" if temporal.embedded else "Temporal",
                temporal.address,
            )
            runtime.serve()
    _log.info("Stopped. Open runs go on under the next worker.")


def _problem(pool: "WorkerPool | None" = None) -> str:
    """Why the worker is not healthy, or an empty string. `pool` is None until every agent is served."""
    import asyncio

    if pool is None:
        return "The worker is starting."
    try:
        is_healthy = asyncio.run(asyncio.wait_for(pool.is_healthy(), _ANSWER_SECONDS))
    except TimeoutError:
        return f"The worker's event loop has not answered for {_ANSWER_SECONDS} s."
    return "" if is_healthy and not pool.failed.done() else "The worker has stopped polling."


def drain_on_signals(seconds: float) -> None:
    """Make the first SIGTERM or Ctrl-C a `KeyboardInterrupt`, and let a later Ctrl-C end the process."""

    def drain(*_: object) -> None:
        # A supervisor and the wrapper that it started may each send SIGTERM, so ignore a second one.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.signal(signal.SIGINT, abandon)
        _log.info("Stopping: running tools get up to %g s. Ctrl-C ends the worker at once.", seconds)
        raise KeyboardInterrupt

    def abandon(*_: object) -> None:
        output.note("Ended without waiting for running tools.")
        os._exit(ExitCode.INTERRUPTED)

    signal.signal(signal.SIGTERM, drain)
    signal.signal(signal.SIGINT, drain)
