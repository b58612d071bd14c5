"""An MCP server as a toolset. The worker's settings decide which tools run and which need approval."""

import asyncio
import functools
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from perdure.activities import redaction
from perdure.activities.tools.function import (
    AnyGuardrail,
    Function,
    InvalidArguments,
    ToolContext,
    ToolError,
    Toolset,
)
from perdure.activities.tools.mcp.command import Command
from perdure.activities.tools.network import credentials, options
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.connections import Connections, import_off_loop, own_deadline
from perdure.activities.tools.network.lookups import Lookup
from perdure.activities.tools.network.url_template import UrlTemplate
from perdure.activities.tools.python.approval_predicate import ApprovalPredicate
from perdure.activities.tools.python.holdings import with_function
from perdure.activities.tools.schemas import schema_checker
from perdure.core.base import Json, JsonObject
from perdure.core.definitions import Effect, ToolDef
from perdure.core.errors import DefinitionError, how_to_install
from perdure.core.limits import MAX_TOOLS
from perdure.core.problems import checking
from perdure.core.remote_tools import McpSpec
from perdure.core.validation import duration_faults

if TYPE_CHECKING:
    from mcp import types

    from perdure.activities.tools.mcp.client import Operation

MEMBER_KEYS = ("tool", "input_schema", "as_task")
"""What a listed tool's config adds to its server's."""
DEFAULT_NAME = "mcp_tools"
_INSTRUCTION_CHARS = 20_000
_SESSIONS = 100
"""The most sessions kept with a server whose headers differ from run to run."""


