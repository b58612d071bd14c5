"""Turn an AgentConfig into a definition. An unsupported field raises an error that gives its path."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from perdure.activities.tools.outbound import OutboundPolicy
from perdure.adapters.conductor import schema
from perdure.adapters.conductor.read import rules
from perdure.adapters.conductor.read.memory import read_memory
from perdure.adapters.conductor.read.rules import items_of, read_model
from perdure.adapters.conductor.read.tools import ToolReader, check_schema
from perdure.adapters.conductor.schema import AgentConfig, FieldError, ToolConfig
from perdure.adapters.conductor.tasks import client_function
from perdure.core import limits
from perdure.core.base import Json, JsonObject, encodable
from perdure.core.definitions import (
    AgentDef,
    CallbackDef,
    FunctionDef,
    OutputDef,
    RouterDef,
    ToolDef,
    with_functions,
)
from perdure.core.errors import DefinitionError
from perdure.core.json_values import too_deep
from perdure.core.messages import ToolCall
from perdure.core.strategies import TRAITS
from perdure.core.validation import validate

ROOT = "agentConfig"
MAX_CONFIG_DEPTH = 4 * limits.MAX_DEPTH + limits.MAX_JSON_DEPTH + 8
"""Room for the deepest schema in the deepest chain of agent tools, which take four levels each."""
MAX_CONFIG_BYTES = 16 * 1024 * 1024

PLANNING = "Before you act, write a short numbered plan. Then carry it out step by step."

_NO_PLANS = "belongs to the plan_execute strategy, which is not supported. Use handoff or sequential."
_REFUSED = {
    "base_url": "a submitted definition cannot choose where a provider's key is sent. "
    "Set the provider's address on the worker, as with OPENAI_BASE_URL.",
    "masked_fields": "single fields cannot be masked in history. Turn on payload encryption instead.",
    **dict.fromkeys(("fallback", "fallback_max_turns", "plan_source", "planner_context"), _NO_PLANS),
}
_CLIENT_SIDE = {"code_execution": "execute_code", "cli_config": "run_command"}
"""Fields that configure a tool which the client adds, runs and limits, with that tool's name suffix."""
_ROUTER_FIELDS = {"name", "model", "instructions", "description", "metadata", "max_turns", "external"}
_ROUTER_FIELDS |= {"temperature", "max_tokens", "reasoning_effort"}
_REFERENCE_FIELDS = {"name", "external", "model", "description", "introduction", "gate", "metadata"}
_REFERENCE_FIELDS |= {"instructions"}
_EFFORTS = ((2_048, "low"), (8_192, "medium"))


def from_agent_config(
    config: JsonObject,
    *,
    queue_for: Callable[[str], str] | None = None,
    external: Callable[[str], AgentDef | None] | None = None,
    policy: OutboundPolicy | None = None,
) -> AgentDef:
    """Read any client's AgentConfig, or raise `DefinitionError` naming the field at fault.

    Args:
        queue_for: The Temporal task queue of a function that lives in the client, by its task name.
        external: Finds the agents that the config only names.
        policy: The rules for HTTP and MCP tools. Without one, literal credentials and link-local
            addresses are refused, and the worker decides which secrets `${NAME}` may read.
    """
    definition = _Reader(external, policy).agent(_plain(config), ROOT, 0)
    if not queue_for:
        return definition
    return with_functions(
        definition, lambda f: f.replace(task_queue=queue_for(f.name)) if f.kind == "remote" else f
    )


def external_names(config: Json) -> list[str]:
    """The names of the external agents that a config refers to, for the caller to look up. Never raises."""
    if too_deep(config, MAX_CONFIG_DEPTH):
        return []
    names = (raw.get("name") for raw in _below(config) if _is_reference(raw))
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))[: limits.MAX_AGENTS]


def _below(raw: Json) -> Iterator[JsonObject]:
    """Every sub-agent and agent tool in a raw config, at any depth."""

    def objects(holder: Json, key: str) -> list[JsonObject]:
        held = holder.get(key) if isinstance(holder, dict) else None
        return [item for item in (held if isinstance(held, list) else [held]) if isinstance(item, dict)]

    as_tools = (
        agent for tool in objects(raw, "tools") for agent in objects(tool.get("config"), "agentConfig")
    )
    for child in (*objects(raw, "agents"), *as_tools):
        yield child
        yield from _below(child)


def _is_reference(raw: JsonObject) -> bool:
    """Whether a raw config only names an agent that is defined elsewhere.

    The Python client marks any agent without a model as external, even a team, so the flag is not enough.
    """
    return raw.get("external") is True and not raw.get("agents")


