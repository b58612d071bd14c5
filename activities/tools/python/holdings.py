"""Fingerprint the credentials and other values that a function holds, which may be one tenant's.

`FunctionDef.accepts` compares these, so that a deploy can take a run over and another tenant cannot.
"""

import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import SecretBytes, SecretStr

from perdure.activities.redaction import secret_variables
from perdure.activities.tools.python.fingerprints import PLAIN, layers, variant_of
from perdure.core.base import digest
from perdure.core.definitions import FunctionDef

_WHOSE = re.compile(
    r"(^|[_-])(api[_-]?key|token|secret|password|credentials?|auth|authorization|dsn|tenant([_-]?id)?)$"
    r"|(secret|access|private)_key$",
    re.IGNORECASE,
)
"""Names of values that are a credential, or say whose the function is."""
_DEPTH, _WIDTH = 3, 100
_ROUNDS = 2_000


def credentials_of(held: Iterable[str]) -> str:
    """A fingerprint of literal credentials, or "" if there are none.

    A value that a secret variable holds counts as that variable's name, so that it can be rotated.
    """
    if not (texts := list(filter(None, held))):
        return ""
    for name, value in sorted(secret_variables().items(), key=lambda item: (-len(item[1]), item[0])):
        texts = [t.replace(value, f"${{{name}}}") if value == t or len(value) >= 8 else t for t in texts]
    return _slow_digest(digest(*sorted(set(texts)), length=64))


def holdings_of(thing: object) -> dict[str, Any]:
    """The `credentials` and `captured` of a `FunctionDef`, from what a closure or an object holds."""
    if hasattr(thing, "_held_credentials"):
        return {"credentials": credentials_of(thing._held_credentials())}
    # What lies deeper in a function that chooses by the context is every tenant's.
    named = _values(thing, 1 if _reads_context(thing) else _DEPTH, set())
    rest = sorted(f"{name}={text}" for name, text in _values(thing, 1, set()) if not _WHOSE.search(name))
    return {
        "credentials": credentials_of(text for name, text in named if _WHOSE.search(name)),
        "captured": _slow_digest(digest(*rest, length=64)) if rest else "",
    }


def lookup_credentials(lookup: object) -> str:
    """The fingerprint of a key or headers function. One that ignores the context is as good as a literal."""
    if _reads_context(lookup):
        return ""
    own = (text for _, text in _values(lookup, 1, set()))
    return credentials_of([*own, *_sources(lookup), holdings_of(lookup)["credentials"]])


def _sources(lookup: object) -> Iterator[str]:
    """The names and literals by which a function finds its key, as in `lambda: tokens["north"]`."""
    for layer in filter(inspect.isfunction, layers(lookup)):
        code = layer.__code__
        yield from code.co_names
        yield from (text for text in code.co_consts if isinstance(text, str) and text != layer.__doc__)


def with_function(definition: FunctionDef, function: object) -> FunctionDef:
    """Add an approval or headers function to the variant, to tell apart tools that differ only in it."""
    if not callable(function):
        return definition
    variants = (definition.variant, variant_of(function))
    is_plain = all(variant.startswith(PLAIN) for variant in variants)
    return definition.replace(variant=PLAIN * is_plain + digest(*variants, length=10))


@functools.lru_cache(maxsize=1_000)
def _slow_digest(text: str) -> str:
    """History keeps this, so it must not be a quick way to test guesses at a password."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"perdure credentials", _ROUNDS).hex()[:10]


def _reads_context(thing: object) -> bool:
    """Whether a function reads `tenant` or `context` from an argument, and holds no tenant of its own."""
    read = {name for layer in layers(thing) if inspect.isfunction(layer) for name in layer.__code__.co_names}
    return bool(read & {"tenant", "context"}) and "tenant" not in dict(_values(thing, 1, set()))


def _values(thing: object, depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    """The names and texts of the plain values that something holds, down to `depth` levels."""
    seen.add(id(thing))
    is_callable = inspect.isroutine(thing) or isinstance(thing, functools.partial)
    for layer in layers(thing) if is_callable else [thing]:
        for name, value in islice(_members(layer), _WIDTH):
            for each in value[:_WIDTH] if isinstance(value, tuple) else [value]:
                each = each.get_secret_value() if isinstance(each, SecretStr | SecretBytes) else each
                if isinstance(each, str | bytes | PurePath | UUID) or type(each) is int:
                    yield name, each.decode(errors="replace") if isinstance(each, bytes) else str(each)
                elif name.lower().endswith("headers") and isinstance(each, Mapping):
                    yield from ((str(header), str(text)) for header, text in each.items())
                elif depth > 1 and id(each) not in seen:
                    yield from _values(each, depth - 1, seen)


def _members(thing: Any) -> Iterator[tuple[str, Any]]:
    """What a closure, a partial, a dict or an object holds directly, by name."""
    if inspect.isfunction(thing):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells if cell != types.CellType())
        if "<" in thing.__qualname__:  # As in `lambda tenant=tenant: ...`.
            named = reversed(thing.__code__.co_varnames[: thing.__code__.co_argcount])
            yield from zip(named, reversed(thing.__defaults__ or ()), strict=False)
    elif isinstance(thing, functools.partial):
        yield from zip(map(str, count()), thing.args, strict=False)
        yield from thing.keywords.items()
    elif type(thing) is dict:
        yield from ((str(name), value) for name, value in list(islice(thing.items(), _WIDTH)))
    elif not isinstance(
        holder := thing.__self__ if inspect.ismethod(thing) else thing, type | types.ModuleType
    ):
        yield from list(getattr(holder, "__dict__", {}).items())
