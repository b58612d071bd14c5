"""What a request to Claude needs on any API: its thinking settings, and where its prompt is cached."""

from collections.abc import Sequence

from perdure.core.base import JsonObject
from perdure.core.messages import Message
from perdure.core.providers import Dialect

_SMALLEST_BUDGET = 1024
_BUDGETS = {"minimal": _SMALLEST_BUDGET, "low": 2048, "medium": 8192, "high": 16384}


def thinking(effort: str, cap: int | None, dialect: Dialect) -> JsonObject:
    """The request fields for a reasoning effort. There are none if no budget fits under the output cap."""
    if effort == "none" and dialect.no_thinking:
        return {"thinking": {"type": dialect.no_thinking}}
    if dialect.effort == "thinking_adaptive" or effort == "none":
        level = "low" if effort in ("none", "minimal") else effort
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}
    budget = _BUDGETS.get(effort, _BUDGETS["high"])
    if cap is not None:
        if cap <= _SMALLEST_BUDGET:
            return {}
        # Thinking counts against the cap, so half of that is left for the answer.
        budget = max(_SMALLEST_BUDGET, min(budget, cap // 2))
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def breakpoints(messages: Sequence[Message]) -> set[int]:
    """The indexes of the messages at whose end the prompt is cached.

    The last message is written for the next turn. The server looks only 20 blocks back from a
    breakpoint, so the message that ended the previous request is marked too, and is always found.
    """
    last = len(messages) - 1
    reply = next((at for at in range(last, 0, -1) if messages[at].role == "assistant"), None)
    return {last} if reply is None else {reply - 1, last}
