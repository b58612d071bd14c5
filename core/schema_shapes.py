"""Tell quickly whether a value has the shape that a JSON Schema asks for: its types, constants and keys.

This is no validator. It lets through whatever it does not understand, such as limits and patterns, so a
value that does not fit is certainly invalid. Unlike a validator's, its work is bounded for any schema.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import Any, Self
from urllib.parse import unquote

from perdure.core.base import Json, JsonObject
from perdure.core.written_values import NO_VALUE

_STEPS = 300_000
"""Some tenths of a second, and more than the values in any model's reply."""
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
TYPE_NAMES = frozenset(_TYPES.values())
_WORDLESS_FORMATS = ("date", "date-time", "time", "duration", "uuid")
_WORD_CHARS = 200
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _-](?=[^\W\d_])")
_ANYTHING: JsonObject = {}


class TooMuchWork(Exception):
    """A schema or a value has used up the steps that are allowed."""


class Shape:
    """One alternative of a schema, with its references and `allOf` merged in."""

    def __init__(self, part: JsonObject) -> None:
        self._part = part
        declared = part.get("type", ())
        self.types = {declared} if isinstance(declared, str) else set(declared[: len(TYPE_NAMES)])
        self.is_list = "array" in self.types
        self.types = self.types if self.types and self.types <= TYPE_NAMES else set(TYPE_NAMES)
        self.types |= {"integer"} if "number" in self.types else set()
        self.types |= {"null"} if part.get("nullable") else set()
        self.constants = [part["const"]] if "const" in part else part.get("enum")
        self.format = part.get("format")
        self.properties: JsonObject = part.get("properties", {})
        self.required = part["required"] if isinstance(part.get("required"), list) else ()
        self._others = _ANYTHING if "patternProperties" in part else part.get("additionalProperties", True)
        items = part.get("items", True)
        self._first = items if isinstance(items, list) else part.get("prefixItems", ())
        self._rest = _ANYTHING if isinstance(items, list) else items

    @cached_property
    def words(self) -> dict[str, list[str]]:
        """The constants that are strings, by their `folded` spelling."""
        return _by_spelling(each for each in self.constants or () if isinstance(each, str))

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """The keys that it lists, by their `folded` spelling."""
        return _by_spelling(self.properties)

    @cached_property
    def is_closed(self) -> bool:
        """Whether it lists an object's keys, and makes no provision for others."""
        opening = ("additionalProperties", "unevaluatedProperties", "patternProperties", "then", "else")
        return "properties" in self._part and all(self._part.get(key, False) is False for key in opening)

    def holds(self, value: Json) -> bool:
        """Whether the value is a list or an object, and this shape allows for one."""
        return isinstance(value, dict | list) and _TYPES[type(value)] in self.types

    def member(self, key: str | int) -> Json:
        """The schema of an object's key, or of a list's index."""
        if isinstance(key, str):
            return self.properties.get(key, self._others)
        return self._first[key] if key < len(self._first) else self._rest

    def admits(self, value: Json) -> bool:
        """Whether a value fits, leaving its members aside."""
        kind = _TYPES[type(value)]
        if kind not in self.types and not (kind == "number" and "integer" in self.types and not value % 1):
            return False
        if self.constants is not None:
            return value in self.constants
        if kind == "array":
            return bool(self._part.get("minItems", 0) <= len(value) <= self._part.get("maxItems", len(value)))
        if kind == "object":
            return all(key in value for key in self.required)
        return not (kind == "string" and self.format in _WORDLESS_FORMATS and value[:20].lower() in NO_VALUE)


def folded(word: str) -> str:
    """One spelling for `userId`, `USER_ID` and `user id`. Signs and whatever is beside a digit stay."""
    return _BETWEEN_WORDS.sub("", word.strip().casefold()) if len(word) < _WORD_CHARS else word


def _by_spelling(words: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for word in dict.fromkeys(words):
        found.setdefault(folded(word), []).append(word)
    return found


def _size(part: JsonObject) -> int:
    return 5 + len(part) + sum(len(each) for each in part.values() if isinstance(each, dict | list))


class Shapes:
    """The shapes in one schema at a time, with one allowance of work for them all."""

    def __init__(self) -> None:
        self.root = _ANYTHING
        self._steps = _STEPS
        self._known: dict[tuple[int, int], tuple[Json, list[Shape]]] = {}

    def of(self, root: JsonObject) -> Self:
        """Turn to this schema."""
        self.root = root
        return self

    def spend(self, steps: int) -> None:
        """Count work, and raise `TooMuchWork` once there has been too much."""
        self._steps -= steps
        if self._steps < 0:
            raise TooMuchWork

    def fits(self, part: Json, value: Json) -> bool:
        """Whether a value could be valid by this part of the schema."""
        for shape in self.choices(part):
            self.spend(1 + (len(shape.constants or ()) + len(shape.required)) // 64)
            if not shape.admits(value):
                continue
            members: Any = value.items() if type(value) is dict else None
            members = enumerate(value) if type(value) is list else members
            if not members or all(self.fits(shape.member(key), item) for key, item in members):
                return True
        return False

    def choices(self, part: Json) -> list[Shape]:
        """The shapes of which a value must fit one."""
        if (known := self._known.get(key := (id(self.root), id(part)))) is None:
            # The part is kept so that no other can be given its id.
            known = self._known[key] = (part, [Shape(each) for each in self._flattened(part, ())])
        return known[1]

    def _flattened(self, part: Json, seen: tuple[str, ...]) -> list[JsonObject]:
        if not isinstance(part, dict):
            return [] if part is False else [_ANYTHING]
        self.spend(_size(part))
        groups = [self._flattened(each, seen) for each in part.get("allOf", ())]
        for union in filter(None, (part.get("anyOf"), part.get("oneOf"))):
            groups.append([each for branch in union for each in self._flattened(branch, seen)])
        if (reference := part.get("$ref")) and reference not in seen:
            self.spend(len(reference))
            groups.append(self._flattened(self._target(reference), (*seen, reference)))
        flat = [part]
        for group in groups:
            flat = [self._merged(*pair) for pair in product(flat, group)]
        return flat

    def _merged(self, one: JsonObject, other: JsonObject) -> JsonObject:
        """A schema that allows all that both allow. Where they differ, it may allow more."""
        both = one | other
        if "properties" in one and "properties" in other:
            mine, theirs = one["properties"], other["properties"]
            shared = {key: {"allOf": [mine[key], theirs[key]]} for key in mine.keys() & theirs.keys()}
            both["properties"] = mine | theirs | shared
        if "required" in one and "required" in other:
            both["required"] = [*one["required"], *other["required"]]
        self.spend(_size(both))
        return both

    def _target(self, reference: str) -> Json:
        """What a reference within the schema points to. Any other allows anything."""
        start, *steps = unquote(reference).split("/")
        found: Json = self.root if start == "#" else None
        for step in steps:
            members = dict(zip(map(str, range(100)), found, strict=False)) if type(found) is list else found
            found = members and members.get(step.replace("~1", "/").replace("~0", "~"))
        return found
