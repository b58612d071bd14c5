"""The checks of `perdure doctor`. One that fails does not keep the others from running."""

import asyncio
import difflib
import os
import platform
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from temporalio.api.workflowservice.v1 import GetSystemInfoRequest

from perdure.activities.providers.endpoint import Endpoint, close_clients
from perdure.activities.redaction import scrub_error
from perdure.cli.commands.agents import served_agents
from perdure.cli.connect import has_server, is_polled, resolved
from perdure.cli.loader import load_target, naming
from perdure.cli.terminal import output
from perdure.core.base import tidy
from perdure.core.errors import PerdureError
from perdure.core.messages import user
from perdure.core.model import ModelFailure, ModelRequest, RequestConfig
from perdure.sdk.client.internals import connection_of, run_on
from perdure.sdk.client.sync import AgentRuntime
from perdure.sdk.compiler import ToolByName, compile_agent
from perdure.sdk.history.reader import HistoryReader
from perdure.worker.settings import Settings

_EXTRAS = {
    "gateway": "fastapi",
    "mcp": "mcp",
    "otel": "opentelemetry",
    "encryption": "cryptography",
    "s3": "boto3",
    "redis": "redis",
}
_OPEN_RUNS = 500
_CALL_SECONDS = 60


@dataclass(frozen=True)
class Finding:
    """One line of the report of `perdure doctor`."""

    check: str
    result: Literal["ok", "warn", "fail"]
    detail: str


def examine(
    env_file: Path | None, target: str | None, tools: Sequence[str] | None, *, call_model: bool
) -> Iterator[Finding]:
    """Run every check, yielding findings as they come. A `PerdureError` becomes a failed finding."""
    for check, findings in (
        ("install", _install()),
        ("settings", _settings(env_file)),
        ("temporal", _temporal()),
        ("agent", _agent(target, tools, call_model) if target else _default_model(call_model)),
    ):
        try:
            yield from findings
        except PerdureError as error:
            yield Finding(check, "fail", scrub_error(str(error)))


def _install() -> Iterator[Finding]:
    extras = ", ".join(name for name, module in _EXTRAS.items() if find_spec(module)) or "none"
    versions = ", ".join(f"{name} {version(name)}" for name in ("perdure", "temporalio"))
    yield Finding("install", "ok", f"{versions}, Python {platform.python_version()}. Extras: {extras}.")


def _settings(env_file: Path | None) -> Iterator[Finding]:
    known = [name.upper() for name in Settings.model_fields]
    for variable in sorted(os.environ):
        name = variable.upper().removeprefix("PERDURE_")
        near = difflib.get_close_matches(name, known, 1, 0.8) if variable.startswith("PERDURE_") else []
        if near and name not in known:
            yield Finding("settings", "warn", f"{variable} has no effect. Did you mean PERDURE_{near[0]}?")
    encryption = "on" if Settings().encryption_keys else "off"
    source = f"the environment and {env_file}" if env_file else "the environment; there is no .env"
    yield Finding("settings", "ok", f"Read from {source}. Encryption is {encryption}.")


def _temporal() -> Iterator[Finding]:
    with ExitStack() as held:
        # If nothing has run here yet, start the server in a temporary folder, so that no state is left.
        trial = (
            None
            if has_server()
            else held.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        runtime = held.enter_context(AgentRuntime(worker=False, home=trial))
        connection, home = run_on(runtime, connection_of(runtime).connect()), Settings().home
        client = connection.client
        system = run_on(
            runtime,
            HistoryReader(client).ask("", client.workflow_service.get_system_info, GetSystemInfoRequest()),
        )
        server = f"Server {system.server_version}".strip()
        if trial:
            yield Finding("temporal", "ok", f"The embedded {server} starts. It will keep its runs in {home}.")
        else:
            where = f"Embedded {server} in {home}" if connection.embedded else server
            ui = f" Its UI is at {connection.ui_url}" if connection.ui_url else ""
            yield Finding(
                "temporal", "ok", f"{where}, at {connection.address}, namespace {client.namespace}.{ui}"
            )
        if not connection.indexed:
            yield Finding(
                "temporal",
                "warn",
                "The namespace lacks the Bool search attribute PerdureWaiting, so listing approvals "
                "reads every open run. Add it with `temporal operator search-attribute create`.",
            )
        if not trial or connection.settings.payload_store:
            try:
                run_on(runtime, connection.blobs.check())
                yield Finding("store", "ok", f"{connection.blobs.location} can be written and read.")
            except PerdureError as error:
                yield Finding("store", "fail", str(error))
        if connection.token_relay:
            problem = run_on(runtime, connection.token_relay.problem())
            detail = f"PERDURE_STREAM_URL fails, so text goes through Temporal: {problem}"
            yield (
                Finding("stream", "warn", detail)
                if problem
                else Finding("stream", "ok", "Its server answers.")
            )
        yield from _workers(runtime)


def _workers(runtime: AgentRuntime) -> Iterator[Finding]:
    up = ", ".join(agent["name"] for agent in served_agents(runtime) if agent["has_worker"])
    none = "None is up. `perdure run` and a script's runtime bring their own."
    yield Finding("workers", "ok", f"Serving {up}." if up else none)
    queues = Counter(run.task_queue for run in runtime.runs(status="running", limit=_OPEN_RUNS))
    for queue, runs in queues.items():
        if not is_polled(runtime, queue):
            advice = "Start `perdure worker`, or end them with `perdure cancel`."
            yield Finding(
                "workers", "warn", f"{queue} has {output.count(runs, 'open run')} and no worker. {advice}"
            )


def _default_model(call_model: bool) -> Iterator[Finding]:
    if name := tidy(os.environ.get("AGENT_LLM_MODEL", "")):
        yield _model(name, None, call_model)
    else:
        yield Finding("model", "ok", "AGENT_LLM_MODEL is not set, so each agent must name its own.")


def _agent(target: str, tools: Sequence[str] | None, call_model: bool) -> Iterator[Finding]:
    agent = load_target(target, tools)
    with naming(target):
        definition = resolved(agent)
    parts = list(definition.walk())
    sizes = output.count(len(parts), "agent"), output.count(sum(len(part.tools) for part in parts), "tool")
    yield Finding("agent", "ok", f"{definition.name} is valid: {', '.join(sizes)}.")
    if isinstance(agent, str):
        return  # Its keys are on its worker.
    try:
        held = [runnable for _, runnable in compile_agent(agent).runnables.values()]
    except ToolByName:
        return
    for name in dict.fromkeys(model.name for part in parts for model in part.models if not model.function):
        yield _model(name, None, call_model)
    yield from (_model(each.name, each, call_model) for each in held if isinstance(each, Endpoint))


def _model(name: str, endpoint: Endpoint | None, call_model: bool) -> Finding:
    try:
        (endpoint := endpoint or Endpoint(name)).check()
        if not call_model:
            return Finding("model", "ok", f"{name} has its settings. To send it a request, add --call-model.")
        asyncio.run(_call(endpoint))
    except (PerdureError, ModelFailure, TimeoutError) as error:
        return Finding(
            "model", "fail", scrub_error(str(error)) or f"{name} gave no answer in {_CALL_SECONDS} s."
        )
    return Finding("model", "ok", f"{name} answers.")


async def _call(endpoint: Endpoint) -> None:
    try:
        async with asyncio.timeout(_CALL_SECONDS):
            await endpoint.complete(ModelRequest(RequestConfig(), [user("Reply with OK.")]), lambda _: None)
    finally:
        await close_clients()
