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
"""Attempts that may end with their worker, so that a step which kills workers cannot go on for ever."""

_BEAT_SECONDS = 1.0
_TIMEOUT = timedelta(seconds=5)
_STALE = timedelta(seconds=2)


def safe_error_text(text: str) -> str:
    """An error's text as history may hold it."""
    return encodable(scrub_error(text))[:4_000]


def failure(message: str, kind: str, *, retry_in: float | None = None) -> ApplicationError:
    """An error for Temporal, which logs none of these: they are expected, and shown in status."""
    return ApplicationError(
        safe_error_text(message),
        type=kind,
        non_retryable=retry_in is None,
        next_retry_delay=None if retry_in is None else timedelta(seconds=max(retry_in, 0.001)),
        category=ApplicationErrorCategory.BENIGN,
    )


class Attempt:
    """Heartbeats for as long as it is entered. A quick activity sends none."""

    def __init__(self) -> None:
        self.info = activity.info()
        self.run_id = self.info.workflow_id or ""
        details = self.info.heartbeat_details
        before = self.before = HeartbeatDetails.model_validate(details[0]) if details else _FIRST
        self.beat = HeartbeatDetails(declined=before.declined, raised=before.raised) if details else _FIRST
        self.spent = self.info.attempt - 1 - before.declined
        """Earlier attempts that may have done something."""
        self.lost = self.spent - before.raised
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if not self.info.is_local:
            self._timer = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self.send)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def send(self, **changes: Any) -> None:
        self.beat = self.beat.replace(**changes)
        if not self.info.is_local:
            activity.heartbeat(self.beat)
            self.__exit__()
            self.__enter__()

    @property
    def is_unclaimed(self) -> bool:
        """Whether workers have declined for so long that the best suited one must be gone."""
        return self.beat.declined >= 10 and datetime.now(UTC) - self.info.scheduled_time > _TIMEOUT

    async def confirm(self) -> None:
        """Decline an attempt that came late and may have been given up, as when this worker was frozen."""
        if self.info.is_local or datetime.now(UTC) - self.info.started_time < _STALE:
            return
        own = activity.client().get_async_activity_handle(task_token=self.info.task_token)
        try:
            await own.heartbeat(self.beat, rpc_timeout=_TIMEOUT)
        except (RPCError, AsyncActivityCancelledError):
            raise self.decline("The call reached its worker too late.") from None

    def decline(self, why: str) -> ApplicationError:
        self.send(declined=self.beat.declined + 1, text="", note="")
        return failure(why, "declined", retry_in=min(0.05 * self.beat.declined, 10))

    def retry(self, why: str, kind: str, delay: float) -> ApplicationError:
        self.send(raised=self.beat.raised + 1, text="", note="")
        logger.info("Run %s: %s Trying again in %.1f s.", self.run_id, safe_error_text(why), delay)
        return failure(why, kind, retry_in=delay)


_FIRST = HeartbeatDetails()
