"""Build an agent step by step, and run it with no runtime in sight.

A built agent is an ordinary `Agent` on the step protocol. Its `run` gives the transcript as the
model saw it: each step as JSON text, and each tool result as a `developer` message.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Self, Unpack

from perdure.activities.attempts import logger
from perdure.activities.providers.endpoint import Endpoint
from perdure.activities.tools.python.fingerprints import innermost
from perdure.activities.tools.python.signatures import UNTYPED, caller_names, signature_of
from perdure.activities.tools.python.tool import FunctionTool
from perdure.core import step_protocol, turns
from perdure.core.base import digest
from perdure.core.errors import DefinitionError, PerdureError
from perdure.core.events import EventType
from perdure.core.messages import Message, ToolCall
from perdure.core.model import Model
from perdure.core.runs import Value
from perdure.sdk.agents.agent import Agent
from perdure.sdk.client.handle import AsyncHandle
from perdure.sdk.client.result import Result
from perdure.sdk.client.runtime import AsyncAgentRuntime
from perdure.sdk.client.start import StartOptions
from perdure.sdk.client.sync import AgentRuntime
from perdure.sdk.parts.tools import tool

_STRING_TOOL_FIELDS = ("name", "description", "doc", "executor")


def string_tool(
    executor: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    doc: str | None = None,
    **options: Any,
) -> FunctionTool[..., Any]:
    """A tool whose function takes one string, with or without a type hint. `options` are those of `tool`."""
    if not callable(executor):
        raise DefinitionError(f"The `executor` of tool {name!r} must be a function, not {executor!r}.")
    owner = f"Tool {name or innermost(executor).__name__!r}"
    parameters = signature_of(executor, owner, caller_names()).parameters
    if extra := [parameter.name for parameter in parameters[1:] if parameter.default is UNTYPED]:
        raise DefinitionError(f"{owner} is given one string, so nothing would fill {extra[0]!r}. Use @tool.")
    taken = [parameter.name for parameter in parameters[:1]]
    schema = {
        "type": "object",
        "properties": {each: {"type": "string"} for each in taken},
        "required": taken,
        "additionalProperties": False,
    }
    return tool(executor, name=name, description=description, doc=doc, input_schema=schema, **options)


@dataclass(frozen=True)
class StepMessage:
    """One entry of a built agent's history."""

    role: Literal["user", "assistant", "developer"]
    content: str
    source: Message | None = field(default=None, repr=False, compare=False)

    def as_prompt(self) -> Message | dict[str, str]:
        return self.source or {"role": self.role, "content": self.content}


class History(list[StepMessage]):
    """A run's messages. The last is the `OUTPUT` step, whose text is `output`."""

    def __init__(self, result: Result) -> None:
        super().__init__(_as_steps(result.messages))
        self.result, self.output = result, result.output


class RunFailedError(PerdureError):
    """A built agent's run ended without an answer. `history` and `result` say how far it got."""

    def __init__(self, history: History) -> None:
        self.history, self.result = history, history.result
        super().__init__(
            f"Run {self.result.workflow_id} stopped ({self.result.stop_reason}): {self.result.error}"
        )


Interceptor = Callable[[StepMessage], Any]


