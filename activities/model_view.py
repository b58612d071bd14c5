"""Put together what a model reads in one attempt: the summary, the latest messages, and none it refused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from perdure.activities.attempts import Attempt
from perdure.activities.model_retries import TryWithout
from perdure.core import context_window, refusals
from perdure.core.activity_io import ModelCall, Turn
from perdure.core.base import digest
from perdure.core.messages import Message, Summary
from perdure.core.model import ModelFailure
from perdure.core.usage import Usage


class ModelView:
    """The messages of one attempt. `task` is where the run's own request is among them."""

    def __init__(self, call: ModelCall, attempt: Attempt, messages: Sequence[Message], task: range) -> None:
        self._call, self._attempt, self._whole, self._task = call, attempt, messages, task
        self._known = refusals.remembered(messages, call.model.name)
        self.messages = refusals.without(messages, task, self._known.union(attempt.details.left_out))

    @classmethod
    def of_turn(
        cls, call: ModelCall, attempt: Attempt, messages: list[Message], summary: Summary | None
    ) -> "ModelView":
        """The view for a turn. `messages` are those that follow the `summary`."""
        task = context_window.task_among(messages, call.view.task, summary)
        if call.max_messages:
            messages, task = context_window.latest(messages, call.max_messages, task)
        if summary:
            opening = [*summary.kept, context_window.summary_message(summary, call.view.task)]
            messages, shift = [*opening, *messages], len(opening)
            task = range(max(task.start, -1) + shift, max(task.stop, 0) + shift)
        return cls(call, attempt, messages, task)

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Turn a refusal into `TryWithout`, for as long as there is something else to leave out."""
        try:
            yield
        except TryWithout:
            raise
        except ModelFailure as error:
            if error.kind in ("bad_request", "content_filter", "context_overflow"):
                self.try_without(error.kind, str(error), error.usage)
            raise

    def try_without(self, cause: refusals.Cause, why: str, usage: Usage | None) -> None:
        """Raise `TryWithout`, unless every suspect has been tried."""
        details = self._attempt.details
        stages = refusals.suspects(self._whole, self._task, cause, is_last_model=not self._call.has_fallback)
        untried = [keys for keys in (each - self._known for each in stages) if keys]
        if untried and cause == "bad_request" and any(f.url for m in self._whole for f in m.attachments):
            untried.insert(0, set())  # The provider may only have failed to fetch a URL this once.
        for keys in untried:
            if (name := digest(*sorted(keys), length=6)) not in details.tried_without:
                tried = (*details.tried_without, name)
                self._attempt.update(left_out=tuple(sorted(keys)), tried_without=tried, is_addressed=True)
                raise TryWithout("bad_request", why, usage=usage)

    @property
    def newly_left_out(self) -> str:
        """What this attempt leaves out that no earlier turn did, for a person."""
        keys = self._attempt.details.left_out
        return refusals.described(self._whole, keys) if keys else ""

    def noted(self, turn: Turn) -> Turn:
        """The turn, with a record of what had to be left out, so that later turns need not find it again."""
        keys = self._attempt.details.left_out
        if turn.finish == "content_filter":
            return turn.replace(message=turn.message.replace(is_filtered=True))
        if not keys:
            return turn
        message = turn.message.replace(left_out={self._call.model.name: keys})
        return turn.replace(message=message, left_out=self.newly_left_out)
