"""The activities that keep transcripts and conversations in order."""

from datetime import timedelta

from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowQueryFailedError
from temporalio.service import RPCError, RPCStatusCode

from perdure.activities.attempts import Attempt, failure
from perdure.activities.transcripts import Archive
from perdure.activities.views import NotReplayed, Views
from perdure.core import names
from perdure.core.errors import StoreError
from perdure.core.messages import SegmentRef
from perdure.core.runs import ConversationState
from perdure.core.work import TASK_TIMEOUT_SECONDS, Join, Seal


async def enqueue(client: Client, join: Join, queue: str) -> None:
    """Put a run in line for its conversation, opening the conversation if need be. Safe to repeat."""
    await client.start_workflow(
        names.CONVERSATION_WORKFLOW,
        ConversationState(),
        id=join.conversation,
        task_queue=queue,
        task_timeout=timedelta(seconds=TASK_TIMEOUT_SECONDS),
        start_signal=names.ENQUEUE_SIGNAL,
        start_signal_args=[join.run_id],
    )


class Upkeep:
    def __init__(self, archive: Archive, views: Views) -> None:
        self._archive, self._views = archive, views

    @activity.defn(name=names.SEAL_ACTIVITY)
    async def seal(self, seal: Seal) -> SegmentRef:
        with Attempt() as attempt:
            stored = (seal.head.length if seal.head else 0) - (seal.view.base.length if seal.view.base else 0)
            try:
                messages = await self._views.recorded(seal.view)
                return await self._archive.append(seal.scope, seal.head, messages[stored:])
            except (StoreError, RPCError, WorkflowQueryFailedError, NotReplayed) as error:
                raise attempt.decline(f"Could not store the transcript. {error}") from None

    @activity.defn(name=names.JOIN_ACTIVITY)
    async def join(self, join: Join) -> None:
        with Attempt() as attempt:
            await enqueue(activity.client(), join, attempt.info.task_queue)

    @activity.defn(name=names.AWAIT_CLOSED_ACTIVITY)
    async def await_closed(self, run_id: str) -> None:
        """Fail until the run has closed. Temporal's retries do the waiting, and add nothing to history."""
        try:
            status = (await activity.client().get_workflow_handle(run_id).describe()).status
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return
            raise
        if status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
            raise failure(
                f"Run {run_id} still has its turn.", "waiting", retry_in=min(activity.info().attempt, 10)
            )
