"""Remove runs and conversations, with their files in the payload store."""

from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    TerminateWorkflowExecutionRequest,
)

from perdure.activities.storage.blobs import Blobs
from perdure.core import names
from perdure.core.errors import DefinitionError, PerdureError, RunNotFoundError
from perdure.sdk.client.claims import Claims
from perdure.sdk.history.export import histories_of
from perdure.sdk.history.listing import Filter, listed
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.history.records import Signal
from perdure.sdk.history.status import describe_open, summary_of


async def delete_run(reader: HistoryReader, blobs: Blobs, run_id: str) -> int:
    """Delete an ended root run, its sub-agents and its files, and return the number of runs.

    Messages that the run added to a conversation belong to that conversation, and stay.
    """
    if run_id != names.root_of(run_id):
        raise PerdureError(f"{run_id} is part of run {names.root_of(run_id)}. Delete that one.")
    if not (await summary_of(reader, (await reader.describe(run_id)).workflow_execution_info)).is_complete:
        raise PerdureError(f"Run {run_id} has not ended. Cancel it first.")
    runs = [
        (history.workflow_id, temporal_run) async for temporal_run, history in histories_of(reader, run_id)
    ]
    run_ids = {workflow_id for workflow_id, _ in runs}
    if await describe_open(reader, run_ids):
        raise PerdureError(
            f"Sub-agents of run {run_id} are still stopping. Try again once a worker has ended them."
        )
    await blobs.delete(run_id)
    # The root goes last, so that a deletion which was cut short can be run again.
    for workflow_id, temporal_run in reversed(runs):
        await _delete(reader, workflow_id, temporal_run)
    return len(run_ids)


async def delete_conversation(
    reader: HistoryReader, blobs: Blobs, claims: Claims, agent: str, session_id: str, tenant: str
) -> int:
    """Delete a conversation, its files and its retained runs, and return the number of runs."""
    if not (isinstance(agent, str) and agent and session_id):
        raise DefinitionError("Name the conversation by its root agent and its session_id.")
    session_id, tenant = str(session_id), str(tenant or "")
    scoped = await claims.find("agent", agent)
    conversation = names.conversation_id(agent, scoped.name, tenant, session_id)
    # Temporal's visibility list lags, so the conversation's own record of its runs is read too.
    wanted, run_ids = Filter(agent=agent, session_id=session_id), await _joined(reader, conversation)
    # A run that names no application is that of the one with the agent's plain name.
    apps = (scoped.app, "") if scoped.name == agent else (scoped.app,)
    async for info in listed(reader, wanted.query):
        label, run_id = await reader.label(info.memo), info.execution.workflow_id
        if wanted.admits(run_id, label) and label.tenant == tenant and label.app in apps:
            run_ids.add(run_id)
    if still_open := await describe_open(reader, run_ids):
        run_id = still_open[0].workflow_execution_info.execution.workflow_id
        raise PerdureError(f"Run {run_id} of the conversation has not ended. Cancel it first.")
    deleted = 0
    for run_id in run_ids:
        with suppress(RunNotFoundError):
            deleted += await delete_run(reader, blobs, run_id)
    earlier = [info.execution.run_id async for info in listed(reader, f"WorkflowId = '{conversation}'")]
    with suppress(RunNotFoundError):
        # Deletion takes a while, and a run that began meanwhile must not be handed the old transcript.
        ending = TerminateWorkflowExecutionRequest(
            namespace=reader.client.namespace, workflow_execution=WorkflowExecution(workflow_id=conversation)
        )
        await reader.ask(conversation, reader.client.workflow_service.terminate_workflow_execution, ending)
    for temporal_run in ("", *earlier):
        with suppress(RunNotFoundError):
            await _delete(reader, conversation, temporal_run)
    await blobs.delete(conversation)
    return deleted


async def _joined(reader: HistoryReader, conversation: str) -> set[str]:
    """The ids of the runs that have joined a conversation, from its history."""
    return {
        str(await record.payload())
        async for _, record in reader.records_backwards(conversation)
        if isinstance(record, Signal) and record.name == names.ENQUEUE_SIGNAL
    }


async def _delete(reader: HistoryReader, workflow_id: str, temporal_run: str) -> None:
    execution = WorkflowExecution(workflow_id=workflow_id, run_id=temporal_run)
    request = DeleteWorkflowExecutionRequest(namespace=reader.client.namespace, workflow_execution=execution)
    await reader.ask(workflow_id, reader.client.workflow_service.delete_workflow_execution, request)
