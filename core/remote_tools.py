"""What `FunctionDef.config` holds for an HTTP tool and for an MCP server.

A definition that was submitted as data carries the whole spec. One made from an object on a
worker is marked `on_worker`: it only describes that object, with every literal value left out.
"""

from typing import Literal

from pydantic import Field

from perdure.core.base import Frozen, JsonObject, digest
from perdure.core.definitions import Effect, FunctionDef, default_effect
from perdure.core.limits import MAX_TOOLS

MAX_RESPONSE_BYTES = 16 * 1024 * 1024
"""The default limit on one response, counted after decompression."""


class RemoteSpec(Frozen):
    """The settings that HTTP tools and MCP servers share."""

    headers: dict[str, str] = Field(default={})
    """Values may refer to the worker's environment as `${NAME}`."""
    held_headers: tuple[str, ...] = ()
    """The names of further headers, whose values only the worker has."""
    on_worker: bool = False
    """Only a worker that was given the object can run it."""

    @property
    def config(self) -> JsonObject:
        """This spec as a `FunctionDef.config`."""
        return self.model_dump(mode="json", exclude_defaults=True)


class HttpSpec(RemoteSpec):
    """The request that an HTTP tool sends."""

    url: str
    """May hold `{argument}` slots and `${NAME}` references."""
    method: str = "GET"
    accept: tuple[str, ...] = ("application/json",)
    content_type: str = "application/json"
    input_schema: JsonObject = Field(default={})
    arguments_in: Literal["query", "body"] | None = None
    """Where arguments without a slot go. Unset, the method decides."""
    query_arguments: tuple[str, ...] = ()
    """Arguments that go in the query even when the rest form the body."""
    body_argument: str | None = None
    """The argument that is the whole body. The rest go in the query."""

    def function(
        self, name: str, effect: Effect | None = None, timeout_seconds: float = 30, retries: int = 0
    ) -> FunctionDef:
        """The definition of a tool that sends this request."""
        method = self.method.strip().upper()
        return FunctionDef(
            name=name,
            kind="http",
            origin=f"{method} {self.url}" if self.on_worker else f"submitted:{digest(self.url, method)}",
            config=self.config,
            effect=effect or ("read" if method in ("GET", "HEAD") else default_effect(retries)),
            timeout_seconds=timeout_seconds,
            retries=retries,
        )


class McpSpec(RemoteSpec):
    """An MCP server's address, and which of its tools are offered or need approval."""

    server_url: str = ""
    """Empty for a server that the worker starts. Its command is never part of a definition."""
    tool_names: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    approval_required: bool | tuple[str, ...] = False
    max_tools: int = Field(default=MAX_TOOLS, ge=1)

    def function(
        self, name: str, effect: Effect | None = None, timeout_seconds: float = 120, retries: int = 0
    ) -> FunctionDef:
        """The definition of the toolset that lists this server."""
        return FunctionDef(
            name=name,
            kind="mcp",
            origin=self.server_url if self.on_worker else f"submitted:{digest(self.server_url)}",
            config=self.config,
            effect=effect or default_effect(retries),
            timeout_seconds=timeout_seconds,
            retries=retries,
        )
