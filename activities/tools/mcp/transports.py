"""Open a client of the `mcp` package over streamable HTTP or over a child's pipes."""

import asyncio
import logging
import os
import re
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import version

import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client import Transport
from mcp.client.extension import advertise
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from perdure.activities.tools.mcp import tasks
from perdure.activities.tools.mcp.callers import Callers
from perdure.activities.tools.mcp.command import Launch
from perdure.activities.tools.mcp.mending import mend_reply
from perdure.activities.tools.network import transport
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.connections import root_cause
from perdure.activities.tools.network.url_template import ResolvedUrl
from perdure.core.call_log import MASK
from perdure.core.remote_tools import MAX_RESPONSE_BYTES

logger = logging.getLogger("perdure.mcp")

_CLIENT = types.Implementation(name="perdure", version=version("perdure"))
_STATE = re.compile(r"""((?:requestState|taskId)\\?['"]: ?)(\\?['"]).*?(?<!\\)\2""")


@dataclass
class Session:
    """A client, and what the calls that share it know of each other."""

    client: Client
    callers: Callers
    is_in_doubt: bool = False
    """A call got no answer, so the next one first checks that the session is alive."""


@dataclass
class Answers:
    """The HTTP responses seen by one operation. The `mcp` package reports most statuses as the same error."""

    status: int = 0
    accepted: bool = False
    had_session: bool = False


answers: ContextVar[Answers | None] = ContextVar("answers", default=None)
"""The package sends each request in its caller's context, so concurrent calls do not mix."""


@asynccontextmanager
async def open_http(target: ResolvedUrl, allowed: HostPatterns | None) -> AsyncIterator[Session]:
    """Connect to a server over streamable HTTP."""
    transport.log_mask.set(log_mask(target))
    answers.set(handshake := Answers())
    async with await transport.new_client(MAX_RESPONSE_BYTES, allowed) as http:
        http.headers.update(target.headers)
        http.event_hooks["response"].append(_note)
        streams = streamable_http_client(
            target.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        try:
            async with _session(streams) as session:
                yield session
        except Exception as error:
            if handshake.status < 400:
                raise
            raise ConnectionError(f"it answered HTTP {handshake.status}") from error


@asynccontextmanager
async def open_stdio(launch: Launch, owner: str) -> AsyncIterator[Session]:
    """Start a server as a child process and connect to it. Its stderr is logged with secrets masked."""
    transport.log_mask.set(log_mask(launch))
    parameters = StdioServerParameters(
        command=launch.program,
        args=list(launch.args),
        env=dict(launch.env),
        cwd=launch.cwd,
        encoding_error_handler="replace",  # Or one stray byte would end the session.
    )
    last_lines: deque[str] = deque(maxlen=8)
    reading, writing = os.pipe()

    def relay() -> None:
        # The child's own stderr would put its secrets in the worker's log.
        with open(reading, errors="replace") as stderr:
            while line := stderr.readline(64 * 1024):
                last_lines.append(text := log_mask(launch)(line).rstrip()[:1000])
                logger.info("%s: %s", owner, text)

    reader = threading.Thread(target=relay, name="perdure-mcp-stderr", daemon=True)
    reader.start()
    try:
        with open(writing, "w") as errlog:
            async with _session(stdio_client(parameters, errlog)) as session:
                yield session
    except OSError as error:
        raise ConnectionError(
            f"its command could not be started ({error.strerror}). Check `command` and `cwd`, "
            "and pass the arguments in `args`"
        ) from None
    except Exception as error:
        await asyncio.to_thread(reader.join, 1)
        said = "\n".join(last_lines)[-1000:]
        raise ConnectionError(f"{root_cause(error)}{said and '. It wrote: ' + said}") from None


def log_mask(settings: ResolvedUrl | Launch) -> Callable[[str], str]:
    """Masks a server's secrets, and the state of its calls in the messages that the package logs."""
    return lambda text: settings.mask(_STATE.sub(rf"\1\2{MASK}\2", text))


@asynccontextmanager
async def _session(streams: Transport) -> AsyncIterator[Session]:
    callers = Callers()
    async with Client(
        streams,
        cache=None,
        client_info=_CLIENT,
        elicitation_callback=callers.elicit,
        extensions=[advertise(tasks.EXTENSION)],
        middleware=[mend_reply],
    ) as client:
        yield Session(client, callers)


async def _note(response: httpx2.Response) -> None:
    seen = answers.get()
    if seen and response.request.method == "POST":
        seen.status = response.status_code
        seen.accepted |= response.is_success
        seen.had_session = MCP_SESSION_ID in response.request.headers
