"""What a conversation keeps between its runs."""

from perdure.core.base import Frozen
from perdure.core.messages import Transcript


class ConversationSnapshot(Frozen):
    """What a run leaves to its conversation, and the next run is given with its turn."""

    run_id: str = ""
    transcript: Transcript = Transcript()
    context_tokens: int = 0
    """The size of the latest model request, by which the next run knows that compaction is due."""


class ConversationState(Frozen):
    """A conversation's whole state."""

    baton: ConversationSnapshot = ConversationSnapshot()
    waiting: tuple[str, ...] = ()
    """The first is the run whose turn it is."""

    def joined_by(self, run_id: str) -> "ConversationState":
        return self if run_id in self.waiting else self.replace(waiting=(*self.waiting, run_id))

    def without(self, run_id: str) -> "ConversationState":
        return self.replace(waiting=tuple(other for other in self.waiting if other != run_id))

    def left_by(self, baton: ConversationSnapshot) -> "ConversationState":
        return self.without(baton.run_id).replace(baton=baton) if baton.run_id in self.waiting else self