class BuiltAgent(Agent):
    """An agent that can also run itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._interceptors: dict[object, Interceptor] = {}

    def attach_interceptor(self, interceptor: Interceptor) -> Callable[[], object]:
        """Call a function with each step and tool result of `run`, as it happens. Returns what detaches it.

        It runs in the caller's process and only watches: an exception in it is logged.
        """
        if not callable(interceptor):
            raise DefinitionError(f"An interceptor must be a function, not {interceptor!r}.")
        self._interceptors[key := object()] = interceptor
        return lambda: self._interceptors.pop(key, None)

    @property
    def system_prompt(self) -> str:
        """What the model is told. Instructions from a function, and MCP tools, join it when a run begins."""
        agent = self.compile().definition
        instructions = agent.instructions if isinstance(agent.instructions, str) else ""
        frame = turns.request_config(
            agent, instructions, agent.tools, turns.transfer_targets(agent, ()).values()
        )
        return step_protocol.system_prompt(frame) if agent.protocol == "steps" else frame.system

    def print_system_prompt(self) -> None:
        print(self.system_prompt)

    def run(
        self, query: Any, *, runtime: AgentRuntime | None = None, **options: Unpack[StartOptions]
    ) -> History:
        """Run to the end and return the messages, or raise `RunFailedError`.

        Each run starts clean unless it has a `session_id`. Without a `runtime`, all built agents
        share one, which lasts until the program ends.
        """
        runtime = runtime or shared_runtime()
        return runtime.call(self.run_async(query, runtime=runtime.inner, **options))

    async def run_async(
        self, query: Any, *, runtime: AsyncAgentRuntime | None = None, **options: Unpack[StartOptions]
    ) -> History:
        """`run`, for async code. Without a `runtime`, it opens one for this run."""
        if runtime is None:
            async with AsyncAgentRuntime() as own:
                return await self.run_async(query, runtime=own, **options)
        if isinstance(query, list | tuple):
            query = [item.as_prompt() if isinstance(item, StepMessage) else item for item in query]
        async with runtime.attended(self, query, options) as handle:
            if self._interceptors:
                await self._watch(handle)
            history = History(await handle.wait())
        if not history.result.is_success:
            raise RunFailedError(history)
        return history

    async def _watch(self, handle: AsyncHandle) -> None:
        calls: dict[str, ToolCall] = {}
        async with aclosing(handle.events()) as events:
            async for event in events:
                if event.depth:
                    continue
                if event.type is EventType.MESSAGE and (text := event.result or event.content):
                    await self._intercept(StepMessage("assistant", text))
                elif event.type is EventType.TOOL_CALL:
                    calls[event.call_id] = ToolCall(id="", name=event.tool_name, args=event.args or {})
                elif event.type is EventType.TOOL_RESULT and (call := calls.get(event.call_id)):
                    text = step_protocol.result_text(call, Value.of(event.result).text)
                    await self._intercept(StepMessage("developer", text))

    async def _intercept(self, message: StepMessage) -> None:
        for interceptor in list(self._interceptors.values()):
            try:
                if inspect.isawaitable(returned := await asyncio.to_thread(interceptor, message)):
                    await returned
            except Exception:
                logger.exception("An interceptor of agent %r failed.", self.name)


class AgentBuilder:
    """What `Agent.builder()` returns. Each method but `build` returns the builder."""

    def __init__(self) -> None:
        self._name, self._instructions = "", ""
        self._tools: list[Any] = []

    def set_name(self, name: str) -> Self:
        """Name the agent, and so its task queue and conversations. The default follows from its contents."""
        self._name = name
        return self

    def set_instructions(self, instructions: str) -> Self:
        if not isinstance(instructions, str):
            raise DefinitionError(f"set_instructions takes text, not {type(instructions).__name__}.")
        self._instructions = instructions
        return self

    def tool(self, given: Any = None, /, **fields: Any) -> Self:
        """Add anything that `Agent(tools=)` takes, or a string tool.

        A string tool is the arguments of `string_tool`: as keywords, as a dict, or as an object's attributes.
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
        """Make the agent, and check it.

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


_shared: list[AgentRuntime] = []
_sharing = threading.Lock()


def shared_runtime() -> AgentRuntime:
    """The runtime that built agents use when they are given none, for finding their runs and approvals."""
    with _sharing:
        if not _shared or _shared[0].call.is_closed:
            _shared[:] = [AgentRuntime()]
        return _shared[0]


def _as_steps(messages: Sequence[Message]) -> Iterator[StepMessage]:
    calls = {call.id: call for message in messages for call in message.calls}
    for message in messages:
        if message.role == "assistant":
            yield StepMessage("assistant", step_protocol.step_text(message), message)
        elif message.role == "tool":
            text = step_protocol.result_text(calls[message.call_id], message.content)
            yield StepMessage("developer", text, message)
        else:
            yield StepMessage("user" if message.role == "user" else "developer", message.content, message)
