"""Offer Temporal activities to Conductor clients as worker tasks, and complete them with the results.

A call with effect `once`, as every approved call is, goes to at most one client and is never retried.
Temporal holds the state of each call. What the bridge keeps in memory only makes it faster.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.activities.ancestors import HELD, must_wait
from perdure.activities.attempts import LATE
from perdure.activities.backoff import delays
from perdure.activities.redaction import remember
from perdure.activities.storage.transcripts import TranscriptStore
from perdure.adapters.conductor import task_input, task_outcome
from perdure.adapters.conductor.tasks import CONTEXT_KEY, RETRIES
from perdure.core import limits, names
from perdure.core.activity_io import REMOTE_LEASE_SECONDS, Call, CallResult, unknown_outcome
from perdure.core.base import slug
from perdure.core.errors import PerdureError, RunNotFoundError, StoreError
from perdure.gateway.conductor.schemas import Task, TaskDef, TaskUpdate
from perdure.gateway.conductor.tasks.jobs import Job
from perdure.gateway.conductor.tasks.polls import Polls
from perdure.gateway.conductor.tasks.task_defs import TaskDefs, retry_delay
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.history.reader import HistoryReader

DEFAULT_LEASE_SECONDS = 30
"""The lease of a task with no registered `responseTimeoutSeconds`."""
_GRACE_SECONDS = 10
_CHECK_SECONDS = 5
_SHORTEST_POLL_SECONDS = 0.01
_RETRY_LOGIC = {logic.lower(): logic for logic in ("FIXED", "LINEAR_BACKOFF", "EXPONENTIAL_BACKOFF")}
_NO_CLIENT = "No client is polling for {!r}."


@dataclass(frozen=True)
class _Offer:
    """A job that is ready for a client, with the task that the client gets."""

    job: Job
    task: Task
    lease_seconds: float


def client_queue(settings: GatewaySettings, task: str, domain: str = "") -> str:
    """The Temporal task queue for a Conductor task name and domain."""
    return settings.task_queue + names.CLIENT_QUEUE_MARK + ".".join(map(slug, filter(None, (task, domain))))


class Bridge:
    """Serves clients' polls and task updates, and watches the leases of the tasks that it handed out."""

    def __init__(self, client: Client, transcripts: TranscriptStore, settings: GatewaySettings) -> None:
        self.task_defs = TaskDefs(client, settings.task_queue)
        self._reader, self._transcripts, self._settings = HistoryReader(client), transcripts, settings
        self._polls = Polls(client, self._prepare, self._give_back)
        self._watched: dict[str, tuple[Call, asyncio.Task[None]]] = {}
        # Any gateway may get a result that repeats a secret which another handed out.
        offered = {name: os.environ.get(name, "").strip() for name in settings.client_secrets}
        self._secrets = {name: remember(value) for name, value in offered.items() if value}

    async def poll(
        self, name: str, domain: str, count: int, seconds: float, has_left: Callable[[], Awaitable[bool]]
    ) -> list[Task]:
        """Take up to `count` tasks, waiting up to `seconds` for the first.

        A poll in a domain also gets tasks that have none, since clients differ in which tools they poll
        for in a run's domain. If `has_left` says that the client disconnected, the tasks go back to
        Temporal.
        """
        queues = list(dict.fromkeys(client_queue(self._settings, name, each) for each in (domain, "")))
        offers: list[_Offer] = []
        while len(offers) < count:
            wait_seconds = max(0 if offers else seconds, _SHORTEST_POLL_SECONDS)
            if not (offer := await self._polls.take(queues, wait_seconds)):
                break
            offers.append(offer)
        if offers and await has_left():
            await asyncio.gather(*map(self._give_back, offers))
            return []
        for offer in offers:
            self._watched[offer.job.id] = (offer.job.call, asyncio.create_task(self._watch(offer)))
        return [_in_domain(offer, domain) for offer in offers]

    async def update(self, update: TaskUpdate) -> None:
        """Apply a client's report. A repeated or outdated one changes nothing."""
        call, watch = self._watched.get(update.task_id, (None, None))
        if not (job := await Job.find(self._reader, update.task_id, call)):
            return
        if update.status == "COMPLETED":  # Accepted even from an abandoned attempt, to save a retry.
            await self._finish(job, update)
        elif not job.is_current:
            return
        elif update.status == "IN_PROGRESS":
            return await self._go_on(job, update)
        elif update.status != "FAILED" or not await self._retry(job, _reason(update)):
            await self._finish(job, update)
        if watch:
            watch.cancel()
            self._watched.pop(update.task_id, None)

    async def close(self) -> None:
        """Stop polling and watching leases. Clients keep their tasks, and can report to any gateway."""
        for _, watch in self._watched.values():
            watch.cancel()
        await self._polls.close()

    async def _prepare(self, polled: PollActivityTaskQueueResponse) -> _Offer | None:
        """Turn a polled activity into an offer. Returns None if it gave the job back or ended it instead."""
        if not (job := await Job.polled(self._reader, polled)):
            return None
        call, name = job.call, job.call.function.name
        try:
            task_def = await self._task_def(job, fresh=job.spent > 0)
            messages = await self._transcripts.messages(call.transcript) if call.transcript else ()
            # A job waits in Temporal until a client polls, so its run may be cancelled or paused by now.
            waited = polled.started_time.ToDatetime() - polled.scheduled_time.ToDatetime()
            is_held = await must_wait(self._reader.client, job.run_id, call, is_late=waited > LATE)
        except (RPCError, StoreError) as error:
            await job.give_back(str(error), 1)
            return None
        if is_held:
            await (job.give_back(HELD, 1) if job.spent else job.finish(CallResult(status="held")))
            return None
        if job.spent > _retries(job, task_def):
            await job.finish(_unknown(job, "its client or its gateway was lost"))
            return None
        lease = task_def.response_timeout_seconds or DEFAULT_LEASE_SECONDS
        wanted = call.function.config.get("credentials", ())
        task = Task(
            task_id=job.id,
            task_type=name,
            reference_task_name=reference(call.call_id) if call.call_id else name,
            workflow_instance_id=job.run_id,
            status="IN_PROGRESS",
            input_data=task_input(call, messages=messages),
            # Clients renew just before this, so it must be well within the activity's heartbeat timeout.
            response_timeout_seconds=max(1, round(min(lease, DEFAULT_LEASE_SECONDS))),
            retry_count=job.spent,
            runtime_metadata={key: self._secrets[key] for key in wanted if key in self._secrets} or None,
        )
        return _Offer(job, task, max(lease, 1))

    async def _give_back(self, offer: _Offer) -> None:
        await offer.job.give_back(_NO_CLIENT.format(offer.task.task_type))

    async def _task_def(self, job: Job, *, fresh: bool) -> TaskDef:
        """The registered task definition, overridden by any retry settings in the agent's config."""
        name, function = job.call.function.name, job.call.function
        task_def = await self.task_defs.get(name, fresh=fresh) or TaskDef(name=name)
        own = {
            "retry_count": None if function.retries == RETRIES else function.retries,
            "retry_delay_seconds": function.config.get("retry_delay_seconds"),
            "retry_logic": _RETRY_LOGIC.get(str(function.config.get("retry_policy")).lower()),
        }
        return task_def.model_copy(update={key: value for key, value in own.items() if value is not None})

    async def _go_on(self, job: Job, update: TaskUpdate) -> None:
        """Handle an IN_PROGRESS update: time the call out, requeue it for later, or extend its lease."""
        if job.is_overdue:
            await job.finish(_timed_out(job))
        elif update.callback_after_seconds and not update.extend_lease and job.call.function.effect != "once":
            await job.give_back("Its client asked to be called back.", update.callback_after_seconds)
        else:
            await job.renew(by_client=True)

    async def _retry(self, job: Job, why: str) -> bool:
        """Fail this attempt so that Temporal retries it, if retries remain. Returns whether it did."""
        task_def = await self._task_def(job, fresh=True)
        if may_retry := job.spent < _retries(job, task_def):
            await job.retry(f"{task_def.name!r} failed: {why}", retry_delay(task_def, job.spent + 1))
        return may_retry

    async def _finish(self, job: Job, update: TaskUpdate) -> None:
        call, given = job.call, update.output_data
        output = given if isinstance(given, dict) else {} if given is None else {"result": given}
        outcome = task_outcome(call, update.status, output, _reason(update))
        is_large = call.role == "tool" and len(outcome.value.encoded()) >= limits.INLINE_RESULT_BYTES
        scope, pauses = call.lineage.scope or names.root_of(job.run_id), delays(0.5, _CHECK_SECONDS)
        while True:
            try:
                value = (
                    await self._transcripts.store_value(scope, outcome.value) if is_large else outcome.value
                )
                return await job.finish(outcome.replace(value=value))
            except StoreError:
                # A client sends a result only a few times, so it is held here until the store is back.
                if not (current := await Job.find(self._reader, job.id, call)):
                    return
                if job.is_current:
                    await current.renew(by_client=True)
                await asyncio.sleep(next(pauses))

    async def _watch(self, offer: _Offer) -> None:
        """Enforce a client's lease, which may be shorter or longer than the activity's heartbeat timeout.

        This heartbeats for the client while the lease lasts, and retries or ends the call once it
        expires.
        """
        first, heard = offer.job, time.monotonic()
        max_silence = offer.lease_seconds + min(offer.lease_seconds, _GRACE_SECONDS)
        renewals, renewed = first.lease.renewals, heard
        try:
            while True:
                await asyncio.sleep(min(_CHECK_SECONDS, max_silence / 2, first.call.function.timeout_seconds))
                try:
                    job = await Job.find(self._reader, first.id, first.call)
                    if not (job and job.is_current):
                        return
                    now = time.monotonic()
                    if job.lease.renewals != renewals:
                        renewals, heard, renewed = job.lease.renewals, now, now
                    if job.is_overdue:
                        await job.finish(_timed_out(job))
                    elif now - heard > max_silence and not await self._retry(job, "its client was lost."):
                        await job.finish(_unknown(job, "its client was lost"))
                    elif now - heard <= max_silence and now - renewed > REMOTE_LEASE_SECONDS / 3:
                        await job.renew(by_client=False)
                        renewed = now
                except RunNotFoundError:
                    return
                except (PerdureError, RPCError):
                    heard = time.monotonic()  # An outage blocks the client's renewals too.
        finally:
            self._watched.pop(first.id, None)


