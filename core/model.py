"""The seam between the engine and a model: one request, one reply or one classified failure."""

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


class RequestConfig(Frozen):
    """The part of a request that stays the same from turn to turn."""

    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: JsonObject | None = None
    """Sent where the server can enforce it. `system` already asks for it in words."""
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class ModelRequest:
    """One model turn.

    Messages are whole, and every call has exactly one result. Within a run on one worker the
    same `RequestConfig` and `Message` objects come back each turn, so their encoding can be kept.
    """

    frame: RequestConfig
    messages: Sequence[Message]
    agent: str = ""
    run_id: str = ""


class ModelReply(Frozen):
    """A complete answer. The engine gives calls with an empty or repeated id a new one."""

    message: Message
    finish: Literal["stop", "length", "content_filter"] = "stop"
    usage: Usage = Usage()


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


class ModelFailure(Exception):
    """A model call that gave no answer. The message is safe to record: it holds no secret."""

    def __init__(
        self, kind: FailureKind, message: str, *, retry_after: float | None = None, usage: Usage | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = usage
        """What the provider said that the attempt cost, if it said."""

    @property
    def retryable(self) -> bool:
        return self.kind in ("rate_limit", "unavailable", "model_mistake")


@runtime_checkable
class Model(Protocol):
    """Anything that can take a turn. It makes one attempt; Temporal does the retrying."""

    @property
    def name(self) -> str:
        """The model as `provider/model`."""

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelReply:
        """Answer, passing each piece of answer text to `on_text`, or raise `ModelFailure`."""
