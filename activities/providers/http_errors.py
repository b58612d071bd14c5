"""A response with an error status, as a client hands it over and as a run is told of it."""

import asyncio
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from perdure.activities.providers import errors
from perdure.activities.providers.config import ModelTarget, idle_seconds
from perdure.core.model import ModelFailure

_MAX_ERROR_BYTES = 64 * 1024
_ERROR_SECONDS = 5.0
_ANTHROPICS_FORM = re.compile(rb'"type"\s*:\s*"error"')


async def read_error_async(response: Any) -> None:
    """An HTTP client's hook that reads the start of an error's body, and passes that off as all of it.

    The `openai` and `anthropic` packages would read one of any size, for any length of time.
    """
    if not response.is_success:
        body = b""
        with suppress(Exception):
            async with asyncio.timeout(min(_ERROR_SECONDS, idle_seconds() / 2)):
                async for data in response.aiter_bytes():
                    if len(body := body + data) > _MAX_ERROR_BYTES:
                        break
        await response.aclose()
        response._content = body


def read_error(response: Any) -> None:
    """`read_error_async` for a sync client."""
    if not response.is_success:
        body, deadline = b"", time.monotonic() + _ERROR_SECONDS
        with suppress(Exception):
            for data in response.iter_bytes():
                if len(body := body + data) > _MAX_ERROR_BYTES or time.monotonic() > deadline:
                    break
        response.close()
        response._content = body


class ErrorStatus(Exception):
    """The server answered with a redirect or an error."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(status)
        self.status, self.headers, self.body = status, headers, body[:_MAX_ERROR_BYTES]


class Rejection(ModelFailure):
    """A failure that came as an HTTP status, before any of the reply."""

    def __init__(self, response: ErrorStatus, target: ModelTarget) -> None:
        self.status, base = response.status, target.address.base
        self.is_anthropics = bool(_ANTHROPICS_FORM.search(response.body))
        """Whether the error has the form that the Messages API gives its own."""
        self.is_unknown_path = self.status in (404, 405) and b"model" not in response.body.lower()
        if self.status < 400:
            text = f"{base} redirects elsewhere (HTTP {self.status}), and a key never follows."
            super().__init__("bad_request", f"{text} Set {target.url_setting} to the final address.")
            return
        failure = errors.from_response(self.status, response.headers, response.body)
        text = str(failure)
        if self.status in (404, 405):
            text += f" (Check the model's name, and that {target.url_setting} is right: {base})"
        super().__init__(failure.kind, text, retry_after=failure.retry_after)
