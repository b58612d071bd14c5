"""Describe runs, model calls and tool calls in the words of OpenTelemetry's GenAI conventions.

Each function gives what is always safe to export, and with `content` also what people and models wrote.
"""

import json
from collections.abc import Iterable
from typing import Any

from perdure.activities.redaction import scrub
from perdure.core.activity_io import Call, CallResult, Compacted, ModelCall, Turn
from perdure.core.base import JsonObject
from perdure.core.messages import Message
from perdure.core.runs import RunInput, RunOutcome
from perdure.core.usage import Usage

Attributes = dict[str, Any]

_CHARS = 16_000
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


def of_run(given: RunInput, outcome: RunOutcome, *, content: bool) -> Attributes:
    """The attributes of a run's span."""
    found = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": outcome.agent,
        **(_model(given.agent.models[0].name) if given.agent.models else {}),
        **_usage(outcome.usage),
        "perdure.run_id": outcome.run_id,
        "perdure.stop_reason": outcome.stop_reason.value,
        "perdure.turns": outcome.turns,
    }
    # A session id may be an address or a name. The conversation's own id is a hash of it.
    if given.lineage.session_id and given.lineage.scope:
        found["gen_ai.conversation.id"] = given.lineage.scope
    if content and given.prompt:
        found["gen_ai.input.messages"] = _messages(given.prompt)
    if content and outcome.output and not given.options.withhold:
        answer = Message(role="assistant", content=outcome.text)
        found["gen_ai.output.messages"] = _messages([answer], finish_reason="stop")
    return found


def of_model_call(call: ModelCall, *, content: bool) -> Attributes:
    """The attributes of a model call's request. Its content is only the new messages."""
    found = {"gen_ai.operation.name": "chat", "gen_ai.agent.name": call.agent, **_model(call.model.name)}
    if content:
        found["gen_ai.input.messages"] = _messages(call.view.new)
        if call.frame and call.frame.system:
            found["gen_ai.system_instructions"] = _json(
                [{"type": "text", "content": text(call.frame.system)}]
            )
    return found


def of_reply(call: ModelCall, reply: Turn | Compacted, *, content: bool) -> Attributes:
    """The attributes that a model's reply adds to its call's span."""
    found = _usage(reply.usage)
    if isinstance(reply, Turn):
        finish = "tool_call" if reply.message.calls else reply.finish
        found["gen_ai.response.finish_reasons"] = (finish,)
        named = {"gen_ai.response.model": reply.model, "gen_ai.response.id": reply.id}
        found |= {name: value for name, value in named.items() if value}
        if content:
            said = reply.message.replace(blocked=call.withhold)
            found["gen_ai.output.messages"] = _messages([said], finish_reason=finish)
    return found


def of_call(call: Call, *, content: bool) -> Attributes:
    """The attributes of a call to a tool or another function."""
    found: Attributes = {"gen_ai.agent.name": call.agent}
    if call.role == "tool":
        found["gen_ai.operation.name"] = "execute_tool"
        found["gen_ai.tool.name"] = call.tool_name or call.function.name
        found["gen_ai.tool.call.id"] = call.call_id
        found["gen_ai.tool.type"] = "function"
        if content:
            found["gen_ai.tool.call.arguments"] = text(_json(call.args))
    return found


def of_result(call: Call, outcome: CallResult, *, content: bool) -> Attributes:
    """The attributes that a tool's result adds to its call's span."""
    return {"gen_ai.tool.call.result": text(outcome.value.text)} if content and call.role == "tool" else {}


def text(written: str) -> str:
    """Text that is safe to export: secrets are scrubbed, and long text is cut short."""
    masked = scrub(written)
    return masked if len(masked) <= _CHARS else f"{masked[:_CHARS]}…"


def _model(name: str) -> Attributes:
    provider, _, model = name.partition("/")
    return {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": model or name}


def _usage(usage: Usage) -> Attributes:
    found = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "perdure.cost_usd": usage.cost_usd,
    }
    return {name: value for name, value in found.items() if value is not None}


def _messages(messages: Iterable[Message], **fields: str) -> str:
    return _json([{"role": message.role, "parts": _parts(message), **fields} for message in messages])


def _parts(message: Message) -> list[JsonObject]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.call_id, "response": text(message.content)}]
    # Text that an output guardrail has not passed stays out, as it does of events.
    said = (
        [{"type": "text", "content": text(message.content)}]
        if message.content and not message.blocked
        else []
    )
    return said + [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": text(_json(call.args))}
        for call in message.calls
    ]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
