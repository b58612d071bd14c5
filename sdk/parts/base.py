"""An agent's settings, which are all that the compiler and the client need of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeAlias, get_args

from typing_extensions import TypeForm, TypeVar

from perdure.activities.tools.function import AnyGuardrail, Function
from perdure.core.base import JsonObject
from perdure.core.definitions import ToolDef
from perdure.core.errors import DefinitionError
from perdure.core.model import Model
from perdure.core.strategies import TRAITS, Strategy
from perdure.sdk.parts.conditions import Rule

Out = TypeVar("Out", covariant=True, default=str)
"""The type of an agent's answer."""

AnyTool: TypeAlias = (
    "Function | Callable[..., Any] | BaseAgent[Any] | AgentTool | ToolDef | str | Sequence[AnyTool]"
)


class _Untyped(Protocol[Out]):
    """A JSON Schema, or a type that a checker cannot follow. `object` makes `Out` come out as `Any`."""

    def __getitem__(self, key: Any, /) -> object: ...
    def __getattribute__(self, name: str, /) -> Out: ...


@dataclass(eq=False, repr=False)
class BaseAgent(Generic[Out]):
    """The settings of an `Agent`, a `Pipeline` and every other kind of agent."""

    name: str
    model: str | Model | None = None
    """`provider/model`, an `Endpoint` or a scripted model. The default is `AGENT_LLM_MODEL`."""
    _: KW_ONLY
    instructions: str | Callable[..., Any] = ""
    """Text, or a function that is called once when a run begins. It may take a `ToolContext`."""
    description: str = ""
    """What other agents' models read when they choose this one."""
    tools: Sequence[AnyTool] = field(default_factory=list)
    """Tools, plain functions, agents, MCP servers, or the names of tools that a worker serves."""
    max_turns: int | None = None
    """Model calls in a run, or speakers in a discussion. The default is 25, or 30 with `protocol="steps"`."""
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    fallback_models: Sequence[str | Model] = ()
    output_type: TypeForm[Out] | _Untyped[Out] | None = None
    """A pydantic model, a dataclass, a list of them, or a JSON Schema."""
    output_repairs: int = 2
    guardrails: Sequence[AnyGuardrail] = field(default_factory=list)
    timeout_seconds: float | None = None
    termination: Rule | Callable[..., Any] | None = None
    protocol: Literal["native", "steps"] = "native"
    """`steps` gives tools to a model without native tool calls."""
    metadata: JsonObject = field(default_factory=dict)

    compaction: bool = True
    """Summarise older turns when the context is full, instead of ending the run."""
    context_tokens: int | None = None
    """Compact once a request reaches this size, before the provider has to refuse one."""
    max_messages: int | None = None
    """Send the model about this many of the latest messages."""

    agents: Sequence["BaseAgent[Any]"] = field(default_factory=list)
    strategy: Strategy = "handoff"
    introduction: str = ""
    """A line that opens a shared discussion in which this agent takes part."""
    gate: Rule | Callable[..., Any] | None = None
    """As a member of a sequential team: end the team after this agent when the rule holds."""

    router: "Callable[..., Any] | BaseAgent[Any] | None" = None
    """For `router`: a function from the request to a member's name, or an agent whose model chooses."""
    min_confidence: float = 0.0
    patterns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For `router`: text to look for in the request, by member, when nothing else has chosen."""
    fallback: "str | BaseAgent[Any] | None" = None

    max_concurrent_tasks: int = 8
    max_tasks: int = 100
    max_depth: int = 3
    """For `supervisor`: levels of tasks, its own being the first."""
    on_failure: Literal["continue", "cancel_siblings"] = "continue"

    handoffs: Mapping[str, Rule | Callable[..., Any]] = field(default_factory=dict)
    """For `swarm`: by member, when it speaks next if the speaker chose nobody."""
    allowed_transitions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    synthesize: bool = True
    """Whether a swarm ends with one more model call that writes the answer."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise DefinitionError(f"An agent's `name` must be text, not {type(self.name).__name__}.")
        if self.strategy not in get_args(Strategy):
            raise DefinitionError(
                f"Agent {self.name!r}: `strategy` is {self.strategy!r}. "
                f"Use one of {', '.join(get_args(Strategy))}."
            )
        if self.termination and not TRAITS[self.strategy].turn:
            raise DefinitionError(
                f"Agent {self.name!r}: a {self.strategy} team takes no turns for `termination` to end. "
                "Put the rule on a member."
            )
        if self.max_turns is None:
            self.max_turns = 30 if self.protocol == "steps" else 25
        self._is_chain = False
        self._wrappers: dict[tuple[str, int], tuple[object, Any]] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@dataclass(frozen=True)
class AgentTool:
    """An agent as a tool. It runs as a child, sees only the `request`, and its answer is the result."""

    agent: BaseAgent[Any]
    _: KW_ONLY
    name: str | None = None
    description: str | None = None
    approval_required: bool = False
    max_calls: int | None = None
    guardrails: Sequence[AnyGuardrail] = ()
