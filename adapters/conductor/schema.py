"""Pydantic models of Conductor's AgentConfig, as each client spells it, and errors that name a field.

Each model validates one level. Nested objects stay raw JSON until a reader reaches them, so that depth
and size limits are checked before they are parsed.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError

logger = logging.getLogger("perdure")

_COMMAND_KEYS = ("command", "args", "env", "cwd")
_GATE_WORDS = re.compile("approv|confirm", re.IGNORECASE)

Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Header = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
NotAFlag = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
"""Rejects a boolean where a number is expected. Pydantic would read `true` as 1."""
Whole = Annotated[int, Field(lt=2**53), NotAFlag]
Number = Annotated[float, Field(allow_inf_nan=False), NotAFlag]
Count = Annotated[Whole, Field(ge=1)]
Seconds = Annotated[Number, Field(ge=0)]
Retries = Annotated[Whole, Field(ge=0, le=100)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]


def present(**fields: object) -> JsonObject:
    """The given fields, without those that are None, False or empty. Zero is kept."""
    return {
        key: value
        for key, value in fields.items()
        if value is not False and value is not None and value not in ("", [], {})
    }


class FieldError(DefinitionError):
    """An error in a config. Its message starts with the path of the field at fault."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}")


@contextmanager
def at(path: str) -> Iterator[None]:
    """Re-raise a `DefinitionError` from the block as a `FieldError` at `path`, unless it is one already."""
    try:
        yield
    except FieldError:
        raise
    except DefinitionError as error:
        raise FieldError(path, str(error)) from None


class Part(BaseModel):
    """One JSON object of a config, with its path from the root for error messages."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow", defer_build=True)

    path: str = Field(default="", alias=" path")

    @classmethod
    def read(cls, raw: Json, path: str) -> Self:
        """Validate `raw`, treating `null` as absent. Errors never quote a value: it may be a credential."""
        if not isinstance(raw, dict):
            raise FieldError(path, "must be an object.")
        try:
            part = cls.model_validate({**{k: v for k, v in raw.items() if v is not None}, " path": path})
        except ValidationError as error:
            first = error.errors()[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in first["loc"])
            raise FieldError(path + "".join(steps), f"{first['msg']}.") from None
        if part.model_extra:
            part._judge_unknown(list(part.model_extra))
        return part

    def _judge_unknown(self, keys: list[str]) -> None:
        """Raise for unknown keys that are unsafe to ignore, and log a warning for the others.

        A newer client may add keys, but a misspelt `approvalRequired` must not be mistaken for one of
        those.
        """
        known = {_bare(name): self._spelling(name) for name in type(self).model_fields if name != "path"}
        for key in keys[:100]:
            if key in _COMMAND_KEYS:
                raise FieldError(
                    f"{self.path}.{key}",
                    "a submitted definition cannot start a command. Serve it over HTTP, or make it a tool.",
                )
            for meant in get_close_matches(_bare(key[:80]), known, 1, cutoff=0.88):
                raise FieldError(f"{self.path}.{key[:80]}", f"is not a field. Did you mean {known[meant]}?")
            if _GATE_WORDS.search(key[:80]) and (self.model_extra or {})[key]:
                raise FieldError(
                    f"{self.path}.{key[:80]}",
                    "is not a field here, so calls would run unapproved. Put approvalRequired on each tool.",
                )
        if len(keys) > 100:
            raise FieldError(self.path, "has over 100 keys that are not fields.")
        logger.warning("%s has unknown keys, which have no effect: %.300r", self.path, keys)

    def _spelling(self, field: str) -> str:
        alias = type(self).model_fields[field].validation_alias
        return str(alias.choices[0] if isinstance(alias, AliasChoices) else alias)

    def path_of(self, field: str) -> str:
        """The path of a field, in the config's own spelling."""
        return f"{self.path}.{self._spelling(field)}"

    def fault(self, field: str, problem: str) -> FieldError:
        return FieldError(self.path_of(field), problem)

    def needed(self, field: str) -> Any:
        """The value of a field. Raises `FieldError` if it is empty."""
        if not (value := getattr(self, field)):
            raise self.fault(field, "is required here.")
        return value

    def each(self, field: str) -> Iterator[tuple[Json, str]]:
        """The items of a list, each with its path."""
        return ((item, f"{self.path_of(field)}[{i}]") for i, item in enumerate(getattr(self, field)))

    def changed(self) -> list[str]:
        """The names of the fields that differ from their defaults."""
        fields = type(self).model_fields
        return [name for name in fields if name != "path" and getattr(self, name) != fields[name].default]


def _bare(key: str) -> str:
    return key.replace("_", "").replace("-", "").lower()


def either(*spellings: str, default: Any) -> Any:
    """A field that accepts any of these keys. Errors use the first."""
    return Field(default=default, validation_alias=AliasChoices(*spellings))


