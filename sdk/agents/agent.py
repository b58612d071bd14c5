"""`Agent`, and the builder that makes one step by step. They share a module as each refers to the other.

The client is imported only when a built agent runs, since most programs import this module first.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from perdure.activities.providers.endpoint import Endpoint
from perdure.activities.registry import Compiled
from perdure.core import limits, step_protocol, turns
from perdure.core.base import digest, slug
from perdure.core.errors import DefinitionError
from perdure.core.model import Model
from perdure.sdk.client.internals import async_runtime, run_on
from perdure.sdk.compiler import compile_agent
from perdure.sdk.parts.base import BaseAgent, Out
from perdure.sdk.parts.tools import string_tool, tool

if TYPE_CHECKING:
    from perdure.sdk.builder import History, Interceptor
    from perdure.sdk.client.runtime import AsyncAgentRuntime
    from perdure.sdk.client.start import StartOptions
    from perdure.sdk.client.sync import AgentRuntime

T = TypeVar("T")
_STRING_TOOL_FIELDS = ("name", "description", "doc", "executor")


class Agent(BaseAgent[Out]):
    """A model with instructions and tools, or a team of other agents.

    It holds no run state, so one object can serve any number of runs at once. For type checkers, `Out` in
    `Agent[Out]` is the type of the answer: the `output_type`, or `str` without one.
    """

    def __rshift__(self, other: BaseAgent[T]) -> "Agent[T]":
        """`a >> b` is a sequential team: the output of `a` is the input of `b`."""
        if not isinstance(other, BaseAgent):
            return NotImplemented
        sides: tuple[BaseAgent[Any], ...] = (self, other)
        members = [member for side in sides for member in (side.agents if side._is_chain else [side])]
        name = "_".join(member.name for member in members)
        name = name if len(name) <= limits.MAX_NAME_LENGTH else slug(name)
        chain: Agent[T] = Agent(name, agents=members, strategy="sequential")
        chain._is_chain = True
        return chain

    @staticmethod
    def builder() -> "AgentBuilder":
        """Return an `AgentBuilder`, to define an agent with chained calls."""
        return AgentBuilder()

    def compile(self) -> Compiled:
        """Validate the agent and return its `definition`, with the Python objects that it refers to.

        Raises `DefinitionError` if the agent is invalid.
        """
        return compile_agent(self)


class BuiltAgent(Agent[Any]):
    """An agent from `AgentBuilder.build`. It has its own `run`, so it needs no explicit runtime."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._interceptors: dict[object, Interceptor] = {}

    def attach_interceptor(self, interceptor: "Interceptor") -> Callable[[], object]:
        """Call `interceptor` with each step and tool result of `run`, as it happens.

        Returns a function that detaches it. The interceptor runs in the caller's process and cannot
        affect the run: an exception in it is only logged.
        """
        if not callable(interceptor):
            raise DefinitionError(f"An interceptor must be a function, not {interceptor!r}.")
        self._interceptors[key := object()] = interceptor
        return lambda: self._interceptors.pop(key, None)

    @property
    def system_prompt(self) -> str:
        """The system prompt, without MCP tools or instructions from a function, which a run adds."""
        agent = self.compile().definition
        instructions = agent.instructions if isinstance(agent.instructions, str) else ""
        config = turns.request_config(
            agent, instructions, agent.tools, turns.transfer_targets(agent, ()).values()
        )
        return step_protocol.system_prompt(config) if agent.protocol == "steps" else config.system

    def print_system_prompt(self) -> None:
        """Print `system_prompt`."""
        print(self.system_prompt)

    def run(
        self, query: Any, *, runtime: "AgentRuntime | None" = None, **options: "Unpack[StartOptions]"
    ) -> "History":
        """Run the agent to the end and return its messages, or raise `RunFailedError`.

        A run remembers earlier ones only if it shares their `session_id`. Without a `runtime`, all built
        agents share one, which lasts until the program ends.
        """
        from perdure.sdk.builder import shared_runtime

        runtime = runtime or shared_runtime()
        return run_on(runtime, self.run_async(query, runtime=async_runtime(runtime), **options))

    async def run_async(
        self, query: Any, *, runtime: "AsyncAgentRuntime | None" = None, **options: "Unpack[StartOptions]"
    ) -> "History":
        """The async version of `run`. Without a `runtime`, it opens one for this run."""
        from perdure.sdk.builder import run_built

        return await run_built(self, query, self._interceptors, runtime, options)


class AgentBuilder:
    """Defines an agent with chained calls. Get one from `Agent.builder()`, and finish with `build`."""

    def __init__(self) -> None:
        self._name, self._instructions = "", ""
        self._tools: list[Any] = []

    def set_name(self, name: str) -> Self:
        """Set the agent's name, which also identifies its task queue and its conversations.

        The default is derived from a hash of the instructions and the tools' names.
        """
        self._name = name
        return self

    def set_instructions(self, instructions: str) -> Self:
        """Set the instructions that go into the system prompt."""
        if not isinstance(instructions, str):
            raise DefinitionError(f"set_instructions takes text, not {type(instructions).__name__}.")
        self._instructions = instructions
        return self

    def tool(self, given: Any = None, /, **fields: Any) -> Self:
        """Add anything that `Agent(tools=)` takes, or a string tool.

        For a string tool, pass the arguments of `string_tool` as keywords, as a dict, or as the
        attributes of an object. Keywords that come with a function are options of `tool`.
        """
        if isinstance(given, Mapping):
            given, fields = None, {**given, **fields}
        elif hasattr(given, "executor"):
            found = {name: getattr(given, name) for name in _STRING_TOOL_FIELDS if hasattr(given, name)}
            given, fields = None, found | fields
        if given is None:
            given = string_tool(fields.pop("executor", None), **fields)
        elif fields:
            given = tool(given, **fields)
        self._tools.append(given)
        return self

    def build(
        self, *, api_key: str | None = None, model: str | Model | None = None, **settings: Any
    ) -> BuiltAgent:
        """Create and validate the agent. It uses `protocol="steps"` unless `settings` say otherwise.

        Args:
            api_key: Stays in this process, out of Temporal. The default is the provider's usual variable.
            model: An OpenAI model's bare name (`gpt-4o` by default), `provider/model`, or a model object.
            settings: Any other argument of `Agent`, such as `max_turns` or `protocol="native"`.
        """
        model = model or "gpt-4o"
        if isinstance(model, str):
            named = model.strip() if "/" in model else f"openai/{model.strip()}"
            model = Endpoint(named, api_key=api_key) if api_key else named
        elif api_key and isinstance(model, Endpoint):
            raise DefinitionError("`model` is an Endpoint, so give the key to it: Endpoint(…, api_key=…).")
        tool_names = (str(getattr(each, "name", getattr(each, "__name__", ""))) for each in self._tools)
        name = self._name or f"agent_{digest(self._instructions, *tool_names, length=8)}"
        own = {"name": name, "instructions": self._instructions, "tools": list(self._tools)}
        agent = BuiltAgent(**{**own, "model": model, "protocol": "steps", **settings})
        if not any(isinstance(each, str) for each in self._tools):  # Only a runtime can look up a name.
            agent.compile()
        return agent
