"""Read a JSON value beside its JSON Schema, without validating it."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, repeat
from typing import Any

from perdure.core.base import Json, JsonObject

_MAX_HOPS = 6
"""References and unions followed in a row. A union that refers to itself would never end."""
_NUMBER = re.compile(r"[+-]?\d{1,40}(\.\d{0,40})?")


def unknown_keys(schema: JsonObject, value: Json) -> list[str]:
    """Report keys, at any depth, that the schema does not name and that a parser would drop in silence."""

    def within(part: JsonObject, value: Json, path: str) -> Iterator[str]:
        named = part.get("properties", {})
        is_closed = "properties" in part and not (
            part.get("additionalProperties") or "patternProperties" in part
        )
        for key, item, own in _members(part, value):
            if is_closed and isinstance(value, dict) and key not in named:
                yield f"{path}{key[:100]}: there is no such field. The fields are {', '.join(named)[:500]}"
            elif own and isinstance(item, dict | list):
                yield from check(own, item, f"{path}{key}.")

    def check(part: Json, value: Json, path: str) -> list[str]:
        return min(
            (list(within(each, value, path)) for each in _fitting(schema, part, value)), key=len, default=[]
        )

    return check(schema, value, "")


def normalised(schema: JsonObject, value: Json) -> Json:
    """One spelling for arguments that mean the same: no defaults written out, and `"21.00"` as `21`."""

    def plain(part: Json, value: Json) -> Json:
        if isinstance(value, dict | list):
            fitting = next(iter(_fitting(schema, part, value)), {})
            members = [(key, plain(own, item), own) for key, item, own in _members(fitting, value)]
            if isinstance(value, list):
                return [item for _, item, _ in members]
            return {
                key: item
                for key, item, own in members
                if "default" not in own or item != plain(own, own["default"])
            }
        kinds = str([each.get("type") for each in _choices(schema, part)])
        is_numeric = (
            isinstance(value, str) and _NUMBER.fullmatch(value) and re.search("number|integer", kinds)
        )
        if is_numeric or type(value) in (int, float):
            return {"#": Decimal(str(value)).as_integer_ratio()}
        return value

    try:
        return plain(schema, value)
    except (AttributeError, TypeError, RecursionError):  # A listed tool's schema may be malformed.
        return value


def _members(part: JsonObject, value: Json) -> Iterator[tuple[Any, Json, JsonObject]]:
    """The key or index, the value and the schema of each member of an object or an array."""
    if isinstance(value, dict):
        named, others = part.get("properties", {}), part.get("additionalProperties")
        members: Iterator[Any] = ((key, item, named.get(key, others)) for key, item in value.items())
    else:
        parts = chain(part.get("prefixItems", ()), repeat(part.get("items")))
        members = zip(range(len(value)), value, parts, strict=False)
    return ((key, item, own if isinstance(own, dict) else {}) for key, item, own in members)


def _fitting(root: JsonObject, part: Json, value: Json) -> list[JsonObject]:
    kind = "object" if isinstance(value, dict) else "array"
    return [each for each in _choices(root, part) if kind in each.get("type", kind)]


def _choices(root: JsonObject, part: Json, depth: int = 0) -> list[JsonObject]:
    """The schemas of which a value must fit one, with references and unions followed."""
    if not isinstance(part, dict) or "allOf" in part or depth > _MAX_HOPS:
        return [{}]
    if "$ref" in part:
        folder, _, name = str(part["$ref"]).removeprefix("#/").partition("/")
        return _choices(root, root.get(folder, {}).get(name), depth + 1)
    union = part.get("anyOf") or part.get("oneOf")
    return [each for branch in union for each in _choices(root, branch, depth + 1)] if union else [part]
