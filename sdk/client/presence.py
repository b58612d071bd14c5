"""Show which versions of an agent have a live worker, at no cost in billed actions.

Each version has a task queue that never holds a task. Its workers poll that queue, and Temporal tells
anyone who has polled it and when. A worker that stops polls once more, under a name that says so. A note that
must be readable without an encryption key is shown in the same way, as part of the poller's name.
"""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.activities.attempts import logger
from perdure.activities.backoff import delays
from perdure.core import names
from perdure.core.errors import PerdureError
from perdure.sdk.history.reader import HistoryReader
from perdure.worker.loops import LoopThread

RENEW_SECONDS = 20.0
LIVE = timedelta(seconds=25)
"""A worker that has polled within this time is live."""

_POLL = timedelta(seconds=15)
_STALLED = timedelta(seconds=75)
"""Workers that have all been silent for less than this may only be stalled."""
_NEVER = datetime(1970, 1, 1, tzinfo=UTC)
_SHOWN_WITHIN_SECONDS = 1
_LEFT = " (left)"
_NOTE = " note="


class _Sign(NamedTuple):
    """What a worker shows: the version or other subject whose queue it polls, and perhaps a note."""

    subject: str
    note: str = ""

    def name(self, who: str) -> str:
        return who + _NOTE + self.note if self.note else who


async def first_live(reader: HistoryReader, versions: Sequence[str]) -> int:
    """The index of the first of these versions that has a live worker, or 0 if none has."""
    if len(versions) == 1 or await _last_seen(reader, versions[0]) > datetime.now(UTC) - LIVE:
        return 0
    return next((index for index, is_live in enumerate(await liveness(reader, versions)) if is_live), 0)


async def liveness(reader: HistoryReader, versions: Sequence[str]) -> list[bool]:
    """Whether each version has a live worker. A stall silences all, so each is compared with the rest."""
    seen = await asyncio.gather(*(_last_seen(reader, version) for version in versions))
    is_any_live = max(seen) > datetime.now(UTC) - _STALLED
    return [is_any_live and time > max(seen) - LIVE for time in seen]


async def live_notes(reader: HistoryReader, subject: str) -> list[tuple[str, str]]:
    """The notes that live workers show on a subject, each after the identity of its worker's client."""
    polls, since = await reader.pollers(names.presence_queue(subject)), datetime.now(UTC) - LIVE
    recent = (name.rpartition(_NOTE) for name, time in polls.items() if time > since)
    return [(who.rpartition(" ")[0], note) for who, _, note in recent if who and who + _LEFT not in polls]


async def _last_seen(reader: HistoryReader, version: str) -> datetime:
    polls = await reader.pollers(names.presence_queue(version))
    staying = (time for who, time in polls.items() if not who.endswith(_LEFT) and who + _LEFT not in polls)
    return max(staying, default=_NEVER)


class Presence:
    """Keeps one runtime's agents shown as live, from a thread that no user code can block."""

    def __init__(self, client: Client) -> None:
        self._client, self._reader = client, HistoryReader(client)
        self._thread = LoopThread("perdure-presence")
        self._stays: dict[str, asyncio.Task[None]] = {}

    async def show(self, agent: str, version: str, renew: Callable[[], Awaitable[str]]) -> None:
        """Show a version as live, in place of any other that this runtime had of the agent.

        `renew` is called now and then, to restore the version's catalog entry and give its id.
        """

        async def renewed() -> _Sign:
            return _Sign(await renew())

        await self._thread.call(self._show(agent, _Sign(version), renewed))

    async def show_note(self, subject: str, note: str, renew: Callable[[], Awaitable[str]]) -> None:
        """Show a note for `live_notes`. `renew` is called at once, and now and then, to update it."""

        async def renewed() -> _Sign:
            return _Sign(subject, await renew())

        await self._thread.call(self._show(subject, _Sign(subject, note), renewed))

    async def close(self) -> None:
        """Show that this runtime serves its agents no longer."""
        await self._thread.call(self._end())
        self._thread.stop()

    async def _show(self, key: str, sign: _Sign, renew: Callable[[], Awaitable[_Sign]]) -> None:
        earlier, shown = self._stays.get(key), asyncio.Event()
        self._stays[key] = asyncio.create_task(self._stay(sign, renew, shown))
        await shown.wait()
        if earlier:
            earlier.cancel()
            await asyncio.wait([earlier])

    async def _end(self) -> None:
        for stay in self._stays.values():
            stay.cancel()
        await asyncio.gather(*self._stays.values(), return_exceptions=True)

    async def _stay(self, sign: _Sign, renew: Callable[[], Awaitable[_Sign]], shown: asyncio.Event) -> None:
        """Poll until cancelled, and then say so."""
        who = f"{self._client.identity} {secrets.token_hex(4)}"
        polling = asyncio.create_task(self._poll(sign.subject, sign.name(who)))
        try:
            await self._until_listed(sign.subject, sign.name(who))
            shown.set()
            for pause in itertools.chain([0.0] if sign.note else [], itertools.repeat(RENEW_SECONDS)):
                await asyncio.sleep(pause)
                try:
                    renewed = await renew()
                except Exception as error:
                    logger.debug("Could not renew what this worker shows: %s", error)
                    continue
                if renewed != sign:
                    polling.cancel()
                    sign = renewed
                    polling = asyncio.create_task(self._poll(sign.subject, sign.name(who)))
        finally:
            shown.set()
            polling.cancel()
            leaving = asyncio.create_task(self._poll(sign.subject, who + _LEFT))
            await self._until_listed(sign.subject, who + _LEFT)
            leaving.cancel()

    async def _poll(self, subject: str, who: str) -> None:
        request = PollActivityTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=names.presence_queue(subject)),
            identity=who,
        )
        pauses = delays(0.2, 5)
        while True:
            with suppress(RPCError):
                await self._client.workflow_service.poll_activity_task_queue(request, timeout=_POLL)
                pauses = delays(0.2, 5)
            await asyncio.sleep(next(pauses))

    async def _until_listed(self, subject: str, who: str) -> None:
        """Wait briefly for a poll to reach Temporal, so that the caller's next run is placed by it."""
        with suppress(TimeoutError, PerdureError):
            async with asyncio.timeout(_SHOWN_WITHIN_SECONDS):
                for pause in delays(0.005, 0.5):
                    await asyncio.sleep(pause)
                    if who in await self._reader.pollers(names.presence_queue(subject)):
                        return
