"""Rules about the latest turn, for `termination`, `gate` and `handoffs`. Join them with `|` and `&`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from perdure.activities.tools.function import ToolContext
from perdure.activities.tools.python.callback import Callback
from perdure.activities.tools.python.fingerprints import innermost
from perdure.core.definitions import Condition
from perdure.core.errors import DefinitionError


class Predicate(Callback):
    """A function whose result counts only as true or false, so it may be a regex match or any object."""

    async def run(self, args: dict[str, Any], context: ToolContext) -> bool:
        return bool(await super().run(args, context))


@dataclass(frozen=True)
class Rule:
    """A condition on the latest turn, for `termination`, `gate` and `handoffs`.

    Create one with a function such as `text_mention` or `when`. Combine rules with `|` and `&`.
    """

    condition: Condition
    function: Callback | None = None
    parts: tuple["Rule", ...] = ()

    def __or__(self, other: "Rule") -> "Rule":
        return self._joined("any", other)

    def __and__(self, other: "Rule") -> "Rule":
        return self._joined("all", other)

    def _joined(self, kind: Literal["all", "any"], other: "Rule") -> "Rule":
        sides = (side.parts if side.condition.kind == kind else (side,) for side in (self, when(other)))
        return Rule(Condition(kind=kind), parts=tuple(part for side in sides for part in side))


def text_mention(text: str, *, case_sensitive: bool = False) -> Rule:
    """A rule that holds when the latest reply contains `text`."""
    return Rule(Condition(kind="mention", text=text, case_sensitive=case_sensitive))


def stop_message(text: str = "TERMINATE") -> Rule:
    """A rule that holds when the latest reply is exactly `text`, apart from surrounding whitespace."""
    return Rule(Condition(kind="message", text=text))


def max_messages(count: int) -> Rule:
    """A rule that holds once the run has at least `count` messages."""
    return Rule(Condition(kind="max_messages", limit=count))


def token_usage(
    tokens: int, *, counter: Literal["total_tokens", "input_tokens", "output_tokens"] = "total_tokens"
) -> Rule:
    """A rule that holds once the run has used at least this many tokens, as measured by `counter`."""
    return Rule(Condition(kind="tokens", limit=tokens, counter=counter))


def tool_result(tool: str, *, contains: str = "") -> Rule:
    """A rule that holds when `tool` has returned a successful result that includes `contains`."""
    return Rule(Condition(kind="tool_result", tool=tool, text=contains))


def when(test: Rule | Callable[..., Any]) -> Rule:
    """A rule that holds when `test` returns a true value.

    The function is given the latest reply's text, and the turn's number if it has a `turn` parameter.
    """
    if isinstance(test, Rule):
        return test
    if not callable(test):
        raise DefinitionError(f'{test!r} is not a rule. Use a function, or one such as text_mention("DONE").')
    return Rule(Condition(kind="function"), Predicate(test, innermost(test).__name__, extras=("turn",)))
