"""What tracing and metrics share: a hook for the end of a run, and labels for activity errors."""

import asyncio
import threading
from typing import Any

from cachetools import LRUCache
from temporalio import workflow
from temporalio.exceptions import ApplicationError
from temporalio.worker import ExecuteWorkflowInput, WorkflowInboundInterceptor

from perdure.activities.attempts import logger
from perdure.core import names
from perdure.core.runs import RunInput, RunOutcome

_reported: LRUCache[str, bool] = LRUCache(10_000)
_lock = threading.Lock()


def error_type(error: BaseException) -> str:
    """A short label for an error: `cancelled`, an `ApplicationError`'s type, or the class name."""
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return (error.type if isinstance(error, ApplicationError) else None) or type(error).__name__


class RunInterceptor(WorkflowInboundInterceptor):
    """Calls `ended` once for a run: not when it continues as new, and not on replay."""

    def ended(self, given: RunInput, outcome: RunOutcome) -> None:
        """Record the end of a run. Subclasses implement this."""
        raise NotImplementedError

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        try:
            result = await self.next.execute_workflow(input)
        except ApplicationError as error:
            self._report(input, error.details[0] if error.details else None)
            raise
        except asyncio.CancelledError:
            if not workflow.unsafe.is_replaying():
                self._report(input, workflow.memo_value(names.OUTCOME_MEMO, None, type_hint=RunOutcome))
            raise
        self._report(input, result)
        return result

    def _report(self, input: ExecuteWorkflowInput, outcome: object) -> None:
        if not isinstance(outcome, RunOutcome) or workflow.unsafe.is_replaying():
            return
        # A signal that arrives just as a run ends makes Temporal repeat the last workflow task.
        key = f"{type(self).__name__} {workflow.info().run_id}"
        with _lock:
            if _reported.get(key):
                return
            _reported[key] = True
        try:
            self.ended(input.args[0], outcome)
        except Exception:  # A user's span processor must not keep a run from ending.
            logger.exception("Run %s: its end could not be recorded.", outcome.run_id)