def _plain(config: Json) -> Json:
    """A copy that holds only what JSON can, whether it came over HTTP or from a client's serializer."""
    if too_deep(config, MAX_CONFIG_DEPTH):
        raise FieldError(ROOT, f"is nested more than {MAX_CONFIG_DEPTH} levels deep.")
    try:
        text = json.dumps(config, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise FieldError(ROOT, f"is not JSON: {error}.") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise FieldError(ROOT, f"is over the limit of {MAX_CONFIG_BYTES >> 20} MB.")
    return json.loads(encodable(text))


class _Reader:
    """Reads one tree of agents, enforcing the limits on its depth and size."""

    def __init__(
        self,
        external: Callable[[str], AgentDef | None] | None,
        policy: OutboundPolicy | None,
    ) -> None:
        self._external, self._policy = external, policy
        self._count = 0

    def agent(self, raw: Json, path: str, depth: int) -> AgentDef:
        self._count += 1
        if depth > limits.MAX_DEPTH:
            raise FieldError(path, f"is more than {limits.MAX_DEPTH} levels deep. Flatten the team.")
        if self._count > limits.MAX_AGENTS:
            raise FieldError(ROOT, f"holds more than {limits.MAX_AGENTS} agents. Split the work.")
        _refuse_frameworks(raw, path)
        config = AgentConfig.read(raw, path)
        _refuse_unsupported(config)
        if _is_reference(raw) and not depth:
            raise config.fault("external", "the root agent needs a `model` or `agents` of its own.")
        agent = self._reference(config) if _is_reference(raw) else self._defined(config, depth)
        try:
            validate(agent)
        except DefinitionError as error:
            spelt = re.sub(r"(?<=`)[a-z]+(_[a-z]+)+(?=`)", lambda field: to_camel(field[0]), str(error))
            raise FieldError(path, spelt) from None
        return agent

    def _reference(self, config: AgentConfig) -> AgentDef:
        _only(config, _REFERENCE_FIELDS, "cannot be set on an external agent. Set it where that is deployed.")
        if not (found := self._external and self._external(config.name)):
            raise config.fault("external", f"no agent named {config.name[:100]!r} is deployed or served.")
        return found.replace(
            # A reference's instructions are not run. They only describe the agent to its parent.
            description=config.description or _instructions(config) or found.description,
            introduction=config.introduction or found.introduction,
            gate=rules.read_gate(config) or found.gate,
            metadata=found.metadata | config.metadata,
        )

    def _defined(self, config: AgentConfig, depth: int) -> AgentDef:
        members = tuple(
            self.agent(*item, depth + 1) for item in items_of(config, "agents", limits.MAX_MEMBERS)
        )
        strategy = config.strategy if members else "handoff"
        speakers = [config.name, *(member.name for member in members)]
        tools = self._tools(config, depth)
        memory = schema.MemoryConfig.read(config.memory or {}, config.path_of("memory"))
        assert strategy != "plan_execute"
        has_loop = TRAITS[strategy].model == "required"
        fields: dict[str, Any] = {
            "name": config.name,
            "description": config.description,
            "models": (read_model(config),) if config.model or has_loop else (),
            "instructions": _instructions(config),
            "tools": tuple(tool for tool in tools if not _is_server(tool)),
            "toolsets": tuple(filter(_is_server, tools)),
            "max_turns": config.max_turns if config.max_turns > 0 else 25,
            "temperature": config.temperature,
            "max_tokens": config.max_tokens,
            "reasoning_effort": _effort(config),
            "output": _output(config),
            "guardrails": rules.read_guardrails(config),
            "timeout_seconds": config.timeout_seconds or None,
            "termination": rules.read_termination(config),
            "metadata": config.metadata,
            "context_tokens": config.context_window_budget,
            "max_messages": memory.max_messages,
            "approval_scope": "turn",
            "on_max_turns": "finish",
            "memory": read_memory(memory),
            "first_calls": _first_calls(config, tools),
            "callbacks": _callbacks(config, has_loop=has_loop),
            "sees_conversation": config.include_contents == "default",
            "agents": members,
            "strategy": strategy,
            "handoffs": rules.read_handoffs(config, speakers),
            "allowed_transitions": _transitions(config, speakers),
            "introduction": config.introduction,
            "gate": rules.read_gate(config),
            "synthesize": config.synthesize,
        }
        return AgentDef(**fields | _routing(config))

    def _tools(self, config: AgentConfig, depth: int) -> list[ToolDef]:
        reader = ToolReader(config, lambda raw, path: self.agent(raw, path, depth + 1), self._policy)
        given = [ToolConfig.read(*item) for item in items_of(config, "tools", limits.MAX_TOOLS)]
        for field, ending in _CLIENT_SIDE.items():
            settings = getattr(config, field)
            is_off = not settings or (isinstance(settings, dict) and settings.get("enabled") is False)
            if not (is_off or any(t.tool_type == "worker" and t.name.endswith(ending) for t in given)):
                raise config.fault(
                    field,
                    "a submitted definition cannot start a command or run code here. "
                    f"Add a worker tool named {ending}, which runs in the client.",
                )
        tools = list(map(reader.read, given))
        for name, path in config.each("required_tools"):
            _check_own(name, tools, path)
        return [tool.replace(required=tool.name in config.required_tools) for tool in tools]


def _check_own(name: str, tools: list[ToolDef], path: str) -> None:
    if not any(tool.name == name and not _is_server(tool) for tool in tools):
        raise FieldError(path, f"names {name[:100]!r}, which is not declared in this agent's `tools`.")


def _first_calls(config: AgentConfig, tools: list[ToolDef]) -> tuple[ToolCall, ...]:
    items = items_of(config, "prefill_tools", limits.MAX_CALLS_PER_TURN)
    calls = [schema.PrefillConfig.read(*item) for item in items]
    for call in calls:
        _check_own(call.tool_name, tools, call.path_of("tool_name"))
    return tuple(
        ToolCall(id=f"call_prefill_{number}", name=call.tool_name, args=call.arguments)
        for number, call in enumerate(calls)
    )


def _callbacks(config: AgentConfig, *, has_loop: bool) -> tuple[CallbackDef, ...]:
    given = [schema.CallbackConfig.read(*item) for item in items_of(config, "callbacks")]
    for callback in given:
        if not (has_loop or callback.position.endswith("_agent")):
            raise callback.fault("position", f"never comes in a {config.strategy} team. Set it on a member.")
    # TypeScript lists a task once for each handler, though one worker runs them all.
    return tuple(
        CallbackDef(moment=moment, function=client_function(task, "callback"))
        for moment, task in dict.fromkeys((callback.position, callback.task_name) for callback in given)
    )


def _is_server(tool: ToolDef) -> bool:
    return bool(tool.function and tool.function.kind == "mcp")


def _refuse_frameworks(raw: Json, path: str) -> None:
    problem = "agents of other frameworks, and skills, are not supported. Write it as an Agent with tools."
    if isinstance(raw, dict) and raw.get("_framework"):
        raise FieldError(f"{path}._framework", problem)
    metadata = raw.get("metadata") if isinstance(raw, dict) else None
    if isinstance(metadata, dict) and metadata.get("_framework_passthrough"):
        raise FieldError(f"{path}.metadata._framework_passthrough", problem)


def _refuse_unsupported(config: AgentConfig) -> None:
    if config.strategy == "plan_execute":
        raise config.fault("strategy", "plan_execute is not supported. Use handoff or sequential.")
    if config.agents and config.strategy == "handoff" and not config.synthesize:
        raise config.fault(
            "synthesize", "cannot be false in a handoff team, whose own model gives the answer."
        )
    if not isinstance(config.planner, bool | None):
        raise config.fault("planner", _NO_PLANS)
    for field, problem in _REFUSED.items():
        if getattr(config, field):
            raise config.fault(field, problem)


def _only(config: AgentConfig, allowed: set[str], problem: str) -> None:
    """Raise `FieldError` if the config sets a field that is not in `allowed`."""
    for field in config.changed():
        if field not in allowed:
            raise config.fault(field, problem)


def _instructions(config: AgentConfig) -> str:
    if not isinstance(config.instructions, str):
        raise config.fault("instructions", "must be text. There is no store of prompt templates here.")
    plans = config.enable_planning or config.planner is True
    return "\n\n".join(filter(None, [config.instructions, PLANNING if plans else ""]))


def _effort(config: AgentConfig) -> str | None:
    """The reasoning effort. A thinking budget becomes the nearest one, since providers' budgets differ."""
    if config.thinking_config is not None:
        thinking = schema.ThinkingConfig.read(config.thinking_config, config.path_of("thinking_config"))
        if thinking.enabled and not config.reasoning_effort:
            budget = thinking.budget_tokens
            return next((name for most, name in _EFFORTS if budget <= most), "high") if budget else "medium"
    return config.reasoning_effort


def _output(config: AgentConfig) -> OutputDef | None:
    if config.output_type is None:
        return None
    output = schema.OutputTypeConfig.read(config.output_type, config.path_of("output_type"))
    check_schema(output.needed("json_schema"), output.path_of("json_schema"))
    settings = {"schema": output.json_schema}
    check = FunctionDef(name="check_output", kind="builtin", effect="read", config=settings)
    return OutputDef(name=output.class_name or "output", json_schema=output.json_schema, check=check)


def _transitions(config: AgentConfig, speakers: list[str]) -> dict[str, tuple[str, ...]]:
    """The allowed transitions, keeping Conductor's rule that a swarm's unlisted speaker cannot hand off."""
    listed = {source: tuple(targets) for source, targets in config.allowed_transitions.items()}
    return dict.fromkeys(speakers, ()) | listed if listed and config.strategy == "swarm" else listed


def _routing(config: AgentConfig) -> dict[str, Any]:
    """The AgentDef fields that `router` sets.

    A router team makes one model call, so the router agent's model options replace the team's.
    """
    path = config.path_of("router")
    if config.router is None:
        return {}
    if isinstance(config.router, dict) and "taskName" in config.router:
        task = schema.WorkerRef.read(config.router, path).task_name
        return {"router": RouterDef(function=client_function(task, "router"))}
    chooser = AgentConfig.read(config.router, path)
    _refuse_unsupported(chooser)
    _only(chooser, _ROUTER_FIELDS, "cannot be set on a router, which only names an agent.")
    model = read_model(chooser) if chooser.model else None
    options = {field: getattr(chooser, field) for field in ("temperature", "max_tokens", "reasoning_effort")}
    router = RouterDef(name=chooser.name, model=model, instructions=_instructions(chooser))
    return {"router": router} | {field: value for field, value in options.items() if value is not None}
