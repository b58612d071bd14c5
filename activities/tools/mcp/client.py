"""List and call an MCP server's tools over a kept connection.

A call is sent a second time only on proof that it did not run: no connection was made, or the
server refused the session. Every other failure after sending is an unknown outcome.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from perdure.activities.tools.function import OutcomeUnknown, ToolError
from perdure.activities.tools.mcp.command import Launch
from perdure.activities.tools.mcp.results import result_value
from perdure.activities.tools.mcp.transports import Answers, answers, open_http, open_stdio
from perdure.activities.tools.network import transport
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.connections import Connections, Opener, root_cause
from perdure.activities.tools.network.url_template import ResolvedUrl
from perdure.core.base import JsonObject

T = TypeVar("T")

MAX_PAGES = 1_000
MAX_LISTED = 10_000
_ERROR_CHARS = 2_000
_PROBE_SECONDS = 1


@dataclass(frozen=True)
class Operation:
    """One listing or one call, which ends by `deadline` on the loop's clock."""

    owner: str
    settings: ResolvedUrl | Launch
    allowed: HostPatterns | None
    connections: Connections[Client]
    deadline: float

    async def list_tools(self) -> list[types.Tool]:
        """Every tool of the server, from all pages of its listing."""
        return await self._perform("list its tools", self._pages, writes=False)

    async def call(self, name: str, args: JsonObject, idempotency_key: str, *, writes: bool) -> Any:
        """Call a tool and return its value. Raises `ToolError`, or `OutcomeUnknown` if it `writes`."""
        meta = cast(types.RequestParamsMeta, {"perdure/idempotencyKey": idempotency_key})
        result = await self._perform(
            f"run {name[:200]!r}", lambda client: client.call_tool(name, args, meta=meta), writes=writes
        )
        value = result_value(result)
        if result.is_error:
            raise ToolError(self._bounded(f"{self.owner} reports that {name[:200]!r} failed: {value}"))
        return value

    async def _pages(self, client: Client) -> list[types.Tool]:
        tools: dict[str, types.Tool] = {}
        cursors: set[str | None] = set()
        cursor = None
        while cursor not in cursors and len(cursors) < MAX_PAGES and len(tools) <= MAX_LISTED:
            cursors.add(cursor)
            page = await client.list_tools(cursor=cursor)
            tools.update((tool.name, tool) for tool in page.tools)
            if not (cursor := page.next_cursor):
                return list(tools.values())
        raise ToolError(
            f"The list of {self.owner} does not end: it repeats a cursor, "
            f"or passes {MAX_PAGES:,} pages or {MAX_LISTED:,} tools."
        )

    async def _perform(
        self, goal: str, action: Callable[[Client], Awaitable[T]], *, writes: bool, again: bool = True
    ) -> T:
        async with self.connections.use(self.settings, self._opener) as connection:
            was_open, sent, seen = connection.is_open, False, Answers()
            watching, masking = answers.set(seen), transport.log_mask.set(self.settings.mask)
            try:
                async with asyncio.timeout_at(self.deadline):
                    client = await connection.client()
                    if was_open and isinstance(self.settings, Launch):
                        await _probe(client)
                    sent = True
                    return await action(client)
            except ToolError:
                raise
            except Exception as raised:
                error = root_cause(raised)
            finally:
                answers.reset(watching)
                transport.log_mask.reset(masking)
            is_stale = not sent or _never_ran(error, seen)
            is_verdict = not is_stale and _is_verdict(error, seen)
            if not is_verdict:
                connection.retire()
        if again and was_open and is_stale and not isinstance(error, TimeoutError):
            return await self._perform(goal, action, writes=writes, again=False)
        if writes and not is_stale and not is_verdict:
            message = f"{self.owner} was asked to {goal} and gave no result: {_reason(error, seen)}."
            raise OutcomeUnknown(self._bounded(message))
        raise ToolError(self._bounded(f"{self.owner} could not {goal}: {_reason(error, seen)}."))

    @property
    def _opener(self) -> Opener[Client]:
        if isinstance(self.settings, Launch):
            return partial(open_stdio, self.settings, self.owner)
        return partial(open_http, self.settings, self.allowed)

    def _bounded(self, message: str) -> str:
        text = self.settings.mask(message)
        return text if len(text) <= _ERROR_CHARS else f"{text[:_ERROR_CHARS]}… [shortened]"


async def _probe(client: Client) -> None:
    """Raise if the child has ended. Once a call is written to its pipe, it is too late to know."""
    with suppress(TimeoutError):
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await client.session.send_ping()
        except ConnectionClosedError:
            raise
        except MCPError:
            pass  # Newer protocol versions have no ping, and an error reply also shows that it is alive.


def _never_ran(error: BaseException, seen: Answers) -> bool:
    """Whether the server was not reached, or turned the request away as part of a dead session."""
    if seen.accepted or not isinstance(error, MCPError):
        return False
    if isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, transport.NEVER_SENT):
        return True
    # Many servers answer an unknown session with 400, and so does one that came back on another protocol.
    other_protocol = error.code in (types.INVALID_REQUEST, types.UNSUPPORTED_PROTOCOL_VERSION)
    return seen.status == 400 and (seen.had_session or other_protocol)


def _is_verdict(error: BaseException, seen: Answers) -> bool:
    """Whether the error is the server's own answer, as opposed to the `mcp` package reporting a lost one."""
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError) or seen.status >= 500:
        return False
    return seen.status >= 300 or error.code not in (
        types.CONNECTION_CLOSED,
        types.REQUEST_TIMEOUT,
        types.PARSE_ERROR,
        types.INVALID_REQUEST,
    )


def _reason(error: BaseException, seen: Answers) -> str:
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    text = str(error).rstrip(".") or type(error).__name__
    return f"HTTP {seen.status}, {text}" if seen.status >= 400 else text
