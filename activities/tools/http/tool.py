"""A tool that is one HTTP request, with no function to write."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, Unpack
from urllib.parse import quote

from perdure.activities.tools.function import AnyGuardrail, InvalidArguments, Tool, ToolContext, ToolError
from perdure.activities.tools.http.arguments import Layout, refuse_overrides
from perdure.activities.tools.network import options
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.connections import Connections, import_off_loop, own_deadline
from perdure.activities.tools.network.lookups import Lookup
from perdure.activities.tools.network.url_template import TOKEN, UrlTemplate, header_value
from perdure.activities.tools.python.approval_predicate import (
    ApprovalPredicate,
    checked_approval,
)
from perdure.activities.tools.python.holdings import with_function
from perdure.activities.tools.schemas import schema_checker
from perdure.core.base import JsonObject
from perdure.core.definitions import Effect, ToolDef
from perdure.core.errors import DefinitionError, refuse_unknown
from perdure.core.limits import MAX_RESULT_BYTES
from perdure.core.problems import checking
from perdure.core.remote_tools import MAX_RESPONSE_BYTES, HttpSpec


class HttpOptions(TypedDict, total=False):
    """How a request is run. `http_tool` and `tool` describe these."""

    approval_required: bool | Callable[..., Any]
    timeout_seconds: float
    effect: Effect | None
    concurrent: bool
    retries: int
    task_queue: str | None
    guardrails: Sequence[AnyGuardrail]
    max_response_bytes: int


class HttpTool(Tool):
    """What `http_tool` returns. It uses its own settings, and ignores the config in a call's definition."""

    def __init__(
        self,
        name: str,
        spec: HttpSpec,
        description: str = "",
        allowed_hosts: HostPatterns | None = None,
        lookup: Lookup | None = None,
        **settings: Unpack[HttpOptions],
    ) -> None:
        """Pass `allowed_hosts` for a tool from a submitted definition. Every connection is then checked."""
        self._owner = owner = f"HTTP tool {name!r}"
        spec = spec.replace(method=spec.method.strip().upper())
        if not TOKEN.fullmatch(spec.method) or spec.method in ("CONNECT", "TRACE"):
            raise DefinitionError(f"{owner} needs a method such as GET, POST, PUT, PATCH or DELETE.")
        if not 0 < (max_bytes := settings.get("max_response_bytes", MAX_RESPONSE_BYTES)) <= MAX_RESULT_BYTES:
            raise DefinitionError(f"max_response_bytes of {owner} must be from 1 to {MAX_RESULT_BYTES:,}.")
        self.name, self.description, self.guardrails = name, description, settings.get("guardrails", ())
        self.url, self.method, self.headers = spec.url, spec.method, spec.headers
        self.lookup, self.declared_effect = lookup, settings.get("effect")
        given = {header.lower(): value for header, value in spec.headers.items()}
        self._accept = header_value(owner, "Accept", ", ".join(spec.accept) or "*/*")
        self._content_type = header_value(owner, "Content-Type", spec.content_type)

        self._endpoint = UrlTemplate(
            owner, spec.url, spec.headers, lookup, submitted=allowed_hosts is not None
        )
        media = given.get("content-type", spec.content_type)
        self._layout = Layout(owner, self._endpoint.url, spec.replace(content_type=media))
        # A slot that the user did not describe is shown as a string, and takes a number too.
        enforced = {**self._layout.schema, "properties": spec.input_schema.get("properties", {})}
        self._problems = schema_checker(enforced, f"The input_schema of {owner}")
        self.gate = checked_approval(settings.get("approval_required", False), owner)
        self._declared = self._layout.schema.get("properties", {})
        self._gate = (
            ApprovalPredicate(self.gate, owner).checked(self._declared) if callable(self.gate) else None
        )
        self._client_settings = (max_bytes, allowed_hosts)
        self.connections: Connections[Any] = Connections()

        # The schema is in `tool` already, and history should hold it once.
        public = spec.replace(
            url=self._endpoint.public_url, input_schema={}, on_worker=True, **self._endpoint.public_headers
        )
        with checking(owner):
            definition = public.function(
                name, settings.get("effect"), settings.get("timeout_seconds", 30), settings.get("retries", 0)
            )
            definition = options.checked(
                owner,
                definition,
                task_queue=settings.get("task_queue") or "",
            )
            self.definition = with_function(self._endpoint.identified(definition), self.gate)
            self.tool = ToolDef(
                name=name,
                description=description,
                input_schema=self._layout.schema,
                function=self.definition,
                approval_required=self.gate is True,
                has_approval_function=callable(self.gate),
                concurrent=settings.get("concurrent", False),
            )

    def __repr__(self) -> str:
        return f"<{self._owner}: {self.definition.origin}>"

    def check(self, args: JsonObject) -> JsonObject:
        if problems := self._problems(args):
            raise InvalidArguments(problems)
        self._layout.place(args)
        return args

    async def needs_approval(self, args: Any, context: ToolContext) -> bool:
        return (
            await self._gate.holds(args, self._declared, context, self.name)
            if self._gate
            else bool(self.gate)
        )

    async def run(self, args: JsonObject, context: ToolContext) -> Any:
        deadline = asyncio.get_running_loop().time() + own_deadline(self.definition.timeout_seconds)
        placed = self._layout.place(args)
        target = await self._endpoint.resolve(context, placed.url)
        try:
            refuse_overrides(target.url, placed.query)  # A secret may have brought a query of its own.
        except InvalidArguments as error:
            raise ToolError(str(error)) from None
        headers = {"accept": self._accept}
        if placed.body is not None:
            headers["content-type"] = self._content_type
        if self.method not in ("GET", "HEAD"):
            headers["idempotency-key"] = quote(context.idempotency_key, safe="/:@=+")
        headers.update((name.lower(), value) for name, value in target.headers)
        url = target.url + (placed.query and ("&" if "?" in target.url else "?") + placed.query)

        await import_off_loop("perdure.activities.tools.http.exchange")
        from perdure.activities.tools.http.exchange import Exchange, open_client

        exchange = Exchange(
            self._owner,
            target,
            writes=self.definition.effect != "read",
            may_retry=self.definition.retries > 0,
        )
        async with self.connections.use(None, partial(open_client, *self._client_settings)) as connection:
            client = await connection.client()
            return await exchange.send(
                client, deadline, method=self.method, url=url, headers=headers, content=placed.body
            )

    async def close(self) -> None:
        await self.connections.close()


