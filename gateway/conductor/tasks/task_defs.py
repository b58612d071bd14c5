"""The task definitions that clients register, kept in Temporal so that every gateway follows them.

Each is stored in the memo of a workflow that stays open, on the catalog's task queue, which nobody polls.
"""

from contextlib import suppress

from cachetools import TTLCache
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy

from perdure.core import names
from perdure.core.base import slug
from perdure.gateway.conductor.schemas import TaskDef
from perdure.sdk.history.reader import RPC_TIMEOUT, HistoryReader

_FRESH_SECONDS = 2
_LONGEST_DELAY_SECONDS = 3_600


class TaskDefs:
    """Reads and writes task definitions, caching each for a few seconds."""

    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue
        self._read: TTLCache[str, TaskDef | None] = TTLCache(5_000, _FRESH_SECONDS)

    async def get(self, name: str, *, fresh: bool = False) -> TaskDef | None:
        """The definition registered under this name, if any. `fresh` bypasses the cache."""
        if not fresh:
            with suppress(KeyError):
                return self._read[name]
        found = self._read[name] = await self._stored(name)
        return found

    async def put(self, task_def: TaskDef) -> None:
        if await self._stored(task_def.name) != task_def:
            await self._client.start_workflow(
                names.TASK_DEF_WORKFLOW,
                id=self._id(task_def.name),
                task_queue=names.CATALOG_QUEUE,
                id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
                memo={names.TASK_DEF_MEMO: task_def.model_dump()},
                rpc_timeout=RPC_TIMEOUT,
            )
        self._read[task_def.name] = task_def

    async def _stored(self, name: str) -> TaskDef | None:
        return await HistoryReader(self._client).memo_if_open(self._id(name), names.TASK_DEF_MEMO, TaskDef)

    def _id(self, name: str) -> str:
        return f"{self._task_queue}.task.{slug(name)}"


def retry_delay(task_def: TaskDef, failures: int) -> float:
    """The seconds to wait after this many failed attempts."""
    factors = {"FIXED": 1, "LINEAR_BACKOFF": failures, "EXPONENTIAL_BACKOFF": 2 ** min(failures - 1, 20)}
    return float(min(task_def.retry_delay_seconds * factors[task_def.retry_logic], _LONGEST_DELAY_SECONDS))
