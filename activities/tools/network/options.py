"""Turn the options that HTTP tools and MCP servers share into a checked definition."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from perdure.activities.tools.network.credentials import is_opaque
from perdure.activities.tools.python.fingerprints import PLAIN
from perdure.core.base import digest
from perdure.core.definitions import FunctionDef
from perdure.core.errors import DefinitionError
from perdure.core.problems import checking
from perdure.core.validation import function_faults


def names(value: Any) -> Any:
    """Read one name as a list of one, and give a set an order that is the same in every process."""
    if isinstance(value, str):
        return (value,)
    return tuple(sorted(value)) if isinstance(value, set | frozenset) else value


def texts(values: Any) -> Any:
    """Read numbers and paths among a mapping's values as text, and leave the rest to validation."""
    if not isinstance(values, Mapping):
        return values or {}
    return {name: str(v) if isinstance(v, int | float | PurePath) else v for name, v in values.items()}


def variant(definition: FunctionDef, held: Sequence[str], credentials: Iterable[str]) -> str:
    """Tell apart objects that differ only in what the worker holds, such as two tenants' tokens.

    With nothing `held`, any later version may take over a run, as for a function that captured nothing.
    """
    facts = digest(definition.encoded().decode(), *held, length=64)
    if not all(map(is_opaque, credentials)):
        # History keeps this, so it must not be a quick way to test guesses at a password.
        facts = hashlib.pbkdf2_hmac("sha256", facts.encode(), b"perdure variant", 50_000).hex()
    return facts[:10] if held else PLAIN + facts[:10]


def checked(owner: str, definition: FunctionDef, **changes: Any) -> FunctionDef:
    """The definition with these changes, if its name, timeout and retries make sense."""
    with checking(owner):
        definition = FunctionDef(**{**dict(definition), **changes})
    if not definition.name.strip():
        raise DefinitionError(f"{owner} needs a name.")
    for fault in function_faults(definition):
        raise DefinitionError(f"{owner}: {fault}")
    return definition