def http_tool(
    name: str,
    description: str = "",
    url: str = "",
    *,
    method: str = "GET",
    headers: Mapping[str, str] | Lookup | None = None,
    input_schema: JsonObject | None = None,
    accept: str | Sequence[str] | None = None,
    content_type: str = "application/json",
    arguments_in: Literal["query", "body"] | None = None,
    query_arguments: Collection[str] = (),
    body_argument: str | None = None,
    **settings: Unpack[HttpOptions],
) -> HttpTool:
    """Make a tool of an HTTP endpoint.

    Arguments fill the `{slots}` of `url`. The rest form the query of a GET, HEAD, DELETE or
    OPTIONS and the body of any other method. `${NAME}` in the URL or a header is read from the
    worker's environment at each call. Header values and credentials in the URL never enter history.

    Args:
        headers: A dict, or a function from the call's `ToolContext` to one. Its result is never recorded.
        arguments_in: Where the arguments without a slot go, if the method's default is wrong.
        query_arguments: Arguments that go in the query although the rest form the body.
        body_argument: The argument that is the whole body. The rest go in the query.
        approval_required: True, or a function of the arguments that says whether a person must approve.
        effect: By default `read` for GET and HEAD, and otherwise `once`, or `write` with `retries`.
        retries: Further attempts after a failed connection or HTTP 408, 429, 500, 502, 503 or 504.
        max_response_bytes: The limit on a response, counted after decompression.
    """
    refuse_unknown(settings, HttpOptions.__annotations__, f"HTTP tool {name!r}")
    if not url and "://" in description:
        raise DefinitionError(f"HTTP tool {name!r} has a URL as its description. Pass it as url=...")
    with checking(f"HTTP tool {name!r}"):
        spec = HttpSpec(
            url=url,
            method=method,
            headers={} if callable(headers) else options.texts(headers),
            input_schema=input_schema or {},
            accept=options.names(accept or "application/json"),
            content_type=content_type,
            arguments_in=arguments_in,
            query_arguments=options.names(query_arguments),
            body_argument=body_argument,
        )
    return HttpTool(name, spec, description, None, headers if callable(headers) else None, **settings)
