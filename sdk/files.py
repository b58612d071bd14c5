"""Read a file or a stream that a user names, and refuse at once one that is too large."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from perdure.core.errors import DefinitionError


def read_bytes(source: Path | BinaryIO, limit: int, what: str) -> bytes:
    """Read the whole source. Over `limit` bytes or on failure, raise a `DefinitionError` naming `what`."""
    try:
        with source.expanduser().open("rb") if isinstance(source, Path) else nullcontext(source) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise DefinitionError(f"{what} cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise DefinitionError(f"{what} is over the limit of {limit >> 20} MB.")
    return data


def read_text(source: Path | BinaryIO, limit: int, what: str) -> str:
    """Like `read_bytes`, but decode the data as UTF-8, UTF-16 or UTF-32, whichever it is."""
    data = read_bytes(source, limit, what)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DefinitionError(f"{what}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
