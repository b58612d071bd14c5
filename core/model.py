"""The interface between the engine and a model: one request, then one reply or one classified failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from perdure.core.base import Frozen, JsonObject
from perdure.core.messages import Message
from perdure.core.usage import Usage


class ToolSpec(Frozen):
    """A tool as the model sees it."""

    name: str
    description: str = ""
    input_schema: JsonObject = {}
    """The JSON Schema of its arguments."""


class RequestConfig(Frozen):
    """The part of a request that stays the same from turn to turn."""

    system: str = ""
    """The system prompt."""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: JsonObject | None = None
    """The JSON Schema of the answer, for servers that can enforce it. `system` also asks for it."""
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class ModelRequest:
    """What `Model.complete` is given for one turn.

    Messages are ready to send, and every tool call has exactly one result. Within a run on one worker,
    the same `RequestConfig` and `Message` objects are passed each turn, so a model may cache their
    encoding.
    """

    frame: RequestConfig
    """The system prompt, the tools and the sampling settings."""
    messages: Sequence[Message]
    agent: str = ""
    """The name of the agent that is asking."""
    run_id: str = ""


class ModelReply(Frozen):
    """What `Model.complete` returns. The engine replaces tool call ids that are empty or repeated."""

    message: Message
    """The assistant message, with its text and tool calls."""
    finish: Literal["stop", "length", "content_filter"] = "stop"
    """Why generation ended. A reply that calls tools also ends with `stop`."""
    usage: Usage = Usage()
    model: str = ""
    """The model that answered, as the provider names it, such as the dated version behind an alias."""
    id: str = ""
    """The provider's id for this response."""


FailureKind = Literal[
    "authentication",
    "billing",
    "bad_request",
    "context_overflow",
    "content_filter",
    "rate_limit",
    "unavailable",
    "model_mistake",
]
"""The kinds of `ModelFailure`. Each is also a `StopReason`."""


class ModelFailure(Exception):
    """Raise this from `Model.complete` when a call gives no reply.

    The message is recorded in history, so it must hold no secret.

    Args:
        kind: Decides whether the call is retried, and becomes the run's stop reason if it is final.
        message: What went wrong.
        retry_after: The seconds that the provider asked to wait before the next attempt.
        usage: What the failed attempt used, if the provider reported it.
    """

    def __init__(
        self, kind: FailureKind, message: str, *, retry_after: float | None = None, usage: Usage | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = usage
        """What the provider said that the attempt cost, if it said."""
        self.may_be_misaddressed = False
        """Nothing shows that a model is at the address, so the engine gives up within seconds."""

    @property
    def retryable(self) -> bool:
        """Whether the engine tries again: for `rate_limit`, `unavailable` and `model_mistake`."""
        return self.kind in ("rate_limit", "unavailable", "model_mistake")


@runtime_checkable
class Model(Protocol):
    """The protocol for a custom model. `complete` makes one attempt, and Temporal does the retrying."""

    @property
    def name(self) -> str:
        """The model as `provider/model`."""

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelReply:
        """Return the reply, or raise `ModelFailure`. Pass each piece of text to `on_text` as it arrives."""
