"""`perdure gateway`: serve the HTTP API and the console until told to stop."""

from contextlib import AsyncExitStack, suppress
from typing import Annotated

import typer

from perdure.cli.commands.worker import drain_on_signals
from perdure.cli.loader import load_agents, load_services, naming
from perdure.cli.options import Services, Tools
from perdure.cli.terminal import output
from perdure.cli.terminal.logs import log_as_worker
from perdure.core.errors import ConfigurationError, how_to_install
from perdure.sdk.client.internals import async_runtime, connection_of, run_on


def gateway(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODULE[:AGENT]]...", help="Agents to serve too, as `perdure worker` does."),
    ] = None,
    port: Annotated[int | None, typer.Option(help="8080 by default. 0 takes a free one.")] = None,
    host: Annotated[
        str | None, typer.Option(help="127.0.0.1 by default. Any address but loopback needs credentials.")
    ] = None,
    tools: Tools = None,
    services: Services = None,
) -> None:
    """Serve the HTTP API and the web console.

    Agentspan and Conductor clients work against it unmodified. It runs its own worker.
    Credentials and other settings are PERDURE_GATEWAY_* variables: see docs/gateway.md.
    """
    try:
        from perdure.gateway.server import serving
    except ModuleNotFoundError as error:
        raise ConfigurationError(f"The gateway needs {error.name}. {how_to_install('gateway')}") from None
    from perdure.gateway.settings import GatewaySettings
    from perdure.sdk.client.sync import AgentRuntime

    settings = GatewaySettings(host=host, port=port)
    agents = load_agents(targets, tools) if targets else []
    log_as_worker("INFO")
    with AgentRuntime(services=load_services(services)) as runtime, suppress(KeyboardInterrupt):
        connection, opened = connection_of(runtime), AsyncExitStack()
        drain_on_signals(connection.settings.drain_seconds)
        try:
            with naming(*targets or ()):
                runtime.register(*agents)
            url = run_on(runtime, opened.enter_async_context(serving(async_runtime(runtime), settings)))
            output.say(f"Gateway at {url}")
            output.note(f"Clients: CONDUCTOR_SERVER_URL={url}/api    Console: {url}/    API: {url}/docs")
            raise run_on(runtime, connection.workers()).failed.result()
        finally:
            run_on(runtime, opened.aclose())