class McpServer(Toolset):
    """What `mcp_tool` returns. A call's config picks one of its tools, and can change nothing else."""

    def __init__(
        self,
        name: str,
        spec: McpSpec,
        *,
        description: str | None = None,
        command: Command | None = None,
        effect: Effect | None = None,
        concurrent: bool = False,
        lookup: Lookup | None = None,
        timeout_seconds: float = 120,
        task_queue: str | None = None,
        guardrails: Sequence[AnyGuardrail] = (),
        allowed_hosts: HostPatterns | None = None,
        gate: Callable[..., Any] | None = None,
        approval_timeout_seconds: float | None = None,
    ) -> None:
        """Pass `allowed_hosts` for a server from a submitted definition. Every connection is then checked."""
        self.name, self.description, self.guardrails = name, description, guardrails
        self.server_url, self.headers = spec.server_url or None, spec.headers
        self._spec, self._concurrent = spec, concurrent
        self.lookup, self.declared_effect = lookup, effect
        self.connections: Connections[Any] = Connections(_SESSIONS if lookup else 1)
        self._allowed_hosts = allowed_hosts
        self._owner = f"MCP server {name!r}"

        for fault in duration_faults("approval_timeout_seconds", approval_timeout_seconds):
            raise DefinitionError(f"{self._owner}: {fault}")
        self.gate, self.approval_timeout_seconds = gate, approval_timeout_seconds
        self._gate = ApprovalPredicate(gate, self._owner) if gate else None

        self._source: Command | UrlTemplate
        if command:
            self._source, origin, place = command, command.identity, command.program_name
            public = spec.replace(on_worker=True)
            for value in command.env.values():
                credentials.references(value, self._owner)
            for secret in command.literal_secrets():
                redaction.remember(secret)
        else:
            endpoint = UrlTemplate(
                self._owner, spec.server_url, spec.headers, lookup, submitted=allowed_hosts is not None
            )
            self._source, origin, place = endpoint, endpoint.public_url, endpoint.public_url
            public = spec.replace(server_url=origin, on_worker=True, **endpoint.public_headers)
        with checking(self._owner):
            definition = public.function(name, effect, timeout_seconds)
        definition = options.checked(self._owner, definition, origin=origin, task_queue=task_queue or "")
        self.definition = with_function(self._source.identified(definition), gate)
        self._owner += f" ({place})"

    def __repr__(self) -> str:
        return f"<{self._owner}>"

    def select(self, config: JsonObject) -> Function:
        if "tool" not in config:
            return self
        return McpTool(self, str(config["tool"]), config.get("input_schema") or {}, "as_task" in config)

    def offers(self, tool: str) -> bool:
        """Whether a tool passes `tool_names` and `exclude`."""
        return tool not in self._spec.exclude and (
            self._spec.tool_names is None or tool in self._spec.tool_names
        )

    def gates(self, tool: str) -> bool:
        """Whether every call of this tool needs approval."""
        gated = self._spec.approval_required
        return gated if isinstance(gated, bool) else tool in gated

    async def holds(
        self, tool: str, args: JsonObject, declared: Collection[str], context: ToolContext
    ) -> bool:
        """Whether this call needs approval, asking the user's predicate if there is one."""
        return await self._gate.holds(args, declared, context, tool) if self._gate else self.gates(tool)

    async def run(self, args: Any, context: ToolContext) -> list[ToolDef]:
        """List the tools that pass the filters."""
        listed, instructions = await (await self.operation(context)).list_tools()
        self._refuse_unknown_names([tool.name for tool in listed])
        offered = [tool for tool in listed if self.offers(tool.name)]
        if self._gate:
            self._gate.checked({name for tool in offered for name in tool.input_schema.get("properties", ())})
        if len(offered) > (limit := min(self._spec.max_tools, MAX_TOOLS)):
            raise ToolError(
                f"{self._owner} offers {len(offered):,} tools, and max_tools allows {limit:,}. "
                "Choose among them with tool_names or exclude."
            )
        tools = [self._tool_def(tool) for tool in offered]
        if len(instructions) > _INSTRUCTION_CHARS:
            instructions = f"{instructions[:_INSTRUCTION_CHARS]}… [shortened]"
        return [*(first.replace(instructions=instructions) for first in tools[:1]), *tools[1:]]

    def _tool_def(self, tool: "types.Tool") -> ToolDef:
        config = {**self.definition.config, "tool": tool.name, "input_schema": tool.input_schema}
        if tool.execution and tool.execution.task_support == "required":
            config["as_task"] = True
        return ToolDef(
            name=tool.name,
            description=tool.description or tool.title or "",
            input_schema=tool.input_schema,
            approval_required=self.gates(tool.name),
            has_approval_function=bool(self._gate),
            approval_timeout_seconds=self.approval_timeout_seconds,
            concurrent=self._concurrent,
            function=self.definition.replace(config=config),
        )

    async def operation(self, context: ToolContext) -> "Operation":
        """Start the clock for a listing or a call, with the secrets as they are now."""
        deadline = asyncio.get_running_loop().time() + own_deadline(self.definition.timeout_seconds)
        source = self._source
        settings = (
            source.resolve(self._owner) if isinstance(source, Command) else await source.resolve(context)
        )
        if find_spec("mcp") is None:
            raise ToolError(f"{self._owner} needs the mcp package on the worker. {how_to_install('mcp')}")
        await import_off_loop("perdure.activities.tools.mcp.client")
        from perdure.activities.tools.mcp.client import Operation

        return Operation(self._owner, settings, self._allowed_hosts, self.connections, deadline)

    async def close(self) -> None:
        await self.connections.close()

    def _refuse_unknown_names(self, listed: list[str]) -> None:
        """Refuse options that name no listed tool. A typo could leave a tool offered, or unapproved."""
        gated = () if isinstance(self._spec.approval_required, bool) else self._spec.approval_required
        named = {
            "tool_names": self._spec.tool_names or (),
            "exclude": self._spec.exclude,
            "approval_required": gated,
        }
        for option, names in named.items():
            if unknown := sorted(set(names).difference(listed)):
                raise ToolError(
                    f"{self._owner} has no tool {unknown[0]!r}, which {option} names. Correct or remove "
                    f"the name. It has: {', '.join(listed)[:1500] or 'none'}."
                )


class McpTool(Function):
    """One tool of a server, under the name that the server gave it."""

    def __init__(self, server: McpServer, name: str, schema: JsonObject, as_task: bool) -> None:
        self.definition, self._as_task = server.definition, as_task
        self._server, self._name, self._schema = server, name, schema

    def check(self, args: JsonObject) -> JsonObject:
        if not self._server.offers(self._name):
            raise InvalidArguments(self._not_offered)
        if problems := _checker(json.dumps(self._schema))(args):
            raise InvalidArguments(problems)
        return args

    async def needs_approval(self, args: Any, context: ToolContext) -> bool:
        return await self._server.holds(self._name, args, self._schema.get("properties", ()), context)

    async def run(self, args: JsonObject, context: ToolContext) -> Any:
        if not self._server.offers(self._name):
            raise ToolError(self._not_offered)
        operation = await self._server.operation(context)
        writes = self.definition.effect != "read"
        return await operation.call(
            self._name, args, context.idempotency_key, writes=writes, as_task=self._as_task
        )

    @property
    def _not_offered(self) -> str:
        return f"The worker does not offer the tool {self._name[:200]!r} of MCP server {self._server.name!r}."


