"""Read from a run's history what has become of its approvals. No worker is needed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from perdure.core import names
from perdure.core.approvals import Approval, Decision, decision_error
from perdure.core.events import Event
from perdure.sdk.history.reader import HistoryReader


@dataclass
class ApprovalState:
    """An approval and the decision that applies to it, worked out by the same rules as its workflow's."""

    approval: Approval
    decision: Decision | None = None
    """The first valid decision, unless its edit was refused."""
    is_closed: bool = False
    """The workflow has accepted the decision, or let the request expire."""
    refused_edits: list[tuple[Decision, str]] = field(default_factory=list)

    @property
    def has_unchecked_edit(self) -> bool:
        edit = self.decision.args if self.decision and self.decision.approved else None
        return edit not in (None, self.approval.args) and not self.is_closed

    def apply(self, time: datetime, record: Approval | Decision | Event) -> None:
        """Take in the next record about this approval."""
        if isinstance(record, Event):
            self.is_closed = True
        elif isinstance(record, Approval):
            if self.decision:
                self.refused_edits.append((self.decision, record.edit_error))
            self.approval, self.decision = record, None
        elif not (self.decision or self.is_closed or decision_error(self.approval, record, time)):
            self.decision = record.replace(at=record.at or time)


async def approval_states(
    reader: HistoryReader, ids: Collection[str], temporal_run: str = ""
) -> dict[str, ApprovalState]:
    """The states of some approvals of one run. Those that its retained history lacks are left out."""
    later: dict[str, list[tuple[datetime, Approval | Decision | Event]]] = {each: [] for each in ids}
    states: dict[str, ApprovalState] = {}
    async for time, record in reader.records_backwards(names.run_of(next(iter(ids))), temporal_run):
        if not isinstance(record, Approval | Decision | Event):
            continue
        about = record.approval_id if isinstance(record, Event) else record.id
        if about in later and isinstance(record, Approval) and not record.edit_error:
            states[about] = ApprovalState(record)
            for each in reversed(later.pop(about)):
                states[about].apply(*each)
            if not later:
                break
        elif about in later:
            later[about].append((time, record))
    return states
