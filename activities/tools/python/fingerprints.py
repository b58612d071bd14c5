"""Identify a function by its origin and a fingerprint, so that a worker never runs another in its place."""

import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import count, islice
from pathlib import Path, PurePath
from typing import Any

from perdure.activities.redaction import secret_variables
from perdure.core.base import digest
from perdure.core.definitions import FunctionDef

PLAIN = "code-"
"""Starts the variant of a function that captured nothing, so that only its code can differ."""

_DEPTH = 5
_FACTS = 500
_LAYERS = 100
_ROUNDS = 2_000
_WHOSE = re.compile(
    r"(^|_)(api_?key|token|secret|password|credentials?|dsn|tenant(_?id)?)$|(secret|access|private)_key$",
    re.IGNORECASE,
)
"""Names of captured values that are a credential, or say whose the function is."""


def innermost(function: Callable[..., Any]) -> Any:
    """The function under any decorators, partials and method binding."""
    inner: Any = inspect.unwrap(function)
    if isinstance(inner, functools.partial):
        return innermost(inner.func)
    if inspect.ismethod(inner):
        return innermost(inner.__func__)
    return inner if inspect.isroutine(inner) or inspect.isclass(inner) else innermost(type(inner).__call__)


def layers(function: Any) -> Iterator[Any]:
    """The function, and then each thing that it wraps, binds or partly applies."""
    for _ in range(_LAYERS):
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif (function := getattr(function, "__wrapped__", None)) is None:
            return


def namesake(function: Callable[..., Any]) -> Any:
    """What gives a tool its name and description: the function, or the class of a callable object."""
    *_, last = layers(function)
    return last if inspect.isroutine(last) or inspect.isclass(last) else type(last)


def origin_of(function: Callable[..., Any]) -> str:
    """`module:qualified_name`. A script goes by the name it has when imported."""
    inner = innermost(function)
    module = getattr(inner, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):
        file = getattr(sys.modules.get(module), "__file__", None)
        module = Path(file).stem if file else "__main__"
    # Only the last part, since one file is `tools` from its folder and `app.tools` from above.
    return f"{module.rpartition('.')[2]}:{inner.__qualname__}"


def variant_of(thing: object) -> str:
    """A fingerprint of a function's file and code, and of the plain values that it captured."""
    facts = digest(*islice(_facts(thing, _DEPTH, set()), _FACTS), length=10)
    inner = inspect.unwrap(thing) if inspect.isfunction(thing) else None
    is_plain = inspect.isbuiltin(thing) or (
        inspect.isfunction(inner)
        and not inner.__closure__
        and not ("<" in inner.__qualname__ and inner.__defaults__)
    )
    return PLAIN + facts if is_plain else facts


def credentials_of(held: Iterable[str]) -> str:
    """A fingerprint of literal credentials, or "" if there are none.

    A value that a secret variable holds counts as that variable's name, so that it can be rotated.
    """
    variables = sorted(secret_variables().items(), key=lambda item: (-len(item[1]), item[0]))
    texts = []
    for text in filter(None, held):
        for name, value in variables:
            text = text.replace(value, f"${{{name}}}") if value == text or len(value) >= 8 else text
        texts.append(text)
    return _slow_digest(digest(*sorted(texts), length=64)) if texts else ""


def holdings_of(thing: object) -> dict[str, Any]:
    """The `credentials` and `captured` of a `FunctionDef`, from what a closure or an object holds."""
    if hasattr(thing, "_held_credentials"):
        return {"credentials": credentials_of(thing._held_credentials())}
    values = [
        (name, str(value)) for layer in layers(thing) for name, value in _captured(layer) if _is_plain(value)
    ]
    held = [value for name, value in values if _WHOSE.search(name)]
    rest = sorted(f"{name}={value}" for name, value in values if not _WHOSE.search(name))
    return {"credentials": credentials_of(held), "captured": digest(*rest, length=10) if rest else ""}


@functools.lru_cache(maxsize=1_000)
def _slow_digest(text: str) -> str:
    """History keeps this, so it must not be a quick way to test guesses at a password."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"perdure credentials", _ROUNDS).hex()[:10]


def _captured(thing: Any) -> Iterator[tuple[str, Any]]:
    """The values that a closure, a partial or an object holds directly, by name."""
    if inspect.isfunction(thing):
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells if cell != types.CellType())
        if "<" in thing.__qualname__:  # As in `lambda tenant=tenant: ...`.
            named = reversed(thing.__code__.co_varnames[: thing.__code__.co_argcount])
            yield from zip(named, reversed(thing.__defaults__ or ()), strict=False)
    elif isinstance(thing, functools.partial):
        yield from zip(map(str, count()), thing.args, strict=False)
        yield from thing.keywords.items()
    elif not inspect.isclass(holder := getattr(thing, "__self__", thing)) and not inspect.ismodule(holder):
        yield from getattr(holder, "__dict__", {}).items()


def _is_plain(value: object) -> bool:
    return isinstance(value, str | PurePath) or type(value) is int


def _facts(thing: Any, depth: int, seen: set[int]) -> Iterator[str]:
    if isinstance(thing, str | bytes | int | float | Enum | PurePath | None):
        yield repr(thing)[:2000]
        return
    yield type(thing).__name__
    if depth == 0 or id(thing) in seen or isinstance(thing, type | types.ModuleType):
        return
    seen.add(id(thing))
    for part in _parts(thing):
        yield from _facts(part, depth - 1, seen)


def _parts(thing: Any) -> list[Any]:
    if inspect.isfunction(thing):
        code = thing.__code__
        constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
        captured = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        body = digest(
            str(Path(code.co_filename).absolute()), code.co_code.hex(), repr((code.co_names, constants))
        )
        return [body, *captured, *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, list | tuple):
        return list(thing[:_FACTS])
    if isinstance(thing, dict):
        return [part for item in islice(thing.copy().items(), _FACTS) for part in item]
    slots = (getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ()) if name[:2] != "__")
    return [*getattr(thing, "__dict__", {}).values(), *slots]


def with_function(definition: FunctionDef, function: object) -> FunctionDef:
    """Add an approval or headers function to the variant, to tell apart tools that differ only in it."""
    if not callable(function):
        return definition
    variants = (definition.variant, variant_of(function))
    is_plain = all(variant.startswith(PLAIN) for variant in variants)
    held = (definition.credentials, holdings_of(function)["credentials"])
    return definition.replace(
        variant=PLAIN * is_plain + digest(*variants, length=10),
        credentials=digest(*held, length=10) if all(held) else "".join(held),
    )
