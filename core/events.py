"""What a caller sees of a run as it goes."""

from datetime import datetime
from enum import StrEnum

from perdure.core.approvals import Approval
from perdure.core.base import Frozen, Json, JsonObject
from perdure.core.messages import NotRun
from perdure.core.runs import Status, StopReason
from perdure.core.usage import Usage


class EventType(StrEnum):
    THINKING = "thinking"
    TEXT_DELTA = "text_delta"
    RESET = "reset"
    MESSAGE = "message"
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    HANDOFF = "handoff"
    AGENT_DONE = "agent_done"
    WAITING = "waiting"
    APPROVED = "approved"
    REJECTED = "rejected"
    EXPIRED = "expired"
    USER_MESSAGE = "user_message"
    PAUSED = "paused"
    RESUMED = "resumed"
    GUARDRAIL_PASS = "guardrail_pass"
    GUARDRAIL_FAIL = "guardrail_fail"
    ROUTE = "route"
    STEP = "step"
    COMPACTION = "compaction"
    FALLBACK = "fallback"
    ERROR = "error"
    DONE = "done"


class Event(Frozen):
    """One happening. Fields that do not apply to its `type` keep their defaults."""

    type: EventType
    content: str = ""
    tool_name: str = ""
    call_id: str = ""
    args: JsonObject | None = None
    result: Json = None
    is_error: bool = False
    not_run: NotRun | None = None
    """On a `tool_result`: why the tool was never started."""
    name: str = ""
    """The model, guardrail or step concerned."""
    target: str = ""
    """The agent that is handed the work."""
    child_id: str = ""
    approval: Approval | None = None
    approval_id: str = ""
    by: str = ""
    attempt: int = 1
    usage: Usage | None = None
    output: Json = None
    status: Status | None = None
    stop_reason: StopReason | None = None
    error: str = ""

    workflow_id: str = ""
    """The run it happened in: the one being followed, or a descendant."""
    agent: str = ""
    parent_id: str | None = None
    root_id: str = ""
    depth: int = 0
    seq: int = 0
    """Its number within that run, from 1. Token deltas and resets have none."""
    time: datetime | None = None
    cursor: str = ""
    """Pass it to `events(after=...)` to go on from here."""
