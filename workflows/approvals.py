"""Hold a run for a person's decision.

A pending approval is a memo entry, so it can be read with no worker up. Each id is decided at
most once: the entry and its slot go with the first valid decision, and nothing is kept for later.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from perdure.core import names
from perdure.core.approvals import Approval, Decision, decision_error
from perdure.core.events import EventType
from perdure.workflows.backpressure import ByteSemaphore
from perdure.workflows.run_state import Halted, Run

_WAITING = SearchAttributeKey.for_bool(names.WAITING_ATTRIBUTE)


class PendingApprovals:
    """The approvals that one run is waiting for."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pending: dict[str, Approval] = {}
        self._decided: dict[str, Decision] = {}
        self._memo = ByteSemaphore()
        self._open = 0

    def receive(self, decision: Decision) -> None:
        """Accept a decision. One that is invalid, or whose approval is not pending, is ignored."""
        approval = self._pending.get(decision.id)
        if approval and not decision_error(approval, decision, workflow.now()):
            del self._pending[decision.id]
            self._decided[decision.id] = decision

    async def ask(self, timeout_seconds: float | None = None, **request: Any) -> Decision:
        """Post an approval with the fields in `request`, and wait. Expiry is returned as a rejection."""
        run = self._run
        approval_id = names.approval_id(run.id, workflow.uuid4().hex[:10])
        approval = Approval(id=approval_id, agent=run.agent.name, requested_at=workflow.now(), **request)
        async with self._memo.holding(approval):
            run.check()
            if timeout_seconds:
                approval = approval.replace(expires_at=workflow.now() + timedelta(seconds=timeout_seconds))
            self._post(approval)
            # Not `finally`: that also runs when a stopped worker's copy of the run is collected,
            # and its commands would go to whichever workflow the collecting thread is running.
            with suppress(TimeoutError, Halted):
                await run.until(lambda: approval_id in self._decided, timeout_seconds)
            self._withdraw(approval_id)
            run.check()
        about = {"approval_id": approval_id, "tool_name": approval.tool_name, "call_id": approval.call_id}
        if decision := self._decided.pop(approval_id, None):
            kind = EventType.APPROVED if decision.approved else EventType.REJECTED
            run.emit_event(kind, by=decision.by, content=decision.reason, args=decision.args, **about)
            return decision
        run.emit_event(EventType.EXPIRED, **about)
        return Decision(
            id=approval_id, approved=False, reason="The request expired before anyone decided it."
        )

    def _post(self, approval: Approval) -> None:
        self._pending[approval.id] = approval
        workflow.upsert_memo({names.APPROVAL_MEMO + approval.id: approval})
        self._open += 1
        if self._open == 1 and self._run.input.options.indexed:
            workflow.upsert_search_attributes([_WAITING.value_set(True)])

    def _withdraw(self, approval_id: str) -> None:
        self._pending.pop(approval_id, None)
        workflow.upsert_memo({names.APPROVAL_MEMO + approval_id: None})
        self._open -= 1
        if self._open == 0 and self._run.input.options.indexed:
            workflow.upsert_search_attributes([_WAITING.value_unset()])


def refusal(decision: Decision) -> str:
    """What a model or a caller is told of a rejection."""
    who = f" by {decision.by}" if decision.by else ""
    return f"Not approved{who}. {decision.reason}".strip()