class AgentConfig(Part):
    """An agent or a team. It declares unsupported fields too, so that each gets a specific error."""

    name: str = "agent_plan"
    description: str = ""
    model: str = ""
    base_url: str = ""
    instructions: Json = ""
    tools: list[Json] = []
    agents: list[Json] = []
    strategy: Annotated[
        Literal[
            "handoff",
            "sequential",
            "parallel",
            "router",
            "swarm",
            "round_robin",
            "random",
            "manual",
            "plan_execute",
        ],
        Lower,
    ] = "handoff"
    max_turns: Whole = 25
    timeout_seconds: Seconds = 0
    external: bool = False
    temperature: Number | None = None
    max_tokens: Count | None = None
    metadata: JsonObject = {}

    router: Json = None
    output_type: Json = None
    guardrails: list[Json] = []
    termination: Json = None
    stop_when: Json = None
    callbacks: list[Json] = []
    handoffs: list[Json] = []
    allowed_transitions: dict[str, Texts] = {}
    introduction: str = ""
    gate: Json = None
    memory: Json = None
    synthesize: bool = True

    reasoning_effort: str | None = None
    thinking_config: Json = None
    context_window_budget: Count | None = None
    enable_planning: bool = False
    required_tools: Texts = []
    prefill_tools: list[Json] = []
    include_contents: Annotated[Literal["default", "none"], Lower] = "default"
    credentials: list[Name] = []
    stateful: bool = False
    masked_fields: list[Json] = []
    code_execution: Json = None
    cli_config: Json = None

    planner: Json = None
    fallback: Json = None
    fallback_max_turns: Json = None
    plan_source: Json = None
    planner_context: Json = None


class ToolConfig(Part):
    """One of an agent's `tools`. The shape of `config` depends on `tool_type`."""

    name: Name
    description: str = ""
    input_schema: JsonObject = {}
    output_schema: JsonObject = {}
    tool_type: Annotated[str, Lower] = "worker"
    approval_required: bool = False
    timeout_seconds: Seconds = 0
    max_calls: Annotated[Whole, Field(ge=0)] | None = None
    stateful: bool = False
    retry_count: Retries | None = None
    retry_delay_seconds: Seconds | None = None
    retry_policy: str | None = None
    guardrails: list[Json] = []
    config: JsonObject = {}


class WorkerSettings(Part):
    """The part of a tool's `config` that every tool type accepts."""

    credentials: list[Name] = []


class ClientToolSettings(WorkerSettings):
    """The `config` of a `worker` tool, which runs in the client."""

    allowed_commands: Json = None
    """The client enforces this itself."""


class HttpSettings(WorkerSettings):
    """The `config` of an `http` tool."""

    url: str
    method: str = "GET"
    headers: dict[str, Header] = {}
    accept: Texts = ["application/json"]
    content_type: str = "application/json"


class McpSettings(WorkerSettings):
    """The `config` of an `mcp` tool, which stands for a whole MCP server."""

    server_url: str = either("server_url", "serverUrl", default="")
    headers: dict[str, Header] = {}
    tool_names: Texts | None = either("tool_names", "toolNames", default=None)
    max_tools: Count | None = either("max_tools", "maxTools", default=None)


class AgentToolSettings(WorkerSettings):
    """The `config` of an `agent_tool`: an agent that the model calls as a tool."""

    agent_config: JsonObject
    retry_count: Retries = 0
    retry_delay_seconds: Seconds = 0
    optional: bool = True


class GuardrailConfig(Part):
    """One of the `guardrails` of an agent or a tool."""

    name: Name = "guardrail"
    guardrail_type: Annotated[Literal["regex", "llm", "custom", "external"], Lower] = "custom"
    position: Annotated[Literal["input", "output"], Lower] = "output"
    on_fail: Annotated[Literal["retry", "raise", "fix", "human"], Lower] = "raise"
    max_retries: Annotated[Whole, Field(ge=0)] = 3
    patterns: Texts = []
    mode: Annotated[Literal["block", "allow"], Lower] = "block"
    message: str = ""
    model: str = ""
    policy: str = ""
    max_tokens: Count | None = None
    task_name: Name | None = None


class TerminationConfig(Part):
    """A `termination` condition. The types `and` and `or` nest others in `conditions`."""

    type: Literal["text_mention", "stop_message", "max_message", "token_usage", "and", "or"]
    text: str = ""
    case_sensitive: bool = False
    stop_message: str = "TERMINATE"
    max_messages: Count | None = None
    max_total_tokens: Count | None = None
    max_prompt_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    conditions: list[Json] = []


class HandoffConfig(Part):
    """One of a swarm's `handoffs`: when control passes to `target`."""

    target: str
    type: Literal["on_text_mention", "on_tool_result", "on_condition"]
    text: str = ""
    tool_name: str = ""
    result_contains: str = ""
    task_name: Name | None = None


class GateConfig(Part):
    """A member's `gate`: the text or the client task that ends a sequential team after that member."""

    type: Literal["text_contains"] | None = None
    text: str = ""
    case_sensitive: bool = True
    task_name: Name | None = None


class WorkerRef(Part):
    """A function that runs in the client, identified by its task name."""

    task_name: Name


class CallbackConfig(WorkerRef):
    """One of an agent's `callbacks`: a client task, and the point at which it is called."""

    position: Literal[
        "before_agent", "after_agent", "before_model", "after_model", "before_tool", "after_tool"
    ]


class OutputTypeConfig(Part):
    """An agent's `outputType`: the JSON Schema of its structured output."""

    json_schema: JsonObject = either("schema", default={})
    class_name: str = ""


class MemoryConfig(Part):
    """An agent's `memory`: earlier messages, and a limit on their number."""

    messages: list[Json] = []
    max_messages: Count | None = None


class ThinkingConfig(Part):
    """An agent's `thinkingConfig`: the model's token budget for reasoning."""

    enabled: bool = True
    budget_tokens: Count | None = None


class PrefillConfig(Part):
    """One of an agent's `prefillTools`: a tool call that is made before the model's first turn."""

    tool_name: str
    arguments: JsonObject = {}
