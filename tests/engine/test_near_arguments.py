"""Arguments in a near form are read in their one meaning, and valid ones are never changed."""

import json
from datetime import date
from typing import Any, Literal

import jsonschema
import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel, TypeAdapter

from perdure.core.messages import ToolCall
from perdure.core.model import ToolSpec
from perdure.core.near_arguments import as_meant, doubts_about


class Line(BaseModel):
    sku: str
    unit_count: int = 1
    parts: list["Line"] = []


def meant(schema, args):
    (call,) = as_meant([ToolCall(id="1", name="f", args=args)], [ToolSpec(name="f", input_schema=schema)])
    return call.args


def taking(kind, **more):
    """The schema of one parameter, `x`, of this type."""
    part = kind if isinstance(kind, dict) else TypeAdapter(kind).json_schema()
    return {"$defs": part.get("$defs", {}), "properties": {"x": part}, "required": ["x"], **more}


@pytest.mark.parametrize(
    ("kind", "written", "read"),
    [
        (list[str], '["red"]', ["red"]),
        (list[str], '"[\\"red\\"]"', ["red"]),
        (list[str], '```json\n["two\nlines"]\n```', ["two\nlines"]),
        (list[str], "['red', \"it's\",]", ["red", "it's"]),
        (list[str], "007", ["007"]),
        (list[str], 7, ["7"]),
        (list[str], {"item": ["red"]}, ["red"]),
        (list[str], {"0": "red", "1": "blue"}, ["red", "blue"]),
        (list[str], {}, []),
        (list[str], [["red", "blue"]], ["red", "blue"]),
        (list[int], "1, 2,3", [1, 2, 3]),
        (list[int], ["[1, 2]"], [1, 2]),
        (list[tuple[int, int]], [1, 2], [[1, 2]]),
        (tuple[float, str], "(1.5, 2)", [1.5, "2"]),
        (dict[str, Any], "{'a': True, b: null, 'c': '5'}", {"a": True, "b": None, "c": "5"}),
        (list[Line], {"sku": 12}, [{"sku": "12"}]),
        (list[Line], ['{"sku": "a", "parts": "[{\\"sku\\": 1}]"}'], [{"sku": "a", "parts": [{"sku": "1"}]}]),
        (
            Line | None,
            {"SKU": "a", "unitCount": "2", "parts": None},
            {"sku": "a", "unit_count": 2, "parts": []},
        ),
        (Line, {"x": {"sku": "a"}}, {"sku": "a"}),
        (int, " 5.0 ", 5),
        (int, "9007199254740993", 9007199254740993),
        (int, {"type": "integer", "value": "5"}, 5),
        (float, "-.5e1", -5),
        (bool, "False", False),
        (bool, 1, True),
        (str, 1234567890123456789, "1234567890123456789"),
        (str, ["Oslo"], "Oslo"),
        (int | None, "null", None),
        (list[str] | None, "None", None),
        (date | None, "", None),
        (Literal["in_progress", "done"], "In Progress", "in_progress"),
        (Literal["true", "false"], True, "true"),
        (Literal[1, 2], "2", 2),
        (list[Literal["red", "blue"]], "RED,blue", ["red", "blue"]),
        ({"allOf": [{"type": "array"}, {"items": {"type": "integer"}}]}, '["1"]', [1]),
        ({"$ref": "#/properties/x/definitions/a~1b", "definitions": {"a/b": {"type": "number"}}}, "1", 1),
    ],
)
def test_a_value_with_one_meaning_is_read(kind, written, read):
    assert json.dumps(meant(taking(kind), {"x": written})) == json.dumps({"x": read})


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        *[(str | None, text) for text in ("null", '["red"]', "5", "")],
        *[(list[str], text) for text in ('["red", "bl', "", "null", "['a' 'b']", "['C:\\dir']", "[open()]")],
        *[(float, each) for each in ("1,000", "NaN", "1e999.5", "5%", True, "", None)],
        *[(str, each) for each in (1.10, True, {"a": 1}, ["a", "b"])],
        (str | list[str], '["red"]'),
        (int, "5.5"),
        (int, "5.000"),
        (float, "1e999"),
        (list[float], "1.250,75"),
        (list[int], "[1,000]"),
        (list[str], "[2024_001, 0x10]"),
        (list[str], "['C:\\new']"),
        (Literal["mW", "kW"], "MW"),
        (int, {"type": "percent", "value": 5}),
        (bool, 2),
        (list[int], "1,000"),
        (list[float], "[NaN]"),
        (dict[str, int], '{"a": 1, "a": 2}'),
        (date, 20270301),
        (Literal["A+", "A-"], "a"),
        (list, "[" * 70 + "]" * 70),
    ],
)
def test_a_valid_value_and_one_with_no_sure_meaning_are_left(kind, written):
    assert json.dumps(meant(taking(kind), {"x": written})) == json.dumps({"x": written})


