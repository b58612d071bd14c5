"""Measurements as Markdown tables and a chart. As a script: `report.py results.json chart.svg`."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median

from lineup import LINEUP
from workloads import WORKLOADS

Results = dict[str, dict[str, list[dict[str, float]]]]
"""By workload and contender, the figures of each repeat."""

_COMPARISONS = {
    "Each out of the box": ("perdure", ["openai-stock", "pydantic-stock"]),
    "Same tuned server": ("perdure", ["openai", "pydantic"]),
    "Same server, our `write` tools": ("perdure-write", ["openai", "pydantic"]),
    "OpenAI's local model calls": ("perdure", ["openai-local"]),
    "DBOS": ("perdure", ["dbos"]),
    "LangGraph": ("perdure", ["langgraph"]),
    "Bare loop": ("perdure", ["bare"]),
    "Bare loop, our `write` tools": ("perdure-write", ["bare-write"]),
}
_COSTS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "Worker CPU, 32 runs": ("many", "cpu", lambda value: f"{value:.1f} s"),
    "Server CPU, 32 runs": ("many", "server_cpu", lambda value: f"{value:.1f} s"),
    "Memory after 300 runs": ("crowd", "memory", lambda value: f"{value / 1e6:.0f} MB"),
    "History, long run": ("long", "history_bytes", lambda value: f"{value / 1e6:.1f} MB"),
    "Events, long run": ("long", "events", lambda value: f"{value:.0f}"),
}
_CHARTED = ("ten", "many", "long", "recovery")


def tables(results: Results) -> str:
    titles = [WORKLOADS[key].title for key in results]
    names = [name for name in LINEUP if any(name in each for each in results.values())]
    times = ([LINEUP[name].title, *(_timed(results, key, name) for key in results)] for name in names)
    ratios = (
        [title, *(_ratio(results, key, *sides) for key in results)] for title, sides in _COMPARISONS.items()
    )
    costs = (
        [
            LINEUP[name].title,
            *(show(v) if (v := _median(results, key, name, of)) else "" for key, of, show in _COSTS.values()),
        ]
        for name in names
    )
    return "\n".join(
        [
            *_table(["Their time over ours", *titles], ratios),
            *_table(["Median ± half the range", *titles], times),
            *_table(["", *_COSTS], costs),
        ]
    )


def chart(results: Results) -> str:
    """One panel of bars for each of a few workloads."""
    parts = []
    for panel, key in enumerate(_CHARTED):
        x, y = 20 + panel % 2 * 470, 28 + panel // 2 * 240
        times = {n: s for n in LINEUP if not n.startswith("bare") and (s := _median(results, key, n))}
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold" font-size="15">{WORKLOADS[key].title}</text>')
        for row, (name, seconds) in enumerate(times.items(), 1):
            width, at = 150 * seconds / max(times.values()), y + 22 * row
            colour = "#2563eb" if name.startswith("perdure") else "#9ca3af"
            parts += [
                f'<text x="{x}" y="{at}">{LINEUP[name].title}</text>',
                f'<rect x="{x + 245}" y="{at - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{x + 250 + width:.1f}" y="{at}">{_duration(seconds)}</text>',
            ]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 490" font-family="sans-serif" '
        'font-size="12"><title>Median time; shorter is better</title>'
        '<rect width="960" height="490" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _median(results: Results, key: str, name: str, figure: str = "seconds") -> float:
    return median([each.get(figure, 0) for each in results.get(key, {}).get(name, [{}])])


def _timed(results: Results, key: str, name: str) -> str:
    if not (seconds := [each["seconds"] for each in results[key].get(name, [])]):
        return ""
    return f"{_duration(median(seconds))} ±{(max(seconds) - min(seconds)) / 2 / median(seconds):.0%}"


def _ratio(results: Results, key: str, ours: str, theirs: list[str]) -> str:
    best = min(filter(None, (_median(results, key, name) for name in theirs)), default=0)
    return f"{best / own:.2f}x" if best and (own := _median(results, key, ours)) else ""


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.3g} s"


def _table(head: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    for row in (head, ["---", *["--:"] * (len(head) - 1)], *(row for row in rows if any(row[1:]))):
        yield f"| {' | '.join(row)} |"
    yield ""


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(chart(measured))
    print(tables(measured))
