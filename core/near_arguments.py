"""Read a call's arguments that are near to their schema, such as a list that was written as a string.

A value is replaced only if it cannot be valid and has one nearest reading that can. Anything else stays as
the model wrote it, and the tool's own check has the last word. The schema may be hostile: no pattern of
it is run, no reference leaves it, and the work is bounded.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic_core import to_json

from perdure.core.base import Json, JsonObject
from perdure.core.json_values import too_deep
from perdure.core.messages import ToolCall
from perdure.core.model import ToolSpec
from perdure.core.schema_shapes import TYPE_NAMES, Shape, Shapes, TooMuchWork, folded
from perdure.core.written_values import NO_VALUE, scalars_in, structure_in

_ENVELOPES = ("arguments", "args", "parameters", "params", "input", "tool_input", "kwargs", "properties", "")
_DATED = ("date", "date-time", "time", "duration")
_SEPARATOR = re.compile(r"[,\n]")
_GROUPED_DIGITS = re.compile(r"[+-]?(\d+,\d+|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)")
_UNIT = re.compile(r"[a-z][A-Z]\w{0,2}|[KMGT][a-z]")
"""A constant whose case is its meaning, as in mW and Mb."""
_GIVEN_UP = (TooMuchWork, RecursionError, AttributeError, LookupError, TypeError, ValueError)
"""What a schema that is too involved, or malformed, leads to."""


def as_meant(calls: Sequence[ToolCall], tools: Sequence[ToolSpec]) -> tuple[ToolCall, ...]:
    """The calls, with each argument that has only one possible meaning in the form that its tool takes."""
    schemas = {tool.name: tool.input_schema for tool in tools} if calls else {}
    shapes = Shapes()

    def read(call: ToolCall) -> ToolCall:
        if call.name in schemas and call.args:
            with suppress(*_GIVEN_UP):
                args = _Reader(shapes.of(schemas[call.name])).arguments(call.args, call.name)
                if args is not call.args and isinstance(args, dict) and not too_deep(args):
                    return call.replace(args=args)
        return call

    return tuple(map(read, calls))


def doubts_about(schema: JsonObject, value: Json) -> list[str]:
    """For a refusal: the parts of a value that have more than one meaning, with those meanings."""
    reader = _Reader(Shapes().of(schema))
    with suppress(*_GIVEN_UP):
        reader.read(schema, value, ())
    return list(reader.doubts.values())[:3]


class _Reader:
    """Reads values beside one schema."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self.doubts: dict[tuple[str, ...], str] = {}

    def arguments(self, args: JsonObject, tool_name: str) -> Json:
        """Read a whole call. At this level, a key that the schema does not provide for is no argument."""
        root = self._shapes.root
        if len(choices := self._shapes.choices(root)) == 1 and choices[0].is_closed:
            shape = choices[0]
            if not args.keys() <= shape.properties.keys():
                args = _renamed(shape, self._unpacked(shape, args, tool_name))
        return self.read(root, args, ())

    def _unpacked(self, shape: Shape, args: JsonObject, tool_name: str) -> JsonObject:
        """The arguments without an envelope around them, or with the one that a lone parameter needs."""
        while len(keys := _contents(args, tool_name)) == 1 and keys[0] in (*_ENVELOPES, tool_name):
            inner = args[keys[0]] if args[keys[0]] not in ("", None) else {}
            inner = next(structure_in(inner), None) if isinstance(inner, str) else inner
            if not isinstance(inner, dict) or (args.keys() & shape.properties.keys()) - inner.keys():
                break
            args = inner
        if len(shape.properties) == 1 and args and not args.keys() & shape.properties.keys():
            [(name, part)] = shape.properties.items()
            if any(args.keys() <= each.properties.keys() for each in self._shapes.choices(part)):
                return {name: args}
        return args

    def read(self, part: Json, value: Json, path: tuple[str, ...], *, may_wrap: bool = True) -> Json:
        """The value if it fits, else its one nearest reading, else the value with its members read."""
        shapes = self._shapes
        if shapes.fits(part, value):
            return value
        choices = shapes.choices(part)
        shapes.spend(5 + len(choices) * (2 + len(value) // 50 if isinstance(value, str | dict | list) else 2))
        mended = [self._mended(each, value, path) for each in choices if each.holds(value)]
        # For a table, [1, 2] may be one row or two.
        as_row = [[value]] * (may_wrap and isinstance(value, list) and any(each.is_list for each in choices))
        for readings in (
            [*mended, *as_row, *_spellings(choices, value)],
            self._decoded(part, value, path, may_wrap),
            self._repacked(part, value, path, may_wrap),
        ):
            meanings = {to_json(each).decode(): each for each in readings if shapes.fits(part, each)}
            if len(meanings) == 1:
                return meanings.popitem()[1]
            if meanings:
                either = " or ".join(text[:100] for text in list(meanings)[:3])
                self.doubts[path] = f"{'.'.join(path)[:200]}: it could mean {either}. Send the one you mean"
                return value
        return mended[0] if len(mended) == 1 else value

    def _mended(self, shape: Shape, value: Json, path: tuple[str, ...]) -> Json:
        """A list or an object with each member read. An optional one with "no value" gets its default."""
        if isinstance(value, list):
            return [self.read(shape.member(at), item, (*path, str(at))) for at, item in enumerate(value)]
        members = {}
        for key, given in _renamed(shape, value).items():
            part = shape.member(key)
            item = self.read(part, given, (*path, key))
            is_optional = key in shape.properties and key not in shape.required
            is_unsettled = (*path, key) in self.doubts
            if is_unsettled or not (is_optional and _is_unset(item, part)) or self._shapes.fits(part, item):
                members[key] = item
            elif isinstance(part, dict) and part.get("default") is not None:
                members[key] = part["default"]
            elif item == "" and any(each.types & {"integer"} for each in self._shapes.choices(part)):
                members[key] = item  # To a payment API, no amount may mean the whole.
        return members

    def _decoded(self, part: Json, value: Json, path: tuple[str, ...], may_wrap: bool) -> Iterator[Json]:
        """The same value in another type: what a string spells out, or a whole number as text."""
        choices = self._shapes.choices(part)
        if isinstance(value, str):
            yield from [each for each in scalars_in(value) if self._shapes.fits(part, each)][:1]
            yield from (self.read(part, each, path, may_wrap=may_wrap) for each in structure_in(value))
        elif isinstance(value, bool):
            yield from _spellings(choices, str(value))
        elif value in (0, 1):
            yield bool(value)
        # A float may have lost a digit already, as 1.10 does. A number for a date is not its text.
        if type(value) is int and not any(each.format in _DATED for each in choices):
            yield str(value)

    def _repacked(self, part: Json, value: Json, path: tuple[str, ...], may_wrap: bool) -> Iterator[Json]:
        """The value with one wrapper less, or with the list around it that it lacks."""
        lists = [each for each in self._shapes.choices(part) if each.is_list]
        if isinstance(value, dict) and path:
            keys = _contents(value, path[-1])
            if len(keys) == 1 and keys[0] in ("value", path[-1], *("item", "items") * bool(lists)):
                is_field = any(keys[0] in each.properties for each in self._shapes.choices(part))
                if not is_field:
                    yield self.read(part, value[keys[0]], path, may_wrap=may_wrap)
            if lists and list(value) == [str(at) for at in range(len(value))]:
                yield self.read(part, list(value.values()), path, may_wrap=False)
        elif isinstance(value, list) and len(value) == 1:
            yield self.read(part, value[0], path, may_wrap=False)
        for shape in lists if may_wrap else ():
            for items in _as_items(value):
                yield [
                    self.read(shape.member(at), item, path, may_wrap=False) for at, item in enumerate(items)
                ]


def _as_items(value: Json) -> Iterator[list[Json]]:
    """The lists that a value which is no list may stand for."""
    if not isinstance(value, str):
        yield from [[value]] * (value is not None and not isinstance(value, list))
        return
    text = value.strip()
    if text.lower() not in NO_VALUE and not text.startswith(("[", "{")) and not list(structure_in(text)):
        yield [value]
        if _SEPARATOR.search(text) and not _GROUPED_DIGITS.fullmatch(text):
            yield [piece.strip() for piece in _SEPARATOR.split(text)]


def _spellings(choices: Sequence[Shape], value: Json) -> Iterator[Json]:
    """The constants that a string differs from only in case and spacing, null among them."""
    if isinstance(value, str):
        wanted = folded(value)
        words = [word for shape in choices for word in shape.words.get(wanted, ())]
        if len(words) > 1 or not any(_UNIT.fullmatch(word) and word != value.strip() for word in words):
            yield from words
        yield from [None] * (wanted in NO_VALUE)


def _renamed(shape: Shape, value: JsonObject) -> JsonObject:
    """An object whose keys are spelt as its schema does, where they differ only as `userId` and `user_id`."""
    if not shape.is_closed or value.keys() <= shape.properties.keys():
        return value
    found = {key: shape.names.get(folded(key), []) for key in value}
    renamed = {found[key][0] if len(found[key]) == 1 else key: item for key, item in value.items()}
    return renamed if len(renamed) == len(value) else value


def _contents(wrapper: JsonObject, name: str) -> list[str]:
    """An object's keys, without those that a model copied from the schema of the value called `name`."""
    labels = {"type": (*TYPE_NAMES, "function", name), "name": (name,)}
    return [
        key
        for key, item in wrapper.items()
        if key == name or not (key in ("title", "description") or item in labels.get(key, ()))
    ]


def _is_unset(value: Json, part: Json) -> bool:
    """Whether a value asks for the default. Beside a default of "gzip", "none" asks for something else."""
    if isinstance(value, str) and (word := value.strip().lower()) in NO_VALUE:
        return word != "none" or not (isinstance(part, dict) and isinstance(part.get("default"), str))
    return value is None
