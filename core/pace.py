"""Decide when the next request to one model, with one key, may be sent. The caller owns the clock.

With no stated limit, requests go at once until the provider refuses one. The rate then drops below what
the provider has just accepted, and climbs again for as long as nothing is refused.
"""

import math
from collections import deque

_CUT = 0.7
_DOUBLING_SECONDS = 5.0
_FIRST_CUT_FLOOR = 2.0
"""Requests a second. One refusal says too little to go lower; further ones do."""
_SLOWEST = 0.2
_WINDOW_SECONDS = 10.0
LONGEST_DEFERRAL_SECONDS = 30.0


class Pace:
    """The spacing of requests, in seconds."""

    def __init__(self) -> None:
        self._rate, self._refused_at, self._cut_at = math.inf, 0.0, -math.inf
        self._sent: deque[float] = deque()
        """When the latest requests were sent, without those that were refused."""
        self._next = self._backlog = -math.inf

    def learned_gap(self, now: float) -> float:
        """The time between requests that refusals call for. It is 0 if there has been none for long."""
        doublings = (now - self._refused_at) / _DOUBLING_SECONDS
        return 0.0 if doublings > 20 else 1 / (self._rate * 2.0 ** max(0.0, doublings))

    def reserve(self, now: float, least_gap: float, patience: float) -> float | None:
        """Take the next free moment, and return the wait until then. None if that is over `patience`."""
        start = max(now, self._next)
        if start - now > patience:
            return None
        self._next = start + max(least_gap, self.learned_gap(start))
        return start - now

    def defer(self, now: float, least_gap: float) -> float:
        """How long a request that found no room should stay away, so that such requests return in turn."""
        due = max(self._backlog, now) + max(least_gap, self.learned_gap(now))
        self._backlog = min(max(due, self._next), now + LONGEST_DEFERRAL_SECONDS)
        return self._backlog - now

    def sent(self, now: float) -> None:
        self._sent.append(now)
        while self._sent[0] < now - _WINDOW_SECONDS:
            self._sent.popleft()

    def refused(self, reserved_at: float, sent_at: float, now: float) -> None:
        """Slow down. A request that had its place before the last cut says nothing about the new rate."""
        if sent_at in self._sent:
            self._sent.remove(sent_at)
        earlier = [moment for moment in self._sent if moment <= sent_at]  # Later ones may yet be refused.
        accepted = max(sum(moment > sent_at - 1 for moment in earlier), len(earlier) / _WINDOW_SECONDS)
        if reserved_at >= self._cut_at:
            gap, self._cut_at = self.learned_gap(now), now
            self._rate = max(_CUT / gap, _SLOWEST) if gap else math.inf
        self._rate, self._refused_at = min(self._rate, max(_CUT * accepted, _FIRST_CUT_FLOOR)), now
