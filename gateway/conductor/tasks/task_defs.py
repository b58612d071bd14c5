"""The task definitions that clients register, kept in Temporal so that every gateway follows them.

Each is the memo of a workflow on a queue that nobody polls, as a catalog entry is its input.
"""

import time

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from perdure.activities.lru import Lru
from perdure.activities.rpc_errors import is_not_found
from perdure.core import names
from perdure.core.base import slug
from perdure.gateway.conductor.schemas import TaskDef
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader

_MEMO = "task_def"
_FRESH_SECONDS = 2
_LONGEST_DELAY_SECONDS = 3_600


class TaskDefs:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue
        self._read: Lru[tuple[float, TaskDef | None]] = Lru(entries=5_000, size=5_000)

    async def get(self, name: str, *, fresh: bool = False) -> TaskDef | None:
        kept = None if fresh else self._read.get(name)
        if kept and time.monotonic() - kept[0] < _FRESH_SECONDS:
            return kept[1]
        return self._keep(name, await self._stored(name))

    async def put(self, task_def: TaskDef) -> None:
        if await self._stored(task_def.name) != task_def:
            await self._client.start_workflow(
                names.TASK_DEF_WORKFLOW,
                id=self._id(task_def.name),
                task_queue=names.CATALOG_QUEUE,
                id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
                memo={_MEMO: task_def.model_dump()},
                rpc_timeout=RPC_TIMEOUT,
            )
        self._keep(task_def.name, task_def)

    def _keep(self, name: str, task_def: TaskDef | None) -> TaskDef | None:
        self._read.put(name, (time.monotonic(), task_def), 1)
        return task_def

    async def _stored(self, name: str) -> TaskDef | None:
        try:
            info = (
                await self._client.get_workflow_handle(self._id(name)).describe(rpc_timeout=RPC_TIMEOUT)
            ).raw_info
        except RPCError as error:
            if is_not_found(error):
                return None
            raise
        is_open = info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
        return await HistoryReader(self._client).memo(info.memo, _MEMO, TaskDef) if is_open else None

    def _id(self, name: str) -> str:
        return f"{self._task_queue}.task.{slug(name)}"


def retry_delay(task_def: TaskDef, failures: int) -> float:
    """The seconds to wait after this many failed attempts."""
    factors = {"FIXED": 1, "LINEAR_BACKOFF": failures, "EXPONENTIAL_BACKOFF": 2 ** min(failures - 1, 20)}
    return float(min(task_def.retry_delay_seconds * factors[task_def.retry_logic], _LONGEST_DELAY_SECONDS))
