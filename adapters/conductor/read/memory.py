"""Read `memory.messages`, in Conductor's chat format or in the TypeScript client's own."""

from typing import Literal

from perdure.adapters.conductor.schema import MemoryConfig, Part, either
from perdure.core.base import Json
from perdure.core.messages import Message, ToolCall
from perdure.core.runs import Value


class _Entry(Part):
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
        """TypeScript gives a call the role `tool` too, and tells it apart by its `args`."""
        return self.role == "tool" and self.args is None


class _Call(Part):
    name: str
    task_reference_name: str = ""
    args: dict[str, Json] = either("input", "inputParameters", "arguments", default={})


def read_memory(memory: MemoryConfig) -> tuple[Message, ...]:
    """Providers refuse a call without its result and a result without its call, so those become text.

    Clients trim their memory by count, which leaves both.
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
    # Clients name every call of a tool alike, so ids are made new.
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
