"""Turn a ToolConfig into a tool definition, refusing tools that a client may not submit."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

from perdure.activities.tools.network.credentials import REFERENCE
from perdure.activities.tools.outbound import OutboundPolicy
from perdure.activities.tools.schemas import schema_checker
from perdure.adapters.conductor import schema
from perdure.adapters.conductor.read.rules import read_guardrails
from perdure.adapters.conductor.schema import AgentConfig, FieldError, ToolConfig, at
from perdure.adapters.conductor.tasks import client_function
from perdure.core import limits
from perdure.core.base import Json, JsonObject
from perdure.core.definitions import AgentDef, FunctionDef, ToolDef
from perdure.core.json_values import too_deep
from perdure.core.remote_tools import HttpSpec, McpSpec

REQUEST_SCHEMA = {
    "type": "object",
    "properties": {
        "request": {"type": "string", "description": "The request or question to send to this agent."}
    },
    "required": ["request"],
}

CLIENT_MAX_TOOLS = 64
"""The `max_tools` that clients send by default. It is read as unset, so that larger MCP servers work."""

_INSTEAD = {
    "cli": "a submitted definition cannot start a command. Run it in a worker tool of your own.",
    "api": "OpenAPI tools are not supported. Declare each operation as an http tool.",
}
_CACHED_SCHEMA_CHARS = 20_000


@dataclass(frozen=True)
class ToolReader:
    """Reads the tools of one agent."""

    owner: AgentConfig
    read_agent: Callable[[Json, str], AgentDef]
    policy: OutboundPolicy | None

    def read(self, config: ToolConfig) -> ToolDef:
        readers = {
            "worker": self._worker,
            "http": self._http,
            "mcp": self._mcp,
            "agent_tool": self._agent,
            "human": self._person,
        }
        if config.tool_type not in readers:
            unknown = f"{config.tool_type[:40]!r} is not supported. The types are {', '.join(readers)}."
            raise config.fault("tool_type", _INSTEAD.get(config.tool_type, unknown))
        check_schema(config.input_schema, config.path_of("input_schema"))
        tool = ToolDef(
            name=config.name,
            description=config.description,
            input_schema=config.input_schema,
            approval_required=config.approval_required,
            guardrails=read_guardrails(config),
            max_calls=config.max_calls,
        )
        return readers[config.tool_type](config, tool)

    def _worker(self, config: ToolConfig, tool: ToolDef) -> ToolDef:
        settings = schema.ClientToolSettings.read(config.config, config.path_of("config"))
        function = client_function(
            config.name,
            "tool",
            credentials=settings.credentials or self.owner.credentials,
            stateful=config.stateful or self.owner.stateful,
            output_schema=config.output_schema,
            retry_delay_seconds=config.retry_delay_seconds,
            retry_policy=config.retry_policy,
        )
        # Conductor gives a turn's tasks to a client all at once.
        return tool.replace(function=_with_overrides(function, config), concurrent=True)

    def _http(self, config: ToolConfig, tool: ToolDef) -> ToolDef:
        settings = schema.HttpSettings.read(config.config, config.path_of("config"))
        spec = HttpSpec(
            url=settings.url,
            method=settings.method.strip().upper(),
            headers=settings.headers,
            accept=tuple(settings.accept),
            content_type=settings.content_type,
            input_schema=config.input_schema,
        )
        return tool.replace(
            function=self._permitted(
                _with_overrides(spec.function(config.name, retries=config.retry_count or 0), config), settings
            )
        )

    def _mcp(self, config: ToolConfig, tool: ToolDef) -> ToolDef:
        settings = schema.McpSettings.read(config.config, config.path_of("config"))
        if config.max_calls is not None:
            raise config.fault("max_calls", "cannot be counted over the tools of an MCP server.")
        most = settings.max_tools or CLIENT_MAX_TOOLS
        spec = McpSpec(
            server_url=settings.needed("server_url"),
            headers=settings.headers,
            tool_names=tuple(settings.tool_names) if settings.tool_names else None,
            approval_required=config.approval_required,
            max_tools=limits.MAX_TOOLS if most == CLIENT_MAX_TOOLS else most,
        )
        function = self._permitted(
            _with_overrides(spec.function(config.name, retries=config.retry_count or 0), config), settings
        )
        return tool.replace(function=function, input_schema={}, approval_required=False)

    def _agent(self, config: ToolConfig, tool: ToolDef) -> ToolDef:
        settings = schema.AgentToolSettings.read(config.config, config.path_of("config"))
        agent = self.read_agent(settings.agent_config, settings.path_of("agent_config"))
        if config.timeout_seconds:
            limit = min(config.timeout_seconds, agent.timeout_seconds or config.timeout_seconds)
            agent = agent.replace(timeout_seconds=limit)
        return tool.replace(
            agent=agent,
            input_schema=config.input_schema or REQUEST_SCHEMA,
            reruns=settings.retry_count,
            is_vital=not settings.optional,
        )

    def _person(self, config: ToolConfig, tool: ToolDef) -> ToolDef:
        schema.WorkerSettings.read(config.config, config.path_of("config"))
        return tool.replace(asks_person=True, approval_timeout_seconds=config.timeout_seconds or None)

    def _permitted(self, function: FunctionDef, settings: schema.Part) -> FunctionDef:
        # Without a policy, accept any secret reference here. The worker that builds the tool checks it.
        policy = self.policy or OutboundPolicy(REFERENCE.findall(json.dumps(function.config)))
        with at(settings.path):
            policy.check(function)
        return function


def _with_overrides(function: FunctionDef, config: ToolConfig) -> FunctionDef:
    """The function with the timeout and retry count that the config sets, if any."""
    return function.replace(
        timeout_seconds=config.timeout_seconds or function.timeout_seconds,
        retries=function.retries if config.retry_count is None else config.retry_count,
    )


def check_schema(json_schema: JsonObject, path: str) -> None:
    """Raise `FieldError` if a JSON Schema is invalid or too deeply nested."""
    if too_deep(json_schema):
        raise FieldError(path, f"is nested more than {limits.MAX_JSON_DEPTH} levels deep.")
    text = json.dumps(json_schema)
    with at(path):
        (_check_once if len(text) <= _CACHED_SCHEMA_CHARS else _check_once.__wrapped__)(text)


@functools.lru_cache(maxsize=limits.MAX_TOOLS)
def _check_once(text: str) -> None:
    """Cached, since clients resend the same schemas with every start and a check takes milliseconds."""
    schema_checker(json.loads(text), "it")
