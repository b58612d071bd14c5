"""Keep a retried `approve()` from approving a later call that nobody has seen.

A client's `approve()` names no approval, so a retry looks just like a decision on the next one. A gateway
therefore records each approval that it shows or decides, as a signal in the root run's history. Once a
run has such a record, an approval without one can be decided only by its id.
"""

from contextlib import suppress

from cachetools import LRUCache

from perdure.core import names
from perdure.core.approvals import AlreadyDecidedError, Approval
from perdure.core.errors import ApprovalError, PerdureError
from perdure.sdk.client.signals import Signals
from perdure.sdk.history.decisions import approval_states
from perdure.sdk.history.reader import HistoryReader
from perdure.sdk.history.records import Signal, Started


class SeenApprovals:
    """Records and checks which approvals clients have been shown. All gateways share the record."""

    def __init__(self, reader: HistoryReader, signals: Signals) -> None:
        self._reader, self._signals = reader, signals
        self._noted: LRUCache[str, bool] = LRUCache(10_000)

    async def note(self, *approvals: Approval) -> None:
        """Record that these approvals were shown to a client. A failed signal is ignored."""
        for approval_id in (each.id for each in approvals if not self._noted.get(each.id)):
            with suppress(PerdureError):  # The next call tries again.
                self._noted[approval_id] = await self._signals.send(
                    _root_of(approval_id), names.SEEN_SIGNAL, approval_id
                )

    async def latest(self, run_id: str) -> str:
        """The id of the approval in this run, or below it, that was shown last. Empty if none was."""
        async for _, record in self._reader.records_backwards(names.root_of(run_id)):
            if isinstance(record, Signal) and record.name == names.SEEN_SIGNAL:
                shown = str(await record.payload())
                if names.is_within(names.run_of(shown), run_id):
                    return shown
        return ""

    async def require(self, approval_id: str) -> None:
        """Raise `ApprovalError` if a decision that names no approval may be meant for an earlier one."""
        if self._noted.get(approval_id):
            return
        has_earlier, first = False, None
        async for _, record in self._reader.records_backwards(_root_of(approval_id)):
            if isinstance(record, Signal) and record.name == names.SEEN_SIGNAL:
                if await record.payload() == approval_id:
                    return
                has_earlier = True
            first = record if isinstance(record, Started) else first
        # Retention may have removed the history from before a continue-as-new, and its records with it.
        has_earlier = has_earlier or bool(first and (await first.input()).progress)
        if has_earlier:
            shown = await self.latest(_root_of(approval_id))
            state = (await approval_states(self._reader, [shown])).get(shown) if shown else None
            earlier = f"{AlreadyDecidedError(state.decision)} " if state and state.decision else ""
            raise ApprovalError(
                f"{earlier}The run now waits for another approval, which no client has been shown. "
                "Read its status or its stream, then decide again."
            )


def _root_of(approval_id: str) -> str:
    return names.root_of(names.run_of(approval_id))
