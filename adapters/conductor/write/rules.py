"""Write guardrails and conditions as the Python client does."""

from collections.abc import Callable

from pydantic.alias_generators import to_camel

from perdure.adapters.conductor.read.rules import TOKEN_COUNTERS
from perdure.adapters.conductor.schema import present
from perdure.core.base import JsonObject
from perdure.core.definitions import Condition, FunctionDef, GuardrailDef, HandoffRule, ModelDef
from perdure.core.errors import DefinitionError

_TOKEN_KEYS = {counter: to_camel(field) for field, counter in TOKEN_COUNTERS.items()}


class NotCarried(DefinitionError):
    """The agent uses a feature that an AgentConfig cannot express."""

    def __init__(self, what: str, advice: str = "Remove it, or run the agent on Perdure.") -> None:
        super().__init__(f"Conductor's AgentConfig cannot carry {what}. {advice}")


def number(value: float) -> float | int:
    """A whole number as an int, so that JSON shows `30` and not `30.0`."""
    return int(value) if value == int(value) else value


def task_of(function: FunctionDef, usual: str) -> JsonObject:
    """A function's `taskName`: its own name if it runs in a client, else `usual`."""
    return {"taskName": function.name if function.kind == "remote" else usual}


def write_guardrail(rail: GuardrailDef, position: str, model_name: Callable[[ModelDef], str]) -> JsonObject:
    common = {"name": rail.name, "position": position, "onFail": rail.on_fail, "maxRetries": rail.max_retries}
    if rail.model:
        judge = present(model=model_name(rail.model), policy=rail.policy, maxTokens=rail.max_tokens)
        return common | {"guardrailType": "llm"} | judge
    assert rail.function
    settings = rail.function.config
    if rail.function.kind == "builtin":
        patterns = {key: settings.get(key) for key in ("patterns", "mode", "message")}
        return common | {"guardrailType": "regex"} | present(**patterns)
    kind = "external" if settings.get("external") else "custom"
    return common | {"guardrailType": kind} | task_of(rail.function, rail.name)


def write_termination(condition: Condition | None, agent: str) -> JsonObject:
    """Split a condition into `stopWhen`, which holds one function, and `termination`. Either ends a run."""
    if condition is None:
        return {}
    parts = condition.parts if condition.kind == "any" else (condition,)
    function = next((part for part in parts if part.function), None)
    if not (function and function.function):
        return {"termination": _termination(condition)}
    rest = tuple(part for part in parts if part is not function)
    others = rest and _termination(rest[0] if len(rest) == 1 else condition.replace(parts=rest))
    return present(stopWhen=task_of(function.function, f"{agent}_stop_when"), termination=others or None)


def _termination(condition: Condition) -> JsonObject:
    match condition.kind:
        case "mention":
            return {"type": "text_mention", "text": condition.text, "caseSensitive": condition.case_sensitive}
        case "message":
            return {"type": "stop_message", "stopMessage": condition.text}
        case "max_messages":
            return {"type": "max_message", "maxMessages": condition.limit}
        case "tokens":
            return {"type": "token_usage", _TOKEN_KEYS[condition.counter]: condition.limit}
        case "all" | "any":
            kind = "and" if condition.kind == "all" else "or"
            return {"type": kind, "conditions": list(map(_termination, condition.parts))}
        case "tool_result":
            raise NotCarried("tool_result() in `termination`")
    raise NotCarried("a function inside a `termination` rule", "Join a single function to the rest with `|`.")


def write_gate(gate: Condition, agent: str) -> JsonObject:
    if gate.kind == "mention":
        return {"type": "text_contains", "text": gate.text, "caseSensitive": gate.case_sensitive}
    if gate.function:
        return task_of(gate.function, f"{agent}_gate")
    raise NotCarried("this `gate`", "Use text_mention() or a function.")


def write_handoff(rule: HandoffRule, agent: str) -> JsonObject:
    when, target = rule.when, {"target": rule.target}
    if when.kind == "mention" and not when.case_sensitive:
        return target | {"type": "on_text_mention", "text": when.text}
    if when.kind == "tool_result":
        return target | {"type": "on_tool_result", "toolName": when.tool} | present(resultContains=when.text)
    if when.function:
        return target | {"type": "on_condition", "taskName": f"{agent}_handoff_{rule.target}"}
    raise NotCarried(
        f"the rule for {rule.target!r} in `handoffs`",
        "Use text_mention() without case_sensitive, tool_result() or a function.",
    )
