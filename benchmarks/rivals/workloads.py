"""The work that every contender does. A prompt spells out its own script, so the model keeps no state."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

INSTRUCTIONS = "Look up what you are asked to, then answer."
MODEL = "gpt-4o"
MAX_TURNS = 500
TEAM = 8


@dataclass(frozen=True)
class Workload:
    title: str
    turns: int
    """Model turns that call tools. One more gives the answer."""
    width: int = 1
    size: int = 64
    delay: float = 0.0
    runs: int = 1
    at_once: int = 1
    team: bool = False
    repeats: int = 15

    def prompt(self) -> str:
        return f"{self.turns} {self.width} {self.size} {self.delay} {secrets.token_hex(6)}"

    def answer(self, prompt: str) -> str:
        keys = (key for turn in range(self.turns) for key in keys_for(prompt, turn))
        return digest(looked_up(key, self.size) for key in keys)


WORKLOADS = {
    "one": Workload("1 tool", turns=1, runs=3),
    "steady": Workload("1 tool, 20 runs in a row", turns=1, runs=20, repeats=3),
    "ten": Workload("10 tools in turn", turns=10),
    "wide": Workload("5 turns of 4 tools", turns=5, width=4),
    "team": Workload("Team of 8", turns=1, team=True, repeats=5),
    "many": Workload("32 runs at once", turns=3, runs=32, at_once=32, repeats=3),
    "long": Workload("100 results of 4 KB", turns=100, size=4096, repeats=3),
    "crowd": Workload("300 runs, 500 ms model", turns=1, delay=0.5, runs=300, at_once=300, repeats=3),
    "recovery": Workload("Recovery after kill -9", turns=3, delay=-1, repeats=3),
}
"""A negative delay makes the model hold its first request for the second turn, until the kill."""


def keys_for(prompt: str, turn: int) -> list[str]:
    _, width, _, _, nonce = prompt.split()
    return [f"{nonce}-{turn}-{index}" for index in range(int(width))]


def looked_up(key: str, size: int) -> str:
    return (f"{key} " * size)[: size - 1] + "."


def digest(results: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(results)).encode()).hexdigest()[:16]
