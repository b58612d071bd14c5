"""A model provider over real HTTP, which knows whose key pays for each call and can limit the rate."""

import time
from contextvars import ContextVar

from aiohttp import web
from notes import note

from perdure.testing import ModelServer

paying_key: ContextVar[str] = ContextVar("paying_key")
"""The API key of the request that a script is answering."""


class Provider(ModelServer):
    def __init__(self, scripts):
        super().__init__(scripts, record=False)
        self.requests_per_second = None
        """Above this rate it answers 429, and charges nothing."""
        self._accepted_at = 0.0

    async def _handle(self, request):
        if (rate := self.requests_per_second) and time.monotonic() < self._accepted_at + 1 / rate:
            note("refusal")
            error = {"message": "Rate limit reached.", "code": "rate_limit_exceeded"}
            return web.json_response({"error": error}, status=429)
        self._accepted_at = time.monotonic()
        paying_key.set(request.headers.get("Authorization", "").removeprefix("Bearer "))
        return await super()._handle(request)