@pytest.mark.parametrize(
    ("kind", "written", "meanings"),
    [
        (list[str], "red, blue", '["red, blue"] or ["red","blue"]'),
        (Literal["mb", "MB"], "Mb", '"mb" or "MB"'),
        (Literal["none", "low"] | None, "None", '"none" or null'),
        (list[list[int]], [1, 2], "[[1],[2]] or [[1,2]]"),
    ],
)
def test_two_meanings_are_named_and_neither_is_taken(kind, written, meanings):
    assert meant(taking(kind), {"x": written}) == {"x": written}
    assert meanings in doubts_about(taking(kind), {"x": written})[0]


OPTIONAL = {
    "properties": {
        "max_rows": {"type": "integer"},
        "name": {"type": "string"},
        "packing": {"enum": ["gzip", "zip"], "default": "gzip"},
    }
}


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ({"arguments": {"max_rows": "5"}}, {"max_rows": 5}),
        ({"f": {"kwargs": '{"name": "a"}'}}, {"name": "a"}),
        ({"name": "f", "parameters": {"name": "a"}}, {"name": "a"}),
        ({"type": "object", "properties": {"maxRows": 5}}, {"max_rows": 5}),
        ({"": ""}, {}),
        ({"max_rows": None, "packing": "", "name": "null"}, {"packing": "gzip", "name": "null"}),
        ({"max_rows": ""}, None),
        ({"max_rows": "5", "packing": "none"}, {"max_rows": 5, "packing": "none"}),
        ({"exclude": {"name": "a"}}, None),
        ({"arguments": {"max_rows": 1}, "name": "a"}, None),
        ({"maxRows": 1, "max_rows": 2}, None),
    ],
)
def test_a_whole_call_is_unwrapped_and_its_unset_arguments_are_left_out(written, read):
    assert meant(OPTIONAL, written) == (written if read is None else read)


def test_only_a_schema_that_names_all_its_keys_is_unwrapped_or_wrapped():
    assert meant(taking(Line), {"sku": "a"}) == {"x": {"sku": "a"}}
    assert meant({**OPTIONAL, "additionalProperties": True}, {"args": {}}) == {"args": {}}
    assert meant({"properties": {"input": {"type": "object"}}}, {"input": {"input": {}}, "a": 1})["a"] == 1


def doubling(keyword, levels=60):
    steps = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(levels): {"type": "integer"}}}


@pytest.mark.parametrize(
    "part",
    [
        doubling("anyOf"),
        doubling("allOf"),
        {"allOf": [{"anyOf": [{"type": "integer"}, {"type": "null"}]}] * 60},
        {"$ref": "#/properties/x"},
        {"$ref": "file:///schema.json"},
        {"type": "array", "items": {"anyOf": [{"$ref": "#/properties/x"}] * 9}},
        {"type": "string", "pattern": "(a*)*(a*)*b"},
        *({key: junk} for key in ("type", "enum", "anyOf", "$ref", "items") for junk in (5, [[]], {"a": 1})),
    ],
)
def test_a_hostile_or_malformed_schema_ends_with_the_arguments_as_they_were(part):
    for value in ("a" * 100, json.loads("[" * 50 + '"a"' + "]" * 50)):
        assert meant(taking(part), {"x": value}) in ({"x": value}, {"x": "a"})


TEXTS = st.sampled_from(["a", "A", "1", "1.5", "true", "null", "", "[1]", "a, b", '{"k": "1"}'])
KEYS = st.sampled_from(["k", "K", "value", "item", "0"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.just(1.0) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
SCHEMAS = st.recursive(
    st.sampled_from([{"type": each} for each in ("string", "integer", "number", "boolean", "null")])
    | st.builds(dict, enum=st.lists(VALUES, min_size=1, max_size=2)),
    lambda inner: (
        st.builds(dict, type=st.just("array"), items=inner)
        | st.builds(dict, properties=st.dictionaries(KEYS, inner), required=st.lists(KEYS, max_size=1))
        | st.builds(dict, type=st.just("object"), additionalProperties=inner)
        | st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1, max_size=2)
        )
    ),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SCHEMAS, st.lists(VALUES, min_size=5, max_size=5))
def test_a_valid_value_is_never_changed_and_is_found_again_in_its_json(part, values):
    schema = taking(part)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for value in values:
        read = meant(schema, args := {"x": value})
        if is_valid(args):
            assert json.dumps(read) == json.dumps(args)
            if part.get("type") in ("array", "object"):
                assert meant(schema, {"x": json.dumps(value)}) == args