@functools.lru_cache(maxsize=MAX_TOOLS)
def _checker(schema: str) -> Callable[[Json], str]:
    """A checker for a tool's arguments.

    A schema that Python cannot compile, such as one with a JavaScript pattern, is left to the server.
    """
    parsed = json.loads(schema)
    try:
        return schema_checker(parsed if isinstance(parsed, dict) else {}, "The tool's schema")
    except DefinitionError:
        return lambda _: ""


def mcp_tool(
    server_url: str | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    command: str | os.PathLike[str] | None = None,
    args: Sequence[str | os.PathLike[str]] = (),
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Mapping[str, str] | Lookup | None = None,
    tool_names: Collection[str] | None = None,
    exclude: Collection[str] | None = None,
    approval_required: bool | Collection[str] | Callable[..., Any] = False,
    approval_timeout_seconds: float | None = None,
    effect: Effect | None = None,
    concurrent: bool = False,
    timeout_seconds: float = 120,
    max_tools: int | None = None,
    task_queue: str | None = None,
    guardrails: Sequence[AnyGuardrail] = (),
) -> McpServer:
    """Give an agent the tools of an MCP server: one at `server_url`, or one that `command` starts.

    The tools are listed once per run, and the server's instructions join the agent's. A question that the
    server asks during a call waits for a person.

    `${NAME}` in the URL, a header or `env` is read from the
    worker's environment at each call. The command and all literal values stay on the worker.

    Args:
        env: Variables for the command. Of the worker's own it gets only a few, such as PATH and HOME.
        headers: A dict, or a function from the call's `ToolContext` to one. Calls share a session only
            if their headers are equal.
        tool_names: Offer only these, by the server's names.
        exclude: Offer all but these.
        approval_required: Whether every call waits for a person, the names of the tools that do, or a
            function that decides from arguments by name, from `args` or from `tool_name`.
        approval_timeout_seconds: When an approval, or a question of the server's, expires unanswered.
        effect: For all of its tools, `once` by default. The server's own hints are not trusted.
        concurrent: Let its calls overlap with the others of their turn.
        timeout_seconds: For the listing and for each call, connecting included. A wait for a person is not.
        max_tools: Fail the listing if more tools than this pass the filters.
    """
    owner = f"MCP server {name or DEFAULT_NAME!r}"
    if bool(server_url) == bool(command):
        raise DefinitionError(f"{owner} needs either a server_url or a command, and not both.")
    if command and headers:
        raise DefinitionError(f"{owner} runs a command, which takes no headers. Use env.")
    if server_url and (args or env or cwd):
        raise DefinitionError(f"{owner} has a server_url, so args, env and cwd do not apply. Use headers.")
    if isinstance(args, str):
        raise DefinitionError(f"args of {owner} must be a list, with one item for each argument.")
    with checking(owner):
        spec = McpSpec(
            server_url=server_url or "",
            headers={} if callable(headers) else options.texts(headers),
            tool_names=options.names(tool_names),
            exclude=options.names(exclude or ()),
            approval_required=False if callable(approval_required) else options.names(approval_required),
            max_tools=MAX_TOOLS if max_tools is None else max_tools,
        )
        started = None
        if command:
            started = Command(
                command=str(command) if isinstance(command, os.PathLike) else command,
                args=tuple(map(str, args)),
                env=options.texts(env),
                cwd=None if cwd is None else str(cwd),
            )
    return McpServer(
        name or DEFAULT_NAME,
        spec,
        description=description,
        command=started,
        effect=effect,
        concurrent=concurrent,
        lookup=headers if callable(headers) else None,
        timeout_seconds=timeout_seconds,
        task_queue=task_queue,
        guardrails=guardrails,
        gate=approval_required if callable(approval_required) else None,
        approval_timeout_seconds=approval_timeout_seconds,
    )
