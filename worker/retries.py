"""Ride out Temporal's stalls, outages and rate limits by sending the same request again.

A request keeps its id from one try to the next, so Temporal applies a start or a signal only once,
however many copies reach it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode, ServiceClient

from perdure.activities.attempts import logger
from perdure.activities.backoff import delays
from perdure.activities.rpc_errors import is_not_found

T = TypeVar("T")

OUTAGE_SECONDS = 45.0
"""How long a request is tried while Temporal gives no answer: a stall of 30 s, and time to recover."""

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.1, 5.0
_QUIET_SECONDS = 10
_TRANSIENT = (
    *(RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED),
    *(RPCStatusCode.UNKNOWN, RPCStatusCode.INTERNAL, RPCStatusCode.ABORTED),
)

_warned: dict[str, float] = {}
"""When the log last said that an address is slow."""


def is_transient(error: RPCError) -> bool:
    """Whether the same request may succeed later."""
    if error.status == RPCStatusCode.NOT_FOUND:
        return not is_not_found(error)
    return error.status in _TRANSIENT or _is_rate_limit(error)


def _is_rate_limit(error: RPCError) -> bool:
    # gRPC gives the same status to a message that is too large.
    return error.status == RPCStatusCode.RESOURCE_EXHAUSTED and "larger than max" not in error.message


async def retried(
    request: Callable[[], Awaitable[T]], address: str, *, when: Callable[[RPCError], bool] = is_transient
) -> T:
    """Make a request, and repeat it with growing pauses while its error satisfies `when`.

    A rate limit is waited out however long it lasts. Other errors are raised after `OUTAGE_SECONDS`.
    """
    began = answered = time.monotonic()
    pauses = delays(_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS)
    while True:
        try:
            return await request()
        except RPCError as error:
            now = time.monotonic()
            if _is_rate_limit(error):
                answered = now
            elif not when(error) or now - answered > OUTAGE_SECONDS:
                raise
            if now - began > _QUIET_SECONDS and now - _warned.get(address, -60) > 60:
                _warned[address] = now
                logger.warning("Temporal at %s is not taking requests (%s). Still trying.", address, error)
        await asyncio.sleep(next(pauses))


def retrying(client: Client) -> Client:
    """A client on the same connection, whose retryable requests go through `retried`."""
    config = client.config(active_config=True)
    config["service_client"], config["plugins"] = _RetryingService(client.service_client), []
    return Client(**config)


class _RetryingService(ServiceClient):
    """Replaces the SDK's own retries, which stop after 10 s and never follow a timeout."""

    def __init__(self, inner: ServiceClient) -> None:
        super().__init__(inner.config)
        self._inner = inner

    @property
    def worker_service_client(self) -> Any:
        return self._inner.worker_service_client

    def update_rpc_metadata(self, metadata: Mapping[str, str | bytes]) -> None:
        self._inner.update_rpc_metadata(metadata)

    def update_api_key(self, api_key: str | None) -> None:
        self._inner.update_api_key(api_key)

    async def _rpc_call(self, rpc: str, req: Any, *args: Any, retry: bool, **options: Any) -> Any:
        # The SDK hands an eager start's first task to the local worker only on its own retrying path.
        is_eager = getattr(req, "request_eager_execution", False)
        once = partial(self._inner._rpc_call, rpc, req, *args, retry=is_eager, **options)
        return await (retried(once, self.config.target_host) if retry else once())
