"""List and call an MCP server's tools over a kept connection.

A call is sent a second time only on proof that it did not run: no connection was made, or the
server refused the session. Every other failure after sending is an unknown outcome.
Calls share the session, so a failed call only puts it in doubt. It is replaced once it proves to be gone.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from perdure.activities.questions import InputRequired, current_dialogue
from perdure.activities.tools.function import OutcomeUnknown, ToolError
from perdure.activities.tools.mcp.calls import ToolCall
from perdure.activities.tools.mcp.command import Launch
from perdure.activities.tools.mcp.listing import all_tools
from perdure.activities.tools.mcp.results import result_value
from perdure.activities.tools.mcp.transports import Answers, Session, answers, log_mask, open_http, open_stdio
from perdure.activities.tools.network import transport
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.connections import Connections, Opener, root_cause
from perdure.activities.tools.network.url_template import ResolvedUrl, masked
from perdure.core.attachments import Attachment
from perdure.core.base import JsonObject
from perdure.core.runs import Value

T = TypeVar("T")

_ERROR_CHARS = 2_000
_PROBE_SECONDS, _DOUBT_SECONDS = 1, 10


@dataclass(frozen=True)
class Operation:
    """One listing or one call, which ends by `deadline` on the loop's clock."""

    owner: str
    settings: ResolvedUrl | Launch
    allowed: HostPatterns | None
    connections: Connections[Session]
    deadline: float

    async def list_tools(self) -> tuple[list[types.Tool], str]:
        """Every tool of the server, and its instructions for using them."""

        async def read(session: Session, timer: asyncio.Timeout) -> tuple[list[types.Tool], str]:
            tools = await all_tools(session.client, self.owner)
            return tools, (session.client.instructions or "").strip()

        return await self._perform("list its tools", read, writes=False)

    async def call(self, name: str, args: JsonObject, key: str, *, writes: bool, as_task: bool) -> Any:
        """Call a tool, and return its value or `InputRequired`.

        Raises `ToolError`, or `OutcomeUnknown` if it `writes`.
        """
        call = ToolCall(self.owner, name, args, key, current_dialogue.get(), as_task=as_task)
        try:
            result = await self._perform(f"run {name[:200]!r}", call.run, writes=writes)
        except (ToolError, OutcomeUnknown) as error:
            raise type(error)(_bounded(masked(str(error), call.secrets))) from None
        if isinstance(result, InputRequired):
            return result
        value = await asyncio.to_thread(result_value, result) if _is_bulky(result) else result_value(result)
        if result.is_error:
            parts = value if isinstance(value, list) else [value]
            said = "\n".join(Value.of(part).text for part in parts if not isinstance(part, Attachment))
            failed = masked(
                self.settings.mask(f"{self.owner} reports that {name[:200]!r} failed: {said}"), call.secrets
            )
            raise ToolError(
                _bounded(failed), attachments=[part for part in parts if isinstance(part, Attachment)]
            )
        return value

    async def _perform(
        self,
        goal: str,
        action: Callable[[Session, asyncio.Timeout], Awaitable[T]],
        *,
        writes: bool,
        again: bool = True,
    ) -> T:
        async with self.connections.use(self.settings, self._opener) as connection:
            was_open, session, sent, seen = connection.is_open, None, False, Answers()
            watching, masking = answers.set(seen), transport.log_mask.set(log_mask(self.settings))
            try:
                async with asyncio.timeout_at(self.deadline) as timer:
                    session = await connection.client()
                    if was_open and (session.is_in_doubt or isinstance(self.settings, Launch)):
                        await _probe(session, self.deadline)
                    sent = True
                    try:
                        return await action(session, timer)
                    except MCPError as refusal:
                        if _may_be_unknown_session(refusal, seen):
                            session.is_in_doubt = True
                            await _probe(session, self.deadline)
                        raise
            except ToolError:
                raise
            except Exception as raised:
                error = root_cause(raised)
            finally:
                answers.reset(watching)
                transport.log_mask.reset(masking)
            never_ran = not sent or _never_ran(error, seen)
            is_verdict = not never_ran and _is_verdict(error, seen)
            if isinstance(error, _SessionLost | SessionNotFoundError) or not session:
                connection.retire()
            elif not is_verdict:
                session.is_in_doubt = True
        if again and was_open and never_ran and not isinstance(error, TimeoutError):
            return await self._perform(goal, action, writes=writes, again=False)
        reason = self.settings.mask(_reason(error, seen))
        if writes and not never_ran and not is_verdict:
            raise OutcomeUnknown(_bounded(f"{self.owner} was asked to {goal} and gave no result: {reason}."))
        raise ToolError(_bounded(f"{self.owner} could not {goal}: {reason}."))

    @property
    def _opener(self) -> Opener[Session]:
        if isinstance(self.settings, Launch):
            return partial(open_stdio, self.settings, self.owner)
        return partial(open_http, self.settings, self.allowed)


class _SessionLost(Exception):
    """The session failed its check."""


async def _probe(session: Session, deadline: float) -> None:
    """Raise `_SessionLost` if the session has ended, or if it is in doubt and does not answer.

    A child is checked before every call. Once a call is written to its pipe, it is too late to know.
    """
    patience = _DOUBT_SECONDS if session.is_in_doubt else _PROBE_SECONDS
    watching = answers.set(seen := Answers())
    try:
        async with asyncio.timeout(min(patience, (deadline - asyncio.get_running_loop().time()) / 2)):
            await session.client.session.send_ping()
    except TimeoutError:
        if session.is_in_doubt:
            raise _SessionLost("it does not answer") from None
    except MCPError as error:
        # Newer protocol versions have no ping, and an error reply also shows that it is alive.
        if isinstance(error.__cause__, transport.NEVER_SENT):
            raise
        is_broken = isinstance(error, ConnectionClosedError | SessionNotFoundError) or seen.status >= 500
        if is_broken or _may_be_unknown_session(error, seen):
            raise _SessionLost(_reason(error, seen)) from None
    finally:
        answers.reset(watching)
    session.is_in_doubt = False


def _is_bulky(result: types.CallToolResult) -> bool:
    """Whether reading a result may take long enough to delay the worker's heartbeats."""
    return result.structured_content is not None or any(block.type != "text" for block in result.content)


def _bounded(text: str) -> str:
    return text if len(text) <= _ERROR_CHARS else f"{text[:_ERROR_CHARS]}… [shortened]"


def _never_ran(error: BaseException, seen: Answers) -> bool:
    """Whether the server was not reached, or turned the request away as part of a dead session."""
    is_lost = isinstance(error, _SessionLost | SessionNotFoundError)
    return not seen.accepted and (is_lost or isinstance(error.__cause__, transport.NEVER_SENT))


def _may_be_unknown_session(error: MCPError, seen: Answers) -> bool:
    """Many servers answer an unknown session with 400, and so does one that came back on another protocol."""
    other_protocol = error.code in (types.INVALID_REQUEST, types.UNSUPPORTED_PROTOCOL_VERSION)
    return seen.status == 400 and not seen.accepted and (seen.had_session or other_protocol)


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
