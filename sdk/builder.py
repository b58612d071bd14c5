"""Run an agent from `Agent.builder()` without an explicit runtime.

A built agent is an ordinary `Agent` on the step protocol. Its `run` gives the transcript as the
model saw it: each step as JSON text, and each tool result as a `developer` message.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.activities.attempts import logger
from perdure.core import step_protocol
from perdure.core.events import EventType
from perdure.core.messages import Message, ToolCall
from perdure.core.runs import Value
from perdure.sdk.client.handle import AsyncHandle
from perdure.sdk.client.internals import connection_of
from perdure.sdk.client.result import Result, RunFailedError
from perdure.sdk.client.runtime import AsyncAgentRuntime, attended_run
from perdure.sdk.client.start import StartOptions
from perdure.sdk.client.sync import AgentRuntime
from perdure.sdk.parts.base import BaseAgent


@dataclass(frozen=True)
class StepMessage:
    """One entry of a built agent's history: a request, a step as JSON text, or a tool result."""

    role: Literal["user", "assistant", "developer"]
    content: str
    source: Message | None = field(default=None, repr=False, compare=False)

    def as_prompt(self) -> Message | dict[str, str]:
        """This entry in the form that a prompt's list of messages takes."""
        return self.source or {"role": self.role, "content": self.content}


class History(list[StepMessage]):
    """A run's messages. The last is the `OUTPUT` step, whose text is `output`."""

    def __init__(self, result: Result) -> None:
        super().__init__(_as_steps(result.messages))
        self.result, self.output = result, result.output


Interceptor = Callable[[StepMessage], Any]
Interceptors = Mapping[object, Interceptor]


async def run_built(
    agent: BaseAgent[Any],
    query: Any,
    interceptors: Interceptors,
    runtime: AsyncAgentRuntime | None,
    options: StartOptions,
) -> History:
    """Implement `BuiltAgent.run_async`."""
    if isinstance(query, list | tuple):
        query = [item.as_prompt() if isinstance(item, StepMessage) else item for item in query]
    async with (
        nullcontext(runtime) if runtime else AsyncAgentRuntime() as runtime,
        attended_run(runtime, agent, query, options) as handle,
    ):
        if interceptors:
            await _watch(handle, interceptors)
        history = History(await handle.wait())
    if not history.result.is_success:
        raise RunFailedError(history.result, history)
    return history


async def _watch(handle: AsyncHandle, interceptors: Interceptors) -> None:
    """Pass the root run's steps and tool results to the interceptors until the run ends."""
    calls: dict[str, ToolCall] = {}
    async with aclosing(handle.events()) as events:
        async for event in events:
            if event.depth:
                continue
            if event.type is EventType.MESSAGE and (text := event.result or event.content):
                await _intercept(interceptors, event.agent, StepMessage("assistant", text))
            elif event.type is EventType.TOOL_CALL:
                calls[event.call_id] = ToolCall(id="", name=event.tool_name, args=event.args or {})
            elif event.type is EventType.TOOL_RESULT and (call := calls.get(event.call_id)):
                text = step_protocol.result_text(call, Value.of(event.result).text)
                await _intercept(interceptors, event.agent, StepMessage("developer", text))


async def _intercept(interceptors: Interceptors, agent: str, message: StepMessage) -> None:
    for interceptor in list(interceptors.values()):
        try:
            if inspect.isawaitable(returned := await asyncio.to_thread(interceptor, message)):
                await returned
        except Exception:
            logger.exception("An interceptor of agent %r failed.", agent)


_shared: list[AgentRuntime] = []
_sharing = threading.Lock()


def shared_runtime() -> AgentRuntime:
    """The runtime that built agents use by default. Use it to find their runs and approvals."""
    with _sharing:
        if not _shared or connection_of(_shared[0]).is_closed:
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
