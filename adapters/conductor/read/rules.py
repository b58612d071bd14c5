"""Read guardrails, and the conditions that end a loop, end a sequence or pick a speaker."""

import re

from perdure.adapters.conductor import schema
from perdure.adapters.conductor.schema import AgentConfig, FieldError, at
from perdure.adapters.conductor.tasks import client_function
from perdure.core.base import Json
from perdure.core.definitions import Condition, FunctionDef, GuardrailDef, HandoffRule, ModelDef
from perdure.core.providers import parse_model

MAX_RULES = 200
"""The limit on guardrails or handoff rules in a list, patterns in a guardrail, and parts of a condition."""
_MAX_PATTERN_CHARS = 100_000
_MAX_CONDITION_DEPTH = 16
_REPEAT = re.compile(r"(?:(?<=([)\s]))|)\{((?:[0-9\s]|#[^\n{]*\n)*+)[,}]")
"""A counted repeat, and whether a group may come before it. Verbose patterns allow spaces and comments."""

TOKEN_COUNTERS = {
    "max_total_tokens": "total_tokens",
    "max_prompt_tokens": "input_tokens",
    "max_completion_tokens": "output_tokens",
}


def items_of(part: schema.Part, field: str, limit: int = MAX_RULES) -> list[tuple[Json, str]]:
    """The items of a list field, each with its path. Raises `FieldError` if there are over `limit`."""
    if len(getattr(part, field)) > limit:
        raise part.fault(field, f"holds more than {limit} items.")
    return list(part.each(field))


def read_model(part: AgentConfig | schema.GuardrailConfig) -> ModelDef:
    name = part.needed("model").strip()
    with at(part.path_of("model")):
        parse_model(name)
    return ModelDef(name=name)


def read_guardrails(owner: AgentConfig | schema.ToolConfig) -> tuple[GuardrailDef, ...]:
    rails = (schema.GuardrailConfig.read(*item) for item in items_of(owner, "guardrails"))
    return tuple(_guardrail(rail, on_tool=isinstance(owner, schema.ToolConfig)) for rail in rails)


def _guardrail(rail: schema.GuardrailConfig, *, on_tool: bool) -> GuardrailDef:
    # The user's prompt cannot be regenerated, so clients treat `retry` on input as `raise`.
    cannot_retry = rail.position == "input" and rail.on_fail == "retry" and not on_tool
    common = GuardrailDef(
        name=rail.name,
        position="tool" if on_tool else rail.position,
        on_fail="raise" if cannot_retry else rail.on_fail,
        max_retries=rail.max_retries,
    )
    if rail.guardrail_type == "llm":
        return common.replace(
            model=read_model(rail), policy=rail.needed("policy"), max_tokens=rail.max_tokens
        )
    if rail.guardrail_type == "regex":
        rail.needed("patterns")
        for pattern, path in items_of(rail, "patterns"):
            _check_pattern(pattern, path)
        config = {"patterns": rail.patterns, "mode": rail.mode, "message": rail.message}
        return common.replace(
            function=FunctionDef(name="regex", kind="builtin", effect="read", config=config)
        )
    if stray := [field for field in ("patterns", "policy", "model") if getattr(rail, field)]:
        raise rail.fault(stray[0], 'needs a guardrailType of "regex" or "llm".')
    external = rail.guardrail_type == "external"
    return common.replace(
        function=client_function(rail.task_name or rail.name, "guardrail", external=external)
    )


def _check_pattern(pattern: str, path: str) -> None:
    import regex

    if len(pattern) > _MAX_PATTERN_CHARS or _unrolled(pattern) > _MAX_PATTERN_CHARS:
        raise FieldError(path, f"is over {_MAX_PATTERN_CHARS:,} characters once its repeats are written out.")
    try:
        regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise FieldError(path, f"is not a valid pattern: {error}.") from None


def _unrolled(pattern: str) -> int:
    """An upper bound on a pattern's compiled size. `regex` copies a part for each required repeat."""
    size, copies = len(pattern), 1
    for before, count in _REPEAT.findall(pattern):
        times = int(re.sub(r"#.*|\s", "", count).lstrip("0")[:12] or 1)
        size, copies = (size, copies * times) if before else (size + times, copies)
    return size * copies


def read_termination(config: AgentConfig) -> Condition | None:
    """`termination` and `stopWhen` as one condition, since either ends the run."""
    parts = []
    if config.termination is not None:
        parts.append(_termination(config.termination, config.path_of("termination"), 0))
    if config.stop_when is not None:
        task = schema.WorkerRef.read(config.stop_when, config.path_of("stop_when")).task_name
        function = client_function(task, "stop_when", wants=["messages"])
        parts.append(Condition(kind="function", function=function))
    return _any_of(parts) if parts else None


def _any_of(parts: list[Condition]) -> Condition:
    return parts[0] if len(parts) == 1 else Condition(kind="any", parts=tuple(parts))


def _termination(raw: Json, path: str, depth: int) -> Condition:
    if depth > _MAX_CONDITION_DEPTH:
        raise FieldError(path, f"is nested more than {_MAX_CONDITION_DEPTH} levels deep.")
    rule = schema.TerminationConfig.read(raw, path)
    match rule.type:
        case "text_mention":
            return Condition(kind="mention", text=rule.needed("text"), case_sensitive=rule.case_sensitive)
        case "stop_message":
            return Condition(kind="message", text=rule.needed("stop_message"))
        case "max_message":
            return Condition(kind="max_messages", limit=rule.needed("max_messages"))
        case "token_usage":
            limits = [
                Condition.model_validate({"kind": "tokens", "limit": limit, "counter": counter})
                for field, counter in TOKEN_COUNTERS.items()
                if (limit := getattr(rule, field))
            ]
            if not limits:
                raise FieldError(path, "needs maxTotalTokens, maxPromptTokens or maxCompletionTokens.")
            return _any_of(limits)
    rule.needed("conditions")
    parts = tuple(_termination(*item, depth + 1) for item in items_of(rule, "conditions"))
    return Condition(kind="all" if rule.type == "and" else "any", parts=parts)


def read_gate(config: AgentConfig) -> Condition | None:
    if config.gate is None:
        return None
    gate = schema.GateConfig.read(config.gate, config.path_of("gate"))
    if gate.task_name and not gate.text:
        return Condition(kind="function", function=client_function(gate.task_name, "gate"))
    return Condition(kind="mention", text=gate.needed("text"), case_sensitive=gate.case_sensitive)


def read_handoffs(config: AgentConfig, speakers: list[str]) -> tuple[HandoffRule, ...]:
    """The handoff rules. `speakers` is the team's own name, followed by its members' names."""
    rules = (schema.HandoffConfig.read(*item) for item in items_of(config, "handoffs"))
    return tuple(HandoffRule(target=rule.target, when=_handoff(rule, speakers)) for rule in rules)


def _handoff(rule: schema.HandoffConfig, speakers: list[str]) -> Condition:
    if rule.type == "on_text_mention":
        return Condition(kind="mention", text=rule.needed("text"))
    if rule.type == "on_tool_result":
        return Condition(kind="tool_result", tool=rule.needed("tool_name"), text=rule.result_contains)
    # Clients never poll the `taskName` that they send. They evaluate all handoff rules in this one task.
    task = f"{speakers[0]}_handoff_check"
    function = client_function(
        task, "handoff", speakers=speakers, target=rule.target, wants=["messages", "speaker"]
    )
    return Condition(kind="function", function=function)
