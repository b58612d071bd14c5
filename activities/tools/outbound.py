"""What the HTTP and MCP tools of a submitted definition may do.

Such a definition has no object on the worker, so its tools are built from its config. The rules
are applied at submission, for a clear refusal, and again whenever a tool is built.
"""

import json
from collections.abc import Collection, Mapping

from cachetools import LRUCache

from perdure.activities.tools.function import Function
from perdure.activities.tools.http.tool import HttpTool
from perdure.activities.tools.mcp.toolset import MEMBER_KEYS, McpServer
from perdure.activities.tools.network import credentials, options
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.url_template import UrlTemplate
from perdure.core.definitions import FunctionDef
from perdure.core.errors import DefinitionError
from perdure.core.problems import checking
from perdure.core.remote_tools import HttpSpec, McpSpec, RemoteSpec

_COMMAND_KEYS = {"command", "args", "env", "cwd"}
_ROUTING_HEADERS = {"host", "upgrade", "proxy-authorization"}


class OutboundPolicy:
    """The operator's rules for submitted HTTP and MCP tools, and a cache of the tools built under them."""

    def __init__(
        self,
        secrets: Collection[str] | Mapping[str, Collection[str] | None] = (),
        allowed_hosts: Collection[str] | None = None,
        allow_literal_credentials: bool = False,
        *,
        max_cached: int = 256,
    ) -> None:
        """Set the operator's rules. Link-local and metadata addresses are refused under any of them.

        Args:
            secrets: The environment variables that `${NAME}` may read. A mapping ties each to the
                hosts it may be sent to, or with None to any allowed host.
            allowed_hosts: Patterns such as `api.example.com`, `*.example.com` and `localhost:8080`.
                None allows any host.
            allow_literal_credentials: For when payloads are encrypted, since a definition enters history.
        """
        offered = secrets if isinstance(secrets, Mapping) else dict.fromkeys(options.names(secrets))
        self._secrets = {name: _patterns(hosts) for name, hosts in offered.items()}
        self._allowed = _patterns(allowed_hosts)
        self._allow_literals = allow_literal_credentials
        self._built: LRUCache[str, HttpTool | McpServer] = LRUCache(max_cached)
        self._evicted: list[HttpTool | McpServer] = []

    def check(self, function: FunctionDef) -> None:
        """Raise `DefinitionError` if an HTTP or MCP function breaks a rule. Other kinds pass."""
        if function.kind in ("http", "mcp"):
            self._build(function)

    def resolve(self, function: FunctionDef) -> Function | None:
        """The tool or toolset that a function's config describes. Call this on the worker's loop.

        Returns None for another kind, and for the definition of an object that some worker holds.
        Raises `DefinitionError` where `check` would.
        """
        if function.kind not in ("http", "mcp") or function.config.get("on_worker"):
            return None
        if function.kind == "mcp":  # All the tools of a server share its connection.
            function = function.replace(
                config={k: v for k, v in function.config.items() if k not in MEMBER_KEYS}
            )
        key = json.dumps(function.model_dump(), sort_keys=True)
        built = self._built.get(key) or self._build(function)
        if key not in self._built and len(self._built) >= self._built.maxsize:
            _, oldest = self._built.popitem()
            oldest.connections.stop_keeping()
            self._evicted = [old for old in (*self._evicted, oldest) if not old.connections.are_closed]
        self._built[key] = built
        return built

    async def close(self) -> None:
        """Close every kept connection."""
        closing = [*self._built.values(), *self._evicted]
        self._built.clear()
        self._evicted.clear()
        for function in closing:
            function.connections.stop_keeping()
        for function in closing:
            await function.close()

    def _build(self, function: FunctionDef) -> HttpTool | McpServer:
        owner = f"{'HTTP tool' if function.kind == 'http' else 'MCP server'} {function.name!r}"
        if _COMMAND_KEYS & function.config.keys():
            raise DefinitionError(
                f"{owner} names a command, which a submitted definition cannot start. "
                "Serve it over HTTP, or register the agent on a worker."
            )
        with checking(owner):
            spec = (HttpSpec if function.kind == "http" else McpSpec).model_validate(function.config)
        built: HttpTool | McpServer
        if isinstance(spec, HttpSpec):
            self._check(owner, spec.url, spec)
            built = HttpTool(
                function.name,
                spec,
                effect=function.effect,
                timeout_seconds=function.timeout_seconds,
                retries=function.retries,
                allowed_hosts=self._allowed,
            )
        else:
            self._check(owner, spec.server_url, spec)
            built = McpServer(
                function.name,
                spec,
                effect=function.effect,
                timeout_seconds=function.timeout_seconds,
                allowed_hosts=self._allowed,
            )
        # Listed tools inherit this, and another worker must be able to build the server from them.
        built.definition = function
        return built

    def _check(self, owner: str, url: str, spec: RemoteSpec) -> None:
        import httpx2

        from perdure.activities.tools.network.transport import destination, refusal

        if spec.on_worker or spec.held_headers:
            raise DefinitionError(
                f"{owner} describes an object on a worker. Start that agent by name instead."
            )
        if not self._allow_literals:
            _refuse_literals(owner, url.strip(), spec.headers)
        endpoint = UrlTemplate(owner, url, spec.headers, submitted=True)
        if routing := sorted(_ROUTING_HEADERS.intersection(map(str.lower, spec.headers))):
            raise DefinitionError(f"{owner} sets the header {routing[0]}, which a submitted tool cannot.")
        parts = credentials.split_url(endpoint.url)
        address = f"{parts['scheme'] or ''}{parts['host']}"
        if "$" in address:
            raise DefinitionError(f"{owner} takes its host from a secret. Write the host in the URL.")
        try:
            parsed = httpx2.URL(address)
        except (httpx2.InvalidURL, UnicodeError):
            raise DefinitionError(f"The URL of {owner} has no valid host.") from None
        if reason := refusal(parsed, self._allowed):
            raise DefinitionError(f"{owner} is refused: {reason}.")
        for name in sorted(endpoint.references):
            if (hosts := self._secrets.get(name)) is None:
                raise DefinitionError(
                    f"{owner} uses the secret {name}, which the operator has not offered to submitted "
                    f"definitions. Offered: {', '.join(sorted(self._secrets)) or 'none'}."
                )
            if not hosts.match(*destination(parsed)):
                raise DefinitionError(
                    f"{owner} sends the secret {name} to {parsed.host}. It is only for {hosts}."
                )


def _patterns(hosts: Collection[str] | None) -> HostPatterns:
    return HostPatterns("*" if hosts is None else hosts)


def _refuse_literals(owner: str, url: str, headers: Mapping[str, str]) -> None:
    places = [
        f"header {name}" for name, value in headers.items() if any(credentials.secret_parts(name, value))
    ]
    if any(credentials.url_credentials(url)):
        places.append("its URL")
    if places:
        raise DefinitionError(
            f"{owner} has a literal credential in {places[0]}, and history would record it. "
            "Write ${NAME} in its place, and have the operator offer that secret."
        )
