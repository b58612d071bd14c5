"""Read the value that a model wrote as text, in JSON or as Python would print it."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from perdure.core.base import Json, JsonObject
from perdure.core.json_values import storable

NO_VALUE = frozenset(("", "null", "none", "undefined"))
"""What models write, in any case, for an argument that they mean to leave out."""

_TRUTH = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "f", "n", "0"), False)
_NUMBER = re.compile(r"[+-]?(\d[\d_]*+(\.[\d_]*+)?|\.\d[\d_]*+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d\d0\s*")
"""Text such as "5.000", which much of the world reads as five thousand."""
_JSON_NUMBER = re.compile(r"(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\[^\\]")
_NUMBER_CHARS, _LITERAL_CHARS = 3_000, 100_000
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}


def scalars_in(text: str) -> Iterator[Json]:
    """The number and then the boolean that a text spells, if it does."""
    text = text.strip().lower()
    if len(text) < _NUMBER_CHARS and _NUMBER.fullmatch(text) and not THOUSANDS.fullmatch(text):
        number = Decimal(text)
        if number == number.to_integral_value() and number.adjusted() < len(text) + 20:
            yield int(number)
        elif math.isfinite(rounded := float(number)) and not rounded.is_integer():
            yield rounded
    if text in _TRUTH:
        yield _TRUTH[text]


def structure_in(text: str) -> Iterator[Json]:
    """The list, object or quoted string that a whole text spells, if it does."""
    text = text.strip()
    text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text
    if _WINDOWS_PATH.search(text):  # Its backslashes may not be meant as escapes.
        return iter(())
    for parse in (_json, _python) if text.startswith(("[", "{", "(", '"', "'")) else ():
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = storable(parse(text))
            return iter([value] if isinstance(value, dict | list | str) else [])
    return iter(())


def unique_keys(pairs: list[tuple[str, Json]]) -> JsonObject:
    """A JSON object from its pairs. Python's parser would silently keep the last of two with one key."""
    found: JsonObject = {}
    for key, value in pairs:
        if key in found and (type(found[key]), found[key]) != (type(value), value):
            raise ValueError(f"the key `{key[:100]}` appears twice. Remove one")
        found[key] = value
    return found


def _json(text: str) -> Json:
    return json.loads(text, strict=False, object_pairs_hook=unique_keys)


def _python(text: str) -> Json:
    """Parse a literal, but none in which Python would join strings, skip a comment or guess at an escape."""
    if len(text) > _LITERAL_CHARS:
        raise ValueError("it is too long")
    if re.search(r'#|"\s*"', _QUOTED.sub('"', text)) or set(_ESCAPE.findall(text)) - set("\\'\"nrtxuU"):
        raise ValueError("it has more than one reading")
    if not all(map(_JSON_NUMBER.fullmatch, re.findall(r"\b\d[\w.]*(?:[+-]\d+)?", _QUOTED.sub('"', text)))):
        raise ValueError("a number such as 000, 0x10 or 1_0 may be a part of another, or an id")
    return _literal(ast.parse(text, mode="eval").body)


def _literal(node: ast.expr | None) -> Json:
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, values):
            # JavaScript leaves the quotes off a key.
            names = [key.id if isinstance(key, ast.Name) else _literal(key) for key in keys]
            if all(type(name) in (str, int) for name in names):
                return unique_keys(list(zip(map(str, names), map(_literal, values), strict=True)))
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as number):
            return -_literal(number)
        case ast.Constant(str() | int() | float() | None as value):
            return json.loads(json.dumps(value))  # Refuses a number that is too long to record.
    raise ValueError("it is not a literal")
