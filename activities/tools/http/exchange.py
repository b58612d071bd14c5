"""Send an HTTP tool's request, follow redirects, and tell a failure from an unknown outcome."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from contextvars import copy_context
from typing import Any, NoReturn
from urllib.parse import unquote

import httpx2

from perdure.activities.storage.background import in_background
from perdure.activities.tools.function import OutcomeUnknown, ToolError
from perdure.activities.tools.http import content
from perdure.activities.tools.network import transport
from perdure.activities.tools.network.addresses import HostPatterns
from perdure.activities.tools.network.url_template import ResolvedUrl
from perdure.activities.tools.time_limit import time_limit

_ERROR_CHARS = 2_000
_ERROR_BYTES = 64 * 1024
_READ_ON_LOOP_BYTES = 64 * 1024
"""A longer body is decoded on a thread, where it cannot hold up the worker's heartbeats."""
_TRANSIENT = {408, 429, 500, 502, 503, 504}


@asynccontextmanager
async def open_client(max_bytes: int, allowed: HostPatterns | None) -> AsyncIterator[httpx2.AsyncClient]:
    async with await transport.new_client(max_bytes, allowed) as client:
        yield client


class Exchange:
    """One call of an HTTP tool. It tracks whether the request may have reached the server."""

    def __init__(self, owner: str, target: ResolvedUrl, *, writes: bool, may_retry: bool) -> None:
        self._owner = owner
        self._target = target
        self._writes = writes
        self._transient_error = ConnectionError if may_retry else ToolError
        """The engine tries again after any error but a `ToolError`."""
        self._sent = False
        self._status = 0
        """Of the latest response. Only 307 and 308 promise that the request was not acted on."""
        self._acted = False

    async def send(self, client: httpx2.AsyncClient, deadline: float, **request: Any) -> Any:
        """Return the response as parsed JSON, text or an attachment.

        It must arrive by `deadline` on the event loop's clock, which a stall of the worker extends.
        Raises `OutcomeUnknown` if a write was sent and got no response. Any other failure is a
        `ToolError`, or a `ConnectionError` if it may be retried.
        """
        masking = transport.log_mask.set(self._target.mask)
        try:
            async with time_limit(max(0, deadline - asyncio.get_running_loop().time())):
                first = client.build_request(**request, extensions={"trace": self._trace})
                async with aclosing(await self._follow(client, first)) as response:
                    body = await self._read(response)
        except TimeoutError:
            self._fail("it timed out")
        except (transport.Refused, transport.TooLarge) as error:
            self._fail(str(error), transient=False)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            self._fail(f"{type(error).__name__}: {error}".removesuffix(": "))
        finally:
            transport.log_mask.reset(masking)
        if not body:
            return _status_line(response)
        given, context = (body, response.headers, self._target.mask), copy_context()
        if len(body) < _READ_ON_LOOP_BYTES:
            return content.result_of(*given)
        return await asyncio.wrap_future(in_background(lambda: context.run(content.result_of, *given)))

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("send_request_headers.started") and details["request"].method != b"CONNECT":
            self._sent = True

    async def _follow(self, client: httpx2.AsyncClient, request: httpx2.Request) -> httpx2.Response:
        for _ in range(client.max_redirects + 1):
            response = await client.send(request, stream=True)
            self._status = response.status_code
            self._acted |= self._status not in (307, 308)
            if response.next_request is None:
                return response
            await response.aclose()
            self._sent, self._status = False, 0
            request = self._redirected(client, request, response.next_request)
        raise transport.Refused(f"it was redirected more than {client.max_redirects} times")

    def _redirected(
        self, client: httpx2.AsyncClient, sent: httpx2.Request, wanted: httpx2.Request
    ) -> httpx2.Request:
        url = wanted.url = wanted.url.copy_with(userinfo=b"")
        if url.scheme == sent.url.scheme and transport.destination(url) == transport.destination(sent.url):
            if "cookie" in sent.headers:
                wanted.headers["cookie"] = sent.headers["cookie"]
            return wanted
        elsewhere = f"it was redirected to {url.scheme}://{url.netloc.decode()}"
        if reason := transport.refusal(url, None):
            raise transport.Refused(f"it was redirected, and {reason}")
        if wanted.method not in ("GET", "HEAD"):
            raise transport.Refused(f"{elsewhere}, and a {wanted.method} is not sent to another origin")
        spellings = (str(url), unquote(str(url)), unquote(unquote(str(url))))
        if any(secret in text for secret in self._target.confidential for text in spellings):
            raise transport.Refused(f"{elsewhere} with one of its secrets in the address")
        accept = {"Accept": sent.headers.get("accept", "*/*")}
        return client.build_request(wanted.method, url, headers=accept, extensions=sent.extensions)

    async def _read(self, response: httpx2.Response) -> bytes:
        if not response.is_success:
            status = _status_line(response)
            kind: type[Exception] = self._transient_error if response.status_code in _TRANSIENT else ToolError
            if self._writes and response.status_code in (502, 504):  # A proxy lost the server's answer.
                kind = OutcomeUnknown
            raise kind(f"{self._owner} got {status}: {await self._excerpt(response)}".removesuffix(": "))
        return await response.aread()

    async def _excerpt(self, response: httpx2.Response) -> str:
        start = b""
        try:
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    start += chunk
                    if len(start) > _ERROR_BYTES:
                        break
        except httpx2.HTTPError:
            pass  # The status is the answer, whatever became of its body.
        # Masked before it is cut, or the cut could leave half a secret.
        text = self._target.mask(content.decoded(start[:_ERROR_BYTES], response.headers)[0]).strip()
        return text if len(text) <= _ERROR_CHARS else f"{text[:_ERROR_CHARS]}… [shortened]"

    def _fail(self, reason: str, *, transient: bool = True) -> NoReturn:
        reason = self._target.mask(reason)[:_ERROR_CHARS].rstrip(".")
        if self._status and self._writes:
            raise ToolError(
                f"{self._owner} got HTTP {self._status}, but the rest of the answer "
                f"could not be read: {reason}. Do not send it again just for the answer."
            ) from None
        if self._writes and (self._sent or self._acted):
            raise OutcomeUnknown(f"{self._owner} sent its request and got no answer: {reason}.") from None
        raise (self._transient_error if transient else ToolError)(
            f"{self._owner} failed: {reason}."
        ) from None


def _status_line(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip()
