"""The plugin that brings agents into a user's own Temporal worker."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, Unpack

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import ApplicationError
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from perdure.core import names
from perdure.core.errors import AgentNotFoundError, ConfigurationError, DefinitionError
from perdure.sdk.client.internals import connection_of
from perdure.sdk.client.runtime import AsyncAgentRuntime
from perdure.sdk.client.start import prepare_run
from perdure.sdk.parts.base import BaseAgent
from perdure.sdk.temporal.run_agent import as_raw
from perdure.worker.converter import keyring
from perdure.worker.encryption import EncryptionCodec
from perdure.worker.settings import Settings, SettingsOptions
from perdure.worker.user_client import reading_agents

_MAX_INPUT_BYTES = 1_900_000
"""The input passes through the user's history, where Temporal allows a payload 2 MiB."""


def encryption_codec(encryption_keys: str | None = None) -> PayloadCodec:
    """Return Perdure's AES-GCM payload codec, for a data converter of your own.

    The keys default to `PERDURE_ENCRYPTION_KEYS`. Without any, this raises `ConfigurationError`.
    """
    if not (keys := keyring(Settings(encryption_keys=encryption_keys))):
        raise ConfigurationError("There is no key to encrypt with. Set PERDURE_ENCRYPTION_KEYS.")
    return EncryptionCodec(keys)


class PerdurePlugin(SimplePlugin):
    """A Temporal plugin that lets your own workflows call `run_agent`.

    Pass it to `Client.connect(plugins=...)`, or to a `Replayer`. While any worker of that client runs,
    the plugin also serves `agents`, on their own task queues. The arguments are those of
    `AsyncAgentRuntime`.
    """

    def __init__(
        self,
        *agents: BaseAgent[Any],
        task_queue: str | None = None,
        services: object = None,
        **settings: Unpack[SettingsOptions],
    ) -> None:
        super().__init__("perdure", data_converter=self._converter, workflow_runner=_passing_perdure_through)
        for agent in agents:
            if not isinstance(agent, BaseAgent):
                raise DefinitionError(f"PerdurePlugin takes agents, one to an argument, not {agent!r}.")
        self._agents = {agent.name: agent for agent in agents}
        if len(self._agents) < len(set(agents)):
            raise DefinitionError(
                "Two of PerdurePlugin's agents have one name, so run_agent() cannot choose."
            )
        self._task_queue, self._settings = task_queue, Settings(**settings)
        self._options: dict[str, Any] = dict(
            settings, task_queue=task_queue, services=services, worker=bool(agents)
        )
        self._runtimes: dict[Client, tuple[AsyncAgentRuntime, int]] = {}
        """Each client's runtime, with the number of running workers that use it."""

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        """Add the local activity that `run_agent` needs. Temporal calls this when it creates a worker."""
        client = config["client"]
        if not any(isinstance(plugin, PerdurePlugin) for plugin in client.config()["plugins"]):
            raise ConfigurationError(
                "Give PerdurePlugin to Client.connect(plugins=[...]), not to the Worker: the client has to "
                "read agents' results, and its workers inherit its plugins."
            )
        if config["task_queue"] == self._task_queue:
            raise ConfigurationError(
                f"Agents need a task queue apart from your worker's, {self._task_queue!r}."
            )

        @activity.defn(name=names.PREPARE_ACTIVITY)
        async def prepare(request: RawValue) -> RawValue:
            return await self._prepare(self._runtimes[client][0], json.loads(request.payload.data))

        config["activities"] = [*config.get("activities", ()), prepare]
        if allowed := config.get("plugin_shutdown_timeout"):
            config["plugin_shutdown_timeout"] = allowed + timedelta(seconds=self._settings.drain_seconds)
        return super().configure_worker(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Serve the agents for as long as the worker runs. Temporal calls this when it runs a worker."""
        client = worker.client
        runtime, users = self._runtimes.get(client) or (AsyncAgentRuntime(client=client, **self._options), 0)
        self._runtimes[client] = (runtime, users + 1)
        try:
            try:
                await runtime.register(*self._agents.values())
            except BaseException:
                # A worker that never ran never reports that it has stopped, and `async with` would hang.
                await asyncio.gather(worker.shutdown(), next(worker), return_exceptions=True)
                raise
            await next(worker)
        finally:
            if (users := self._runtimes.pop(client)[1]) > 1:
                self._runtimes[client] = (runtime, users - 1)
            else:
                await runtime.shutdown()

    def _converter(self, theirs: DataConverter | None) -> DataConverter:
        return reading_agents(theirs or DataConverter.default, self._settings)

    async def _prepare(self, runtime: AsyncAgentRuntime, request: dict[str, Any]) -> RawValue:
        name = request["agent"]
        try:
            ready = await prepare_run(
                connection_of(runtime),
                self._agents.get(name, name),
                request["prompt"],
                request["options"],
                stream=request["stream"],
            )
            if len(given := ready.input.encoded()) > _MAX_INPUT_BYTES:
                raise DefinitionError(
                    f"Agent {name!r} and its prompt come to {len(given):,} bytes, and a workflow can pass on "
                    f"{_MAX_INPUT_BYTES:,}. Let a tool read the data instead."
                )
        except (DefinitionError, AgentNotFoundError) as error:
            raise ApplicationError(str(error), type=type(error).__name__, non_retryable=True) from None
        start = {"input": json.loads(given), "label": json.loads(ready.label.encoded())}
        return as_raw({"id": ready.workflow_id, "queue": ready.placed.queue, **start})


def _passing_perdure_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("perdure"))
