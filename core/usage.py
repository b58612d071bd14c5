"""What a run has spent, and what it may spend."""

from typing import Self

from pydantic import ConfigDict, Field

from perdure.core.base import Frozen, JsonObject


class Usage(Frozen):
    """Tokens and money spent on model calls. Add two together with `+`."""

    input_tokens: int = 0
    """All prompt tokens, including those read from a cache or written to one."""
    output_tokens: int = 0
    """All completion tokens, reasoning included."""
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's prompt cache."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that was written to that cache, which some providers charge more for."""
    reasoning_tokens: int = 0
    """The part of `output_tokens` that was spent on reasoning."""
    requests: int = 0
    lost_requests: int = 0
    """The part of `requests` whose reply was lost, with a worker or a connection. The provider may have
    billed them, so each is given the tokens and cost of the reply that replaced it."""
    priced_usd: float = 0.0
    """The cost of the requests whose price is known."""
    unpriced_requests: int = 0
    """The number of requests whose price is unknown."""

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    @property
    def cost_usd(self) -> float | None:
        """The whole cost, or None if any request has no known price."""
        return None if self.unpriced_requests else self.priced_usd

    def to_dict(self) -> JsonObject:
        """The token and request counts, with `total_tokens` and `cost_usd`, as a JSON object."""
        counts = self.model_dump(exclude={"priced_usd", "unpriced_requests"})
        return {**counts, "total_tokens": self.total_tokens, "cost_usd": self.cost_usd}

    def with_lost(self, earlier: "Usage", lost: int) -> "Usage":
        """Add `earlier` attempts, and `lost` more, to a reply's usage. Each lost one costs as it did."""
        count = lost + earlier.lost_requests
        tokens = {name: value * count for name, value in self.__dict__.items()}
        return self + earlier + Usage(**{**tokens, "requests": lost, "lost_requests": lost})

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: value + getattr(other, name) for name, value in self.__dict__.items()})


class Budget(Frozen):
    """Limits for a run and all its sub-agents together. None means no limit.

    Tokens and cost are checked between model calls, so the last call may go over.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    tokens: int | None = Field(default=None, ge=0)
    """Input and output tokens together."""
    cost_usd: float | None = Field(default=None, ge=0)
    """US dollars. The run stops with `cost_unmeasurable` if a model's price is unknown."""
    seconds: float | None = Field(default=None, gt=0, le=10 * 365 * 86_400)
    """Wall-clock time from the run's start, pauses and waits for approval included."""

    def less(self, tokens: int, cost_usd: float) -> Self:
        """What remains after spending or reserving this much."""
        return self.replace(
            tokens=None if self.tokens is None else max(0, self.tokens - tokens),
            cost_usd=None if self.cost_usd is None else max(0.0, self.cost_usd - cost_usd),
        )

    def share(self, ways: int) -> "Budget":
        """One of `ways` equal parts. Time is not divided: a parent's deadline stops its children."""
        return Budget(
            tokens=None if self.tokens is None else self.tokens // ways,
            cost_usd=None if self.cost_usd is None else self.cost_usd / ways,
        )
