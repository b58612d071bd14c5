"""Identify a function by its origin and a fingerprint, so that a worker never runs another in its place."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from enum import Enum
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from perdure.core.base import digest

PLAIN = "code-"
"""Starts the variant of a function that captured nothing, so that only its code can differ."""

_DEPTH = 5
_FACTS = 500
_LAYERS = 100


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
    if hasattr(type(thing), "_fingerprinted"):
        return list(thing._fingerprinted())
    slots = (getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ()) if name[:2] != "__")
    return [*getattr(thing, "__dict__", {}).values(), *slots]
