"""What workflows ask of activities, and what comes back."""

from typing import Literal

from perdure.core.base import Frozen, Json, JsonObject
from perdure.core.definitions import FunctionDef, ModelDef
from perdure.core.messages import Message, NotRun, SegmentRef, Summary, Transcript
from perdure.core.model import ModelReply, RequestConfig
from perdure.core.runs import Lineage, Value
from perdure.core.usage import Usage

HEARTBEAT_TIMEOUT_SECONDS = 5.0
TASK_TIMEOUT_SECONDS = 5.0
LOCAL_SECONDS = 0.5
"""How long a `read` function may hold the workflow task before it moves to a regular activity."""
REMOTE_LEASE_SECONDS = 90.0
"""How long a call in a wire client outlasts every gateway. A live gateway notices a lost client sooner."""


class TranscriptDelta(Frozen):
    """A transcript, naming what an activity was sent before instead of repeating it.

    It is `base`, then the first `known` messages of this Temporal run, then `new`. Those messages
    never change, so the Temporal run id and the count identify them. A worker that does not hold
    them pages them from the workflow by query.
    """

    base: SegmentRef | None = None
    known: int = 0
    new: tuple[Message, ...] = ()
    summary: Summary | None = None


class MessagePage(Frozen):
    messages: tuple[Message, ...] = ()


class ModelCall(Frozen):
    model: ModelDef
    agent: str
    view: TranscriptDelta
    frame: RequestConfig | None = None
    """Sent with the first call of a Temporal run; later calls find it as they find messages."""
    has_fallback: bool = False
    stream: bool = False
    withhold: bool = False
    without_tools: bool = False
    max_messages: int | None = None
    protocol: Literal["native", "steps"] = "native"
    scope: str = ""
    """As in `Lineage`."""


class Turn(ModelReply):
    """A model's reply as history records it."""

    attempt: int = 1
    discarded_tokens: int = 0
    """The part of `usage` that failed attempts took."""
    unfinished: bool = False
    """The model is thinking aloud, and takes another turn."""
    mistake: str = ""
    """The reply broke the step protocol. This text asks the model to mend it."""


class Compacted(Frozen):
    summary: Summary | None = None
    """None when nothing is left to shrink."""
    usage: Usage = Usage()


class StoreTranscript(Frozen):
    """Store the messages of `view` that come after `head`."""

    scope: str
    view: TranscriptDelta
    head: SegmentRef | None = None


class JoinConversation(Frozen):
    conversation: str
    run_id: str


Role = Literal[
    "tool", "step", "check", "guardrail", "condition", "router", "instructions", "toolset", "callback"
]
"""Why a function is called. Large values of a `tool` or `step` come back by reference."""


class Call(Frozen):
    """One call of a function."""

    function: FunctionDef
    key: str
    agent: str
    role: Role = "tool"
    args: JsonObject = {}
    values: dict[str, Value] = {}
    """More arguments, which the activity loads and parses."""
    outputs: dict[str, Value] = {}
    transcript: Transcript | None = None
    """Loaded into the argument `messages`."""
    lineage: Lineage = Lineage()
    call_id: str = ""
    tool_name: str = ""
    issued: float = 0.0
    """When the workflow task that made the call began, in seconds since the epoch."""
    gated: bool = False
    """The definition wants approval, so check the arguments and run nothing."""
    approved_by: str | None = None
    """Set, perhaps to an empty name, once a person has approved these arguments."""
    state: JsonObject = {}
    """For a remote tool: what the run's earlier remote tools left for it."""


class CallResult(Frozen):
    """How a call went.

    `ok`, `error` and `unknown` are final. The rest ran nothing, or nothing that counts, and send
    the call round again: through approval, with a stricter `effect`, or as a regular activity.
    """

    status: Literal["ok", "error", "unknown", "needs_approval", "stricter", "slow", "elsewhere"] = "ok"
    value: Value = Value()
    call_id: str = ""
    tool_name: str = ""
    state: JsonObject = {}
    """A remote tool's changes to `Call.state`."""
    not_run: NotRun | None = None
    """Set on an `error` that came before the function was started."""

    @property
    def is_final(self) -> bool:
        return self.status in ("ok", "error", "unknown")

    @classmethod
    def of(cls, call: Call, status: Literal["ok", "error", "unknown"], value: Value | str) -> "CallResult":
        value = Value(text=value) if isinstance(value, str) else value
        return cls(status=status, value=value, call_id=call.call_id, tool_name=call.tool_name)


def merged(state: JsonObject, changes: JsonObject) -> JsonObject:
    """Apply a remote tool's changes. Lists gain its unseen items, and other values are replaced."""

    def joined(old: Json, new: Json) -> Json:
        both_lists = isinstance(old, list) and isinstance(new, list)
        return [*old, *(item for item in new if item not in old)] if both_lists else new

    return {**state, **{key: joined(state.get(key), value) for key, value in changes.items()}}


def unknown_outcome(cause: str) -> str:
    return f"Outcome unknown: {cause}. It may or may not have taken effect, and it was not run again."


class GuardrailResult(Frozen):
    """A guardrail's verdict."""

    passed: bool
    message: str = ""
    fixed_output: Json = None
    """What `on_fail="fix"` puts in place of the text, or of a tool call's arguments."""


class HeartbeatDetails(Frozen):
    """Heartbeat details: an activity's notes to its next attempt, and to anyone watching."""

    declined: int = 0
    """Attempts that ran nothing, which do not count against any bound."""
    raised: int = 0
    note: str = ""
    """What the activity is waiting for, if that is unusual."""
    mistake: str = ""
    """Why the provider refused the model's last reply. The next attempt tells the model."""
    usage: Usage | None = None
    """Of a model's failed attempts so far."""
    attempt: int = 0
    offset: int = 0
    text: str = ""
    """The model's answer so far, from `offset` on."""
