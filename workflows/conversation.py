"""A conversation: a workflow that stays open, holds the transcript and lets runs speak in order.

It never closes, so it outlives the namespace's retention. It holds only a reference to the
latest segment, so its size does not grow with what was said.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from perdure.core import names
from perdure.core.runs import ConversationState, Leave

_PATIENCE_SECONDS = 2
_REMEMBERED = 50
_HISTORY_EVENTS = 1_000


@workflow.defn(name=names.CONVERSATION_WORKFLOW, sandboxed=False)
class ConversationWorkflow:
    @workflow.init
    def __init__(self, state: ConversationState) -> None:
        self._transcript = state.transcript
        self._queue = list(state.queue)
        """The first is the run whose turn it is."""
        self._finished = state.finished

    @workflow.run
    async def run(self, state: ConversationState) -> None:
        while workflow.info().get_current_history_length() < _HISTORY_EVENTS:
            await workflow.wait_condition(lambda: bool(self._queue))
            speaker = self._queue[0]
            with suppress(FailureError):  # The run has already ended.
                await workflow.get_external_workflow_handle(speaker).signal(
                    names.TURN_SIGNAL, self._transcript
                )
                await self._until_done(speaker)
            self._release(speaker)
        workflow.continue_as_new(
            ConversationState(transcript=self._transcript, queue=tuple(self._queue), finished=self._finished)
        )

    async def _until_done(self, speaker: str) -> None:
        """Wait for the run to leave. If others are kept waiting, also watch for it being terminated."""

        def left() -> bool:
            return speaker not in self._queue[:1]

        await workflow.wait_condition(lambda: left() or len(self._queue) > 1)
        if not left():
            with suppress(asyncio.TimeoutError):
                await workflow.wait_condition(left, timeout=_PATIENCE_SECONDS)
        if left():
            return
        watch = workflow.start_activity(
            names.AWAIT_CLOSED_ACTIVITY,
            speaker,
            start_to_close_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
        )
        await workflow.wait_condition(lambda: left() or watch.done())
        watch.cancel()
        await asyncio.gather(watch, return_exceptions=True)

    def _release(self, run_id: str) -> None:
        if run_id in self._queue:
            self._queue.remove(run_id)
            self._finished = (*self._finished, run_id)[-_REMEMBERED:]

    @workflow.signal(name=names.ENQUEUE_SIGNAL)
    def enqueue(self, run_id: str) -> None:
        if run_id not in self._queue and run_id not in self._finished:
            self._queue.append(run_id)

    @workflow.signal(name=names.LEAVE_SIGNAL)
    def leave(self, leave: Leave) -> None:
        if leave.run_id in self._queue[:1]:
            self._transcript = leave.transcript
            self._release(leave.run_id)
