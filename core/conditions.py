"""Evaluate conditions: termination rules, gates and a swarm's handoff rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from perdure.core.definitions import Condition
from perdure.core.messages import Message
from perdure.core.usage import Usage


@dataclass(frozen=True)
class TurnFacts:
    """What a condition can test after a turn: its text, a message count, usage and tool results."""

    text: str
    messages: int
    usage: Usage
    results: Sequence[Message] = ()


def parts_of(condition: Condition) -> Iterator[Condition]:
    """Yield a condition and every condition nested in it."""
    yield condition
    for part in condition.parts:
        yield from parts_of(part)


def tools_in(conditions: Iterable[Condition | None]) -> Iterator[str]:
    """The tools whose results these conditions ask about."""
    return (part.tool for each in conditions if each for part in parts_of(each) if part.tool)


def holds(condition: Condition, facts: TurnFacts, answers: Mapping[bytes, bool]) -> bool:
    """Whether the condition is met.

    Functions run in activities, so the caller passes their verdicts in `answers`, keyed by
    `FunctionDef.encoded()`.
    """

    def fold(text: str) -> str:
        return text if condition.case_sensitive else text.casefold()

    match condition.kind:
        case "mention":
            return fold(condition.text) in fold(facts.text)
        case "message":
            return facts.text.strip() == condition.text
        case "max_messages":
            return facts.messages >= condition.limit
        case "tokens":
            return bool(getattr(facts.usage, condition.counter) >= condition.limit)
        case "tool_result":
            return any(
                result.name == condition.tool and not result.is_error and condition.text in result.content
                for result in facts.results
            )
        case "function":
            return condition.function is not None and answers[condition.function.encoded()]
        case "all":
            return all(holds(part, facts, answers) for part in condition.parts)
        case "any":
            return any(holds(part, facts, answers) for part in condition.parts)
