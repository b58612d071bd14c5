"""Read `memory.messages`, in Conductor's chat format or in the TypeScript client's own."""

from typing import Literal

from perdure.adapters.conductor.schema import MemoryConfig, Part, either
from perdure.core.base import Json
from perdure.core.messages import Message, ToolCall
from perdure.core.runs import Value


class _Entry(Part):
    """One message of `memory.messages`, in either format."""

    role: Literal["system", "user", "assistant", "tool_call", "tool"]
    message: Json = either("message", "content", "result", default="")
    calls: list[Json] = either("tool_calls", "toolCalls", default=[])
    name: str = either("name", "toolName", default="")
    args: Json = None
    tool_call_id: str = ""
    task_reference_name: str = ""
    media: list[Json] = []

    @property
    def is_result(self) -> bool:
        """Whether this is a tool result. TypeScript gives calls the role `tool` too, but with `args`."""
        return self.role == "tool" and self.args is None


class _Call(Part):
    name: str
    task_reference_name: str = ""
    args: dict[str, Json] = either("input", "inputParameters", "arguments", default={})


def read_memory(memory: MemoryConfig) -> tuple[Message, ...]:
    """Convert a config's memory to messages.

    Clients trim their memory by count, which can separate a tool call from its result. Providers reject
    either one alone, so an unpaired call or result becomes plain text.
    """
    entries = [_Entry.read(*item) for item in memory.each("messages")]
    messages: list[Message] = []
    position = 0
    while position < len(entries):
        entry, position = entries[position], position + 1
        if entry.media:
            raise entry.fault("media", "is not supported in memory. Send it as the run's media.")
        calls = _calls(entry)
        results = entries[position : position + len(calls)]
        if calls and sum(result.is_result for result in results) == len(calls):
            messages += _exchange(entry, calls, results, len(messages))
            position += len(calls)
        else:
            messages.append(_as_text(entry, calls))
    return tuple(messages)


def _calls(entry: _Entry) -> list[_Call]:
    if entry.args is not None:
        return [_Call.read({"name": entry.name, "input": entry.args}, entry.path)]
    return [_Call.read(*item) for item in entry.each("calls")]


def _exchange(entry: _Entry, calls: list[_Call], results: list[_Entry], number: int) -> list[Message]:
    """An assistant message with tool calls, followed by one tool message for each result."""
    # Clients give every call of a tool the same reference name, so unique ids are generated.
    made = [
        ToolCall(id=f"memory_{number}_{i}", name=call.name, args=call.args) for i, call in enumerate(calls)
    ]
    by_reference = {result.tool_call_id or result.task_reference_name: result for result in results}
    if len(by_reference) == len(calls) and by_reference.keys() == {c.task_reference_name for c in calls}:
        results = [by_reference[call.task_reference_name] for call in calls]
    answers = (
        Message(role="tool", call_id=call.id, name=call.name, content=_text(result))
        for call, result in zip(made, results, strict=True)
    )
    return [Message(role="assistant", content=_text(entry), calls=tuple(made)), *answers]


def _as_text(entry: _Entry, calls: list[_Call]) -> Message:
    if entry.is_result:
        return Message(role="user", content=f"[Result of {entry.name or 'a tool'}]: {_text(entry)}")
    lines = [_text(entry), *(f"[Called {call.name} with {Value.of(call.args).text}]" for call in calls)]
    role = entry.role if entry.role in ("system", "user") else "assistant"
    return Message.model_validate({"role": role, "content": "\n".join(filter(None, lines))})


def _text(entry: _Entry) -> str:
    return Value.of(entry.message).text
