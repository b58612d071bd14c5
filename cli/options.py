"""Arguments and options that several commands share, and readers for their values."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure.core.errors import DefinitionError
from perdure.core.limits import MAX_INPUT_BYTES
from perdure.sdk import files

Json = Annotated[bool, typer.Option("--json", help="Write JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first on a terminal.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, from `perdure runs`.")]
Target = Annotated[
    str,
    typer.Argument(
        metavar="AGENT",
        help="FILE.py[:AGENT], MODULE[:AGENT], a YAML or JSON agent file, or the name of a served agent.",
    ),
]
Tools = Annotated[
    list[str] | None,
    typer.Option("--tools", metavar="MODULE", help="A module or file with tools that an agent file names."),
]
TaskQueue = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this task queue, not the one named after the agent.")
]
Services = Annotated[
    str | None,
    typer.Option(metavar="MODULE:NAME", help="A mapping of live objects, for ToolContext.services."),
]
Attach = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="An image or a file for the model, or its URL.")
]


def pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    """Read repeated `KEY=VALUE` options."""
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (equals and key.strip()):
            raise DefinitionError(f"{option} takes KEY=VALUE, not {item[:100]!r}.")
        if found.setdefault(key.strip(), value) != value:
            raise DefinitionError(f"{option} gives {key.strip()[:100]!r} two values. Keep one.")
    return found


def read_text(given: str) -> str:
    """The text itself, or standard input for `-`."""
    if given != "-" or not sys.stdin:
        return given if given != "-" else ""
    return files.read_text(sys.stdin.buffer, MAX_INPUT_BYTES, "Standard input").rstrip("\r\n")


def read_json(given: str, option: str, *, may_round: bool = False) -> Any:
    """JSON as typed, from `@FILE`, or from standard input for `-`."""
    from perdure.sdk import typed_json

    is_file = given.startswith("@")
    text = (
        files.read_text(Path(given[1:]), MAX_INPUT_BYTES, f"{option}: {given[1:]}")
        if is_file
        else read_text(given)
    )
    try:
        return typed_json.read_json(text, option, may_round=may_round)
    except DefinitionError as error:
        if given[:1] in ("@", "-") or '"' in given:
            raise
        raise DefinitionError(f"""{error} Quote it, as in '{{"cents": 500}}', or use @FILE.""") from None
