"""Durable AI agents on Temporal. Each name is loaded when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.activities.providers.endpoint import Endpoint
    from perdure.activities.tools.function import OutcomeUnknown, ToolContext, ToolError
    from perdure.activities.tools.http.tool import http_tool
    from perdure.activities.tools.mcp.toolset import mcp_tool
    from perdure.core.approvals import Approval
    from perdure.core.errors import (
        ApprovalError,
        ConfigurationError,
        DefinitionError,
        PerdureError,
        RunFinishedError,
        RunNotFoundError,
        StoreError,
    )
    from perdure.core.events import Event, EventType
    from perdure.core.messages import Attachment, Message
    from perdure.core.runs import Status, StopReason
    from perdure.core.usage import Budget, Usage
    from perdure.core.activity_io import GuardrailResult
    from perdure.sdk.agents.agent import Agent
    from perdure.sdk.agent_files.loader import load_agent
    from perdure.sdk.client.sync import AgentRuntime, Handle
    from perdure.sdk.builder import AgentBuilder, RunFailedError, string_tool
    from perdure.sdk.parts.guardrails import Guardrail, ModelGuardrail, RegexGuardrail, guardrail
    from perdure.sdk.client.handle import AsyncHandle
    from perdure.sdk.agents.pipeline import Pipeline, Step, define_agent
    from perdure.sdk.client.result import Result
    from perdure.sdk.parts.conditions import max_messages, stop_message, text_mention, token_usage, tool_result, when
    from perdure.sdk.client.runtime import AsyncAgentRuntime
    from perdure.sdk.client.schedules import Schedule
    from perdure.sdk.history.status import RunStatus
    from perdure.sdk.parts.tools import agent_tool, ask_person, tool, tools_from
    from perdure.worker.telemetry.setup import RunIdFilter

__all__ = [
    "Agent",
    "AgentBuilder",
    "AgentRuntime",
    "Approval",
    "ApprovalError",
    "AsyncAgentRuntime",
    "AsyncHandle",
    "Attachment",
    "Budget",
    "ConfigurationError",
    "DefinitionError",
    "Endpoint",
    "Event",
    "EventType",
    "Guardrail",
    "GuardrailResult",
    "Handle",
    "Message",
    "ModelGuardrail",
    "OutcomeUnknown",
    "PerdureError",
    "Pipeline",
    "RegexGuardrail",
    "Result",
    "RunFailedError",
    "RunFinishedError",
    "RunIdFilter",
    "RunNotFoundError",
    "RunStatus",
    "Schedule",
    "Status",
    "Step",
    "StopReason",
    "StoreError",
    "ToolContext",
    "ToolError",
    "Usage",
    "agent_tool",
    "ask_person",
    "define_agent",
    "guardrail",
    "http_tool",
    "load_agent",
    "max_messages",
    "mcp_tool",
    "stop_message",
    "string_tool",
    "text_mention",
    "token_usage",
    "tool",
    "tool_result",
    "tools_from",
    "when",
]

_NAMES = {
    "activities.providers.endpoint": "Endpoint",
    "activities.tools.function": "OutcomeUnknown ToolContext ToolError",
    "activities.tools.http.tool": "http_tool",
    "activities.tools.mcp.toolset": "mcp_tool",
    "core.approvals": "Approval",
    "core.errors": "ApprovalError ConfigurationError DefinitionError PerdureError "
    "RunFinishedError RunNotFoundError StoreError",
    "core.events": "Event EventType",
    "core.messages": "Attachment Message",
    "core.runs": "Status StopReason",
    "core.usage": "Budget Usage",
    "core.activity_io": "GuardrailResult",
    "sdk.agents.agent": "Agent",
    "sdk.client.sync": "AgentRuntime Handle",
    "sdk.parts.guardrails": "Guardrail ModelGuardrail RegexGuardrail guardrail",
    "sdk.client.handle": "AsyncHandle",
    "sdk.agents.pipeline": "Pipeline Step define_agent",
    "sdk.client.result": "Result",
    "sdk.parts.conditions": "max_messages stop_message text_mention token_usage tool_result when",
    "sdk.client.runtime": "AsyncAgentRuntime",
    "sdk.history.status": "RunStatus",
    "sdk.parts.tools": "agent_tool ask_person tool tools_from",
    "sdk.builder": "AgentBuilder RunFailedError string_tool",
    "sdk.client.schedules": "Schedule",
    "worker.telemetry.setup": "RunIdFilter",
    "sdk.agent_files.loader": "load_agent",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"perdure.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
