"""Functions that run in a Conductor client as worker tasks: their definitions, inputs and results."""

from collections.abc import Sequence
from typing import Literal

from perdure.activities.redaction import scrub_error, scrub_result
from perdure.adapters.conductor.schema import present
from perdure.core import limits
from perdure.core.activity_io import Call, CallResult
from perdure.core.base import Json, JsonObject, encodable
from perdure.core.definitions import AgentDef, FunctionDef, functions_in
from perdure.core.json_values import map_leaves, mended, too_deep
from perdure.core.messages import Message
from perdure.core.runs import Value

Purpose = Literal["tool", "guardrail", "router", "stop_when", "gate", "handoff", "callback"]

TIMEOUT_SECONDS = 365 * 86_400.0
"""The default timeout, in effect none: a client may work for as long as it extends its lease."""
RETRIES = 2
"""The default retry count, which is what every client's task definitions ask for."""

_STATE, _UPDATES = "_agent_state", "_state_updates"
CONTEXT_KEY = "__agentspan_ctx__"
_CONTEXT_KEYS = (CONTEXT_KEY, "__toolContext__")
"""The npm client takes a tool's context from either of these."""
_REASON_CHARS = 4_000


def client_function(task: str, purpose: Purpose, **config: Json) -> FunctionDef:
    """Define a function that a client runs as the task `task`. `purpose` sets its input and output format."""
    return FunctionDef(
        name=task,
        kind="remote",
        config={"as": purpose, **present(**config)},
        effect="write" if purpose == "tool" else "read",
        timeout_seconds=TIMEOUT_SECONDS,
        retries=RETRIES,
    )


def purpose_of(function: FunctionDef | None) -> Purpose | None:
    """What a client's function is used as, or None for any other function."""
    return function.config.get("as") if function and function.kind == "remote" else None


def required_workers(definition: AgentDef) -> list[str]:
    """The names of the tasks that a client must poll for."""
    return list(dict.fromkeys(f.name for f in functions_in(definition) if f.kind == "remote"))


def task_input(call: Call, messages: Sequence[Message] = ()) -> JsonObject:
    """A task's `inputData`. `messages` is `call.transcript`, loaded."""
    value, turn = call.args.get("value"), call.args.get("turn", 0)
    match _purpose(call):
        case "guardrail":
            return {"content": Value.of(value).text, "iteration": turn}
        case "router":
            return {"prompt": value}
        case "stop_when":
            return {"result": value, "iteration": turn, "messages": wire_messages(messages)}
        case "gate":
            return {"result": value}
        case "handoff":
            speakers, speaker = call.function.config["speakers"], call.args.get("speaker")
            return {
                "result": value,
                "active_agent": str(speakers.index(speaker) if speaker in speakers else 0),
                "conversation": "\n\n".join(message.content for message in messages),
                "is_transfer": False,
                "transfer_to": "",
            }
        case "callback":
            given = {"messages": wire_messages(messages)} if call.transcript else {}
            return given | ({"llm_result": value} if value is not None else {})
    # Tools trust their state and context, so a model must not be able to supply its own.
    args = {name: value for name, value in call.args.items() if name not in _CONTEXT_KEYS}
    return {**args, _STATE: call.state}


def task_outcome(call: Call, status: str, output: JsonObject | None, reason: str = "") -> CallResult:
    """Convert a task's final update to a call result. Malformed output gives an error result."""
    if status != "COMPLETED":
        cause = scrub_error(encodable(reason or f"the task ended as {status}"))[:_REASON_CHARS]
        return CallResult.of(call, "error", f"Error: {cause}")
    try:
        if too_deep(output):
            raise ValueError(f"is nested more than {limits.MAX_JSON_DEPTH} levels deep")
        given = mended(_value(call, output or {}))
        value = Value.of(masked := _masked(given))
    except ValueError as error:
        return CallResult.of(call, "error", f"Error: {call.function.name!r} ran, but its result {error}.")
    return CallResult.of(call, "ok", value).replace(
        state=_changes(call, output or {}), has_masks=masked != given
    )


def wire_messages(messages: Sequence[Message]) -> list[JsonObject]:
    """A transcript as Conductor's chat messages, without drafts that a guardrail refused."""
    return [_wire_message(message) for message in messages if not message.blocked]


def _wire_message(message: Message) -> JsonObject:
    entry: JsonObject = {"role": message.role, "message": message.content}
    if message.calls:
        calls = [{"name": c.name, "taskReferenceName": c.id, "input": c.args} for c in message.calls]
        entry |= {"role": "tool_call", "tool_calls": calls}
    elif message.role == "tool":
        entry |= {"toolCallId": message.call_id, "taskReferenceName": message.call_id}
    return entry


def _purpose(call: Call) -> str:
    return purpose_of(call.function) or call.role


def _value(call: Call, output: JsonObject) -> Json:
    """Extract the engine's value from a task's output. Raises `ValueError` if the output is malformed."""
    purpose = _purpose(call)
    wrapped = output.get("result")
    reply = wrapped if isinstance(wrapped, dict) and len(output) == 1 else output
    match purpose:
        case "guardrail":
            return {
                "passed": _flag(reply, "passed"),
                "message": Value.of(reply.get("message") or "").text,
                "fixed_output": reply.get("fixed_output", reply.get("fixedOutput")),
            }
        case "router":
            return reply.get("selected_agent", reply.get("result"))
        case "stop_when":
            return not _flag(reply, "should_continue")
        case "gate":
            if reply.get("decision") not in ("continue", "stop"):
                raise ValueError('has no `decision` of "continue" or "stop"')
            return reply["decision"] == "stop"
        case "handoff":
            config = call.function.config
            chosen = str(reply.get("active_agent")) == str(config["speakers"].index(config["target"]))
            return _flag(reply, "handoff") and chosen
        case "callback":
            return None
    result = {key: value for key, value in output.items() if key != _UPDATES}
    return wrapped if list(result) == ["result"] else result


def _changes(call: Call, output: JsonObject) -> JsonObject:
    """The state keys that a tool changed. Clients return the whole state, but history needs only these."""
    updates = output.get(_UPDATES)
    if _purpose(call) != "tool" or not isinstance(updates, dict):
        return {}
    changes = {key: new for key, new in updates.items() if key not in call.state or call.state[key] != new}
    masked: JsonObject = _masked(changes)
    return masked


def _masked(value: Json) -> Json:
    """A client's value as history may hold it: strict JSON, with no secret that this process knows."""
    return map_leaves(mended(value), lambda leaf: scrub_result(leaf) if isinstance(leaf, str) else leaf)


def _flag(reply: JsonObject, key: str) -> bool:
    if not isinstance(flag := reply.get(key), bool):
        raise ValueError(f"has no `{key}` of true or false")
    return flag
