"""Write a tool as the Python client does."""

from collections.abc import Callable
from dataclasses import dataclass

from perdure.activities.registry import Compiled
from perdure.activities.tools.http.tool import HttpTool
from perdure.activities.tools.mcp.toolset import McpServer
from perdure.activities.tools.network.credentials import REFERENCE, secret_parts
from perdure.activities.tools.python.tool import FunctionTool
from perdure.adapters.conductor import tasks
from perdure.adapters.conductor.read.tools import CLIENT_MAX_TOOLS, REQUEST_SCHEMA
from perdure.adapters.conductor.schema import present
from perdure.adapters.conductor.write.hints import as_client_describes, schema_of
from perdure.adapters.conductor.write.rules import NotCarried, number, write_guardrail
from perdure.core import limits
from perdure.core.base import JsonObject
from perdure.core.call_log import MASK
from perdure.core.definitions import AgentDef, FunctionDef, ModelDef, ToolDef
from perdure.core.remote_tools import HttpSpec, McpSpec, RemoteSpec
from perdure.core.turns import as_peer

_USUAL_TIMEOUT = {"http": HttpSpec(url="").function("").timeout_seconds, "remote": tasks.TIMEOUT_SECONDS}


@dataclass(frozen=True)
class ToolWriter:
    """Writes the ToolConfig of each tool of a compiled agent."""

    compiled: Compiled
    write_agent: Callable[[AgentDef], JsonObject]
    model_name: Callable[[ModelDef], str]
    full_schemas: bool
    with_credentials: bool
    """Whether to write out credentials that the user wrote literally in a header or a URL."""

    def write(self, tool: ToolDef) -> JsonObject:
        behind = tool.function and self.compiled.behind(tool.function)
        expiring = behind if isinstance(behind, McpServer) else tool
        if expiring.approval_timeout_seconds and not tool.asks_person:
            raise NotCarried(f"`approval_timeout_seconds` of tool {tool.name!r}")
        common = {"name": tool.name, "description": tool.description, "inputSchema": tool.input_schema}
        common |= present(
            approvalRequired=tool.approval_required,
            maxCalls=tool.max_calls,
            guardrails=self._guardrails(tool),
        )
        if tool.function:
            return common | self._function(tool, tool.function)
        if tool.agent:
            return common | self._agent(tool, tool.agent)
        limit = tool.approval_timeout_seconds
        return common | present(toolType="human", timeoutSeconds=limit and number(limit))

    def _guardrails(self, tool: ToolDef) -> list[JsonObject]:
        """A tool's guardrails, keeping the user's `position`. A server checks the arguments either way."""
        given = getattr(tool.function and self.compiled.behind(tool.function), "guardrails", ())
        written = (
            [getattr(rail, "definition", None) for rail in given] if isinstance(given, list | tuple) else []
        )
        outputs = {rail.name for rail in written if getattr(rail, "position", "") == "output" and rail}
        return [
            write_guardrail(
                rail,
                "output" if rail.name in outputs or rail.on_fail == "human" else "input",
                self.model_name,
            )
            for rail in tool.guardrails
        ]

    def _agent(self, tool: ToolDef, agent: AgentDef) -> JsonObject:
        made_up = (as_peer(agent).description, f"Ask the agent {agent.name}.")
        is_usual = tool.input_schema.get("properties", {}).keys() == {"request"}
        return {
            "description": f"Invoke the {agent.name} agent"
            if tool.description in made_up
            else tool.description,
            "inputSchema": REQUEST_SCHEMA if is_usual else tool.input_schema,
            "toolType": "agent_tool",
            "config": present(agentConfig=self.write_agent(agent), retryCount=tool.reruns or None)
            | ({"optional": False} if tool.is_vital else {}),
        }

    def _function(self, tool: ToolDef, function: FunctionDef) -> JsonObject:
        behind = self.compiled.behind(function)
        if getattr(behind, "declared_effect", None) == "once":
            raise NotCarried(f'effect="once" of tool {tool.name!r}, since Conductor runs a lost task again')
        if function.task_queue and function.kind != "remote":
            raise NotCarried(f"`task_queue` of tool {tool.name!r}")
        if getattr(behind, "lookup", None):
            raise NotCarried(f"a function as `headers` of tool {tool.name!r}", "Write ${NAME} in a dict.")
        if isinstance(behind, FunctionTool | HttpTool | McpServer) and callable(behind.gate):
            raise NotCarried(f"a function as `approval_required` of tool {tool.name!r}", "Use True.")
        usual = _USUAL_TIMEOUT.get(function.kind, FunctionDef(name="").timeout_seconds)
        limit = present(timeoutSeconds=function.timeout_seconds != usual and number(function.timeout_seconds))
        kinds = {"http": self._http, "mcp": self._mcp, "remote": self._remote}
        return kinds.get(function.kind, self._python)(tool, function) | limit

    def _python(self, tool: ToolDef, function: FunctionDef) -> JsonObject:
        behind = self.compiled.behind(function)
        if not isinstance(behind, FunctionTool):
            return {"toolType": "worker"}
        fields = present(toolType="worker", outputSchema=schema_of(behind.signature.returns))
        if self.full_schemas:
            return fields
        description, schema = as_client_describes(behind)
        return fields | {"description": description, "inputSchema": schema}

    def _remote(self, tool: ToolDef, function: FunctionDef) -> JsonObject:
        settings = function.config
        return present(
            toolType="worker",
            outputSchema=settings.get("output_schema"),
            stateful=settings.get("stateful"),
            retryCount=function.retries != tasks.RETRIES and function.retries,
            retryDelaySeconds=settings.get("retry_delay_seconds"),
            retryPolicy=settings.get("retry_policy"),
            config=present(credentials=settings.get("credentials")),
        )

    def _http(self, tool: ToolDef, function: FunctionDef) -> JsonObject:
        spec = HttpSpec.model_validate(function.config)
        if isinstance(behind := self.compiled.behind(function), HttpTool):
            self._may_reveal(tool, spec.url, behind.headers)
            spec = spec.replace(url=behind.url, headers=behind.headers, held_headers=())
        _refuse_unwritable(tool, spec, spec.url, ("arguments_in", "query_arguments", "body_argument"))
        config = {
            "url": spec.url,
            "method": spec.method,
            "headers": spec.headers,
            "accept": list(spec.accept),
            "contentType": spec.content_type,
        }
        return {
            "inputSchema": tool.input_schema or {"type": "object", "properties": {}},
            "toolType": "http",
            "config": config | _credentials(spec.url, spec),
        }

    def _mcp(self, tool: ToolDef, function: FunctionDef) -> JsonObject:
        spec = McpSpec.model_validate(function.config)
        if isinstance(behind := self.compiled.behind(function), McpServer):
            self._may_reveal(tool, spec.server_url, behind.headers)
            spec = spec.replace(server_url=behind.server_url or "", headers=behind.headers, held_headers=())
        if not spec.server_url:
            raise NotCarried(f"the `command` of MCP server {tool.name!r}", "Serve it over HTTP.")
        if spec.approval_required and not isinstance(spec.approval_required, bool):
            raise NotCarried(f"names in `approval_required` of MCP server {tool.name!r}", "Use True.")
        _refuse_unwritable(tool, spec, spec.server_url, ("exclude",))
        config = present(
            server_url=spec.server_url,
            headers=spec.headers,
            max_tools=CLIENT_MAX_TOOLS if spec.max_tools == limits.MAX_TOOLS else spec.max_tools,
        )
        config |= {} if spec.tool_names is None else {"tool_names": list(spec.tool_names)}
        return present(
            description=tool.description or f"MCP tools from {spec.server_url}",
            toolType="mcp",
            approvalRequired=spec.approval_required is True,
            config=config | _credentials(spec.server_url, spec),
        )

    def _may_reveal(self, tool: ToolDef, public_url: str, headers: dict[str, str]) -> None:
        """Raise `NotCarried` if the tool holds a literal credential and those must not be written."""
        if not self.with_credentials and (
            MASK in public_url or any(any(secret_parts(*header)) for header in headers.items())
        ):
            raise NotCarried(f"the literal credential of tool {tool.name!r}", "Write ${NAME} in its place.")


def _refuse_unwritable(tool: ToolDef, spec: RemoteSpec, url: str, fields: tuple[str, ...]) -> None:
    if spec.held_headers or MASK in url:
        raise NotCarried(
            f"the `headers` or `url` of tool {tool.name!r}, which only its worker holds",
            "Pass the Agent itself.",
        )
    for field in fields:
        if getattr(spec, field):
            raise NotCarried(f"`{field}` of tool {tool.name!r}")


def _credentials(url: str, spec: RemoteSpec) -> JsonObject:
    names = (name for text in (url, *spec.headers.values()) for name in REFERENCE.findall(text))
    return present(credentials=list(dict.fromkeys(names)))
