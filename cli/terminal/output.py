"""Write to the user. Results go to standard output, and all else to standard error (`aside=True`).

Much of the text comes from a model or a tool, so Rich markup is never interpreted, and control characters
are escaped, even in a pipe.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console

_reserved: list[TextIO] = []


def say(text: str, style: str = "") -> None:
    """Write a line of the result. `style`, such as `bold red`, applies on a terminal."""
    write(text, style, aside=False)


def note(text: str, style: str = "") -> None:
    """Write a line of progress or advice to standard error."""
    write(text, style, aside=True)


def write(text: str, style: str, *, aside: bool) -> None:
    if (stream := _stream(aside)) is None:
        return
    if stream.isatty():
        console(aside=aside).print(clean(text), style=style or None, soft_wrap=True)
    else:
        print(clean(text), file=stream, flush=True)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Write a value to standard output as ASCII JSON. With `indent=None`, it takes one line."""
    from perdure.core.long_integers import jsonable

    plain = jsonable(value)
    print(json.dumps(plain, indent=indent), file=_stream(False), flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write aligned columns, one row per line. On a terminal, only the last column is cut to fit."""
    from rich.cells import cell_len, set_cell_size

    lines = [[one_line(str(cell)) for cell in row] for row in (headers, *rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(headers) - 1)]
    room = max(console().width - sum(widths) - 2 * len(widths), 20) if is_terminal() else sys.maxsize
    for number, (*cells, last) in enumerate(lines):
        last = last if cell_len(last) <= room else set_cell_size(last, room - 1) + "…"
        say("  ".join((*map(set_cell_size, cells, widths), last)).rstrip(), "" if number else "bold")


def clean(text: str) -> str:
    """Escape control characters, so that the text is safe to print."""
    from perdure.core.base import printable

    return printable(text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 1000) -> str:
    """Collapse text to one line of about `limit` characters, so that it cannot forge a line of output."""
    return clean(" ".join(text[:limit].split())) + "…" * (len(text) > limit)


def quoted(text: str, indent: str = "") -> str:
    """Prefix every line after the first with `|`, so that the text cannot forge a line of output."""
    return text.replace("\r\n", "\n").replace("\n", f"\n{indent}  | ")


def count(number: int, noun: str) -> str:
    """A number with its noun, such as `1 run` or `1,200 runs`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shown(value: Any, indent: int | None = None) -> str:
    """Text as it is, and any other value as JSON."""
    from perdure.core.long_integers import jsonable

    if isinstance(value, str):
        return value
    return json.dumps(jsonable(value), ensure_ascii=False, indent=indent)


def when(moment: datetime | None) -> str:
    """Format a time in the user's time zone, or `-` for None."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else "-"


def is_terminal(*, aside: bool = False) -> bool:
    return (stream := _stream(aside)) is not None and stream.isatty()


def console(*, aside: bool = False) -> "Console":
    return _console(_stream(aside))


@contextmanager
def reserving_stdout() -> Iterator[None]:
    """Send what the user's code prints to standard error, so that standard output holds only the result."""
    _reserved.append(_stream(False))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved.pop()


def using_stdout() -> AbstractContextManager[object]:
    """Undo `reserving_stdout` for a while, if standard output is the terminal."""
    return redirect_stdout(_stream(not is_terminal()))


def _stream(aside: bool) -> TextIO:
    stream = sys.stderr if aside else _reserved[-1] if _reserved else sys.stdout
    # During a live display, Rich replaces the standard streams with proxies.
    return getattr(stream, "rich_proxied_file", stream)


@lru_cache(maxsize=2)
def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False)
