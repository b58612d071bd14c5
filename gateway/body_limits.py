"""Refuse a request body that is too large, too deep or not JSON, before anything parses it."""

from itertools import accumulate

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.gateway.errors import refusal

MAX_DEPTH = 160
"""Room for the deepest team of agents with the deepest schema at its bottom."""
MAX_CONTAINERS = 500_000
"""The limit on objects and arrays in a body. Parsing millions would block other requests for seconds."""

_ANONYMOUS_BYTES = 16 * 1024
"""The body limit on the paths that need no credentials."""
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class BodyLimits:
    """ASGI middleware that buffers and checks each request body.

    It counts the bytes that arrive, since clients send chunked bodies with no Content-Length.
    """

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app, self._max_bytes = app, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            body = await self._read(Request(scope, receive))
        except ClientDisconnect:
            return
        if isinstance(body, Response):
            return await body(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def _read(self, request: Request) -> bytes | Response:
        declared, body = request.headers.get("content-length", ""), bytearray()
        limit = self._max_bytes if "caller" in request.scope.get("state", {}) else _ANONYMOUS_BYTES
        if declared.isdecimal() and int(declared) > limit:
            return _too_large(limit)
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                return _too_large(limit)
        if body and not _is_json(request.headers):
            return refusal(415, "Send the body as JSON, with the header Content-Type: application/json.")
        if b"\0" in body[:4]:  # Python would parse UTF-16 too, and its depth cannot be read from bytes.
            return refusal(400, "The body must be JSON in UTF-8.")
        problem = excess(whole := bytes(body))
        return refusal(400, f"The body {problem}.") if problem else whole


def _too_large(limit: int) -> Response:
    if limit == _ANONYMOUS_BYTES:
        return refusal(413, f"Without credentials, a body may have {limit >> 10} KB.")
    return refusal(
        413, f"The body is over the limit of {limit / 2**20:g} MB. See PERDURE_GATEWAY_MAX_BODY_MB."
    )


def excess(text: bytes) -> str:
    """Describe the depth or size limit that JSON text exceeds, or return "". It does not parse or recurse."""
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return ""
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_STEPS, _NOT_BRACKETS)).cast("b")
    if len(steps) > 2 * MAX_CONTAINERS:
        return f"has more than {MAX_CONTAINERS:,} objects and arrays"
    return f"is nested more than {MAX_DEPTH} levels deep" if MAX_DEPTH + 1 in accumulate(steps) else ""


def _is_json(headers: Headers) -> bool:
    return headers.get("content-type", "").partition(";")[0].strip().lower().endswith(("/json", "+json"))