def reference(call_id: str) -> str:
    """A tool call's task reference name. Clients count a task as a tool call only if it starts `call_`."""
    return f"call_{call_id.removeprefix('call_')}"


def _retries(job: Job, task_def: TaskDef) -> int:
    return 0 if job.call.function.effect == "once" else task_def.retry_count


def _unknown(job: Job, cause: str) -> CallResult:
    return CallResult.of(job.call, "unknown", unknown_outcome(cause))


def _timed_out(job: Job) -> CallResult:
    return _unknown(job, f"it timed out after {job.call.function.timeout_seconds:g} s")


def _reason(update: TaskUpdate) -> str:
    return str(update.reason_for_incompletion)


def _in_domain(offer: _Offer, domain: str) -> Task:
    """The offer's task. For a tool polled in a domain, the domain and the tool's context are added.

    The npm client gives a stateful run's tools their context only from `CONTEXT_KEY`.
    """
    call, data = offer.job.call, offer.task.input_data
    if not domain or call.role != "tool":
        return offer.task
    about = {"executionId": offer.job.run_id, "agentName": call.agent, "sessionId": call.lineage.session_id}
    context = {**about, "metadata": call.lineage.context, "state": call.state}
    return offer.task.model_copy(update={"domain": domain, "input_data": {**data, CONTEXT_KEY: context}})
