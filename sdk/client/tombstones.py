"""Record that an execution is being deleted, as Temporal takes a minute or so to remove its history.

Until then it looks like one whose files were lost. A tombstone tells the two apart. It is a workflow that
no worker runs and that holds only the Temporal run id. It times out, and retention removes it.
"""

from contextlib import suppress
from datetime import timedelta

from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from perdure.core import names
from perdure.sdk.client.references import info_of
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader, refused


async def write(reader: HistoryReader, temporal_run: str) -> None:
    """Record that the execution with this Temporal run id is being deleted. Safe to repeat."""
    try:
        with suppress(WorkflowAlreadyStartedError):
            await reader.client.start_workflow(
                names.TOMBSTONE_WORKFLOW,
                id=_id(temporal_run),
                task_queue=names.CATALOG_QUEUE,
                execution_timeout=timedelta(minutes=1),
                rpc_timeout=RPC_TIMEOUT,
            )
    except RPCError as error:
        raise refused(reader.client, error) from None


async def exists(reader: HistoryReader, temporal_run: str) -> bool:
    """Whether the deletion of the execution with this Temporal run id has begun."""
    return await info_of(reader, _id(temporal_run)) is not None


def _id(temporal_run: str) -> str:
    return f"perdure-deleted-{temporal_run}"
