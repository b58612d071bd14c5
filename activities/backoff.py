"""Delays between tries, spread out so that callers which failed together do not return together."""

import itertools
import random
from collections.abc import Iterator


def delay(tries: int, first: float, longest: float) -> float:
    """Seconds to wait after this many earlier waits: `first`, doubling up to `longest`, less up to half."""
    return min(first * 2.0 ** min(tries, 40), longest) * random.uniform(0.5, 1)


def delays(first: float, longest: float) -> Iterator[float]:
    """Each `delay` in turn, without end."""
    return (delay(tries, first, longest) for tries in itertools.count())
