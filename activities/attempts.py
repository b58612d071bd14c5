"""One attempt of an activity: its heartbeats, and what it knows of the attempts before it.

Temporal retries without limit, and the activity does the counting in its heartbeat details. That
lets a worker decline an attempt, or give one up as it shuts down, without using up any bound.
"""

import asyncio
import logging
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from perdure.activities.redaction import scrub_error
from perdure.core.activity_io import HeartbeatDetails
from perdure.core.base import encodable

logger = logging.getLogger("perdure")

MAX_LOST = 20
"""How many attempts may be lost with their worker, so that a call which crashes workers ends at last."""

LATE = timedelta(seconds=1)

_HEARTBEAT_SECONDS = 1.0
_TIMEOUT = timedelta(seconds=5)
_STALE = timedelta(seconds=2)


def safe_error_text(text: str) -> str:
    """Mask secrets in an error's text and shorten it, so that history may hold it."""
    return encodable(scrub_error(text))[:4_000]


def failure(message: str, kind: str, *, retry_in: float | None = None) -> ApplicationError:
    """An activity error, retryable only if `retry_in` gives a delay in seconds.

    It is marked benign so that Temporal does not log it: these errors are expected, and shown in
    status.
    """
    return ApplicationError(
        safe_error_text(message),
        type=kind,
        non_retryable=retry_in is None,
        next_retry_delay=None if retry_in is None else timedelta(seconds=max(retry_in, 0.001)),
        category=ApplicationErrorCategory.BENIGN,
    )


class Attempt:
    """The current attempt of an activity. As a context manager, it heartbeats every second.

    A local activity, or one that ends within a second, sends no periodic heartbeat.
    """

    def __init__(self) -> None:
        self.info = activity.info()
        self.run_id = self.info.workflow_id or ""
        details = self.info.heartbeat_details
        before = self.before = HeartbeatDetails.model_validate(details[0]) if details else _FIRST
        self.details = (
            HeartbeatDetails(declined=before.declined, raised=before.raised, is_unsure=before.is_unsure)
            if details
            else _FIRST
        )
        self.spent = self.info.attempt - 1 - before.declined
        """Earlier attempts that may have done something."""
        self.lost = self.spent - before.raised
        """Earlier attempts that ended without reporting, as when their worker died."""
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if not self.info.is_local:
            self._timer = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self.send)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def send(self, **changes: Any) -> None:
        """Update the heartbeat details, heartbeat at once, and restart the timer."""
        self.details = self.details.replace(**changes)
        if not self.info.is_local:
            activity.heartbeat(self.details)
            self.__exit__()
            self.__enter__()

    @property
    def is_unclaimed(self) -> bool:
        """Whether workers have declined for so long that the one with the run's own code must be gone."""
        return self.details.declined >= 10 and datetime.now(UTC) - self.info.scheduled_time > _TIMEOUT

    @property
    def is_late(self) -> bool:
        """Whether the activity waited for a worker, so that its run may have been cancelled meanwhile."""
        return self.info.started_time - self.info.scheduled_time > LATE

    async def confirm(self) -> None:
        """Raise a decline if the attempt is old, as after a freeze, and Temporal does not confirm it."""
        if self.info.is_local or datetime.now(UTC) - self.info.started_time < _STALE:
            return
        own = activity.client().get_async_activity_handle(task_token=self.info.task_token)
        try:
            await own.heartbeat(self.details, rpc_timeout=_TIMEOUT)
        except (RPCError, AsyncActivityCancelledError):
            raise self.decline("The call reached its worker too late.") from None

    def decline(self, why: str) -> ApplicationError:
        """The error to raise to hand the attempt back, without counting it against any retry limit."""
        self.send(declined=self.details.declined + 1, text="", note="")
        return failure(why, "declined", retry_in=min(0.05 * self.details.declined, 10))

    def retry(self, why: str, kind: str, delay: float) -> ApplicationError:
        """The error to raise to count a failed attempt and try again after `delay` seconds."""
        self.send(raised=self.details.raised + 1, text="", note="")
        logger.info("Run %s: %s Trying again in %.1f s.", self.run_id, safe_error_text(why), delay)
        return failure(why, kind, retry_in=delay)


_FIRST = HeartbeatDetails()
