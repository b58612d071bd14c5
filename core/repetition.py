"""Notice a model that keeps making the same calls and getting the same results."""

import json
from collections.abc import Mapping, Sequence
from typing import Self

from perdure.core.base import Frozen, digest
from perdure.core.messages import Message, ToolCall

_TURNS_COMPARED = 3
"""A cycle of up to this many turns counts as repetition too."""


class Repetition(Frozen):
    """How many turns in a row have repeated a recent one, in both their calls and their results."""

    count: int = 0
    recent: tuple[str, ...] = ()
    """Digests of the latest turns."""

    def after(self, calls: Sequence[ToolCall], results: Mapping[str, Message]) -> Self:
        """The state after one more turn."""

        def outcome(call: ToolCall) -> str:
            result = results[call.id]
            return digest(
                call.name,
                json.dumps(call.args, sort_keys=True),
                result.stored.key if result.stored else result.content,
            )

        turn = digest(*sorted(map(outcome, calls)))
        count = self.count + 1 if turn in self.recent else 0
        return self.replace(count=count, recent=(*self.recent, turn)[-_TURNS_COMPARED:])
