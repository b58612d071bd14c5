"""Durable AI agents on Temporal. Each name is loaded when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.activities.providers.endpoint import Endpoint
    from perdure.activities.tools.function import OutcomeUnknown, ToolContext, ToolError
    from perdure.activities.tools.http import http_tool
    from perdure.activities.tools.mcp import mcp_tool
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
    from perdure.core.work import GuardrailResult
    from perdure.sdk.agent import Agent
    from perdure.sdk.agent_files import load_agent
    from perdure.sdk.blocking import AgentRuntime, Handle
    from perdure.sdk.builder import AgentBuilder, RunFailedError, string_tool
    from perdure.sdk.guardrails import Guardrail, ModelGuardrail, RegexGuardrail, guardrail
    from perdure.sdk.handle import AsyncHandle
    from perdure.sdk.pipeline import Pipeline, Step, define_agent
    from perdure.sdk.result import Result
    from perdure.sdk.rules import max_messages, stop_message, text_mention, token_usage, tool_result, when
    from perdure.sdk.runtime import AsyncAgentRuntime
    from perdure.sdk.schedules import Schedule
    from perdure.sdk.status import RunStatus
    from perdure.sdk.tools import agent_tool, ask_person, tool, tools_from
    from perdure.worker.telemetry import RunIdFilter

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
    "activities.tools.http": "http_tool",
    "activities.tools.mcp": "mcp_tool",
    "core.approvals": "Approval",
    "core.errors": "ApprovalError ConfigurationError DefinitionError PerdureError "
    "RunFinishedError RunNotFoundError StoreError",
    "core.events": "Event EventType",
    "core.messages": "Attachment Message",
    "core.runs": "Status StopReason",
    "core.usage": "Budget Usage",
    "core.work": "GuardrailResult",
    "sdk.agent": "Agent",
    "sdk.blocking": "AgentRuntime Handle",
    "sdk.guardrails": "Guardrail ModelGuardrail RegexGuardrail guardrail",
    "sdk.handle": "AsyncHandle",
    "sdk.pipeline": "Pipeline Step define_agent",
    "sdk.result": "Result",
    "sdk.rules": "max_messages stop_message text_mention token_usage tool_result when",
    "sdk.runtime": "AsyncAgentRuntime",
    "sdk.status": "RunStatus",
    "sdk.tools": "agent_tool ask_person tool tools_from",
    "sdk.builder": "AgentBuilder RunFailedError string_tool",
    "sdk.schedules": "Schedule",
    "worker.telemetry": "RunIdFilter",
    "sdk.agent_files": "load_agent",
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
