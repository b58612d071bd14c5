"""Send server-sent events, with heartbeats, until the client leaves or the gateway closes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from perdure.activities.attempts import logger
from perdure.core.errors import PerdureError

HEARTBEAT_SECONDS = 10.0

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream(Response):
    """A server-sent event response that ends cleanly only after its source's last frame.

    Clients take a clean end to mean that the run has completed. So on an error or a shutdown it drops the
    connection instead, and they reconnect.
    """

    media_type = "text/event-stream"

    def __init__(self, source: AsyncGenerator[bytes, None], closing: asyncio.Event) -> None:
        self._source, self._closing = source, closing
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send(_chunk(b":connected\n\n"))
        copying = asyncio.create_task(self._copy(send))
        tasks = [
            copying,
            asyncio.create_task(_disconnected(receive)),
            asyncio.create_task(self._closing.wait()),
        ]
        try:
            while not (await asyncio.wait(tasks, timeout=HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED"))[
                0
            ]:
                await send(_chunk(b":heartbeat\n\n"))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not copying.cancelled() and copying.result():
            await send({"type": "http.response.body"})

    async def _copy(self, send: Send) -> bool:
        try:
            async with aclosing(self._source):
                async for frame in self._source:
                    await send(_chunk(frame))
        except PerdureError as error:
            logger.warning("An event stream was cut: %s", error)
            return False
        return True


def _chunk(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
