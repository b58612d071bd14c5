"""A tool's schema is rewritten into one that its provider takes, and that accepts the same calls."""

import copy
import json
import random
from typing import Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model

from perdure.activities.providers.apis.tool_schemas import portable
from support.schema_rules import RULES, refusal


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Cash(BaseModel):
    kind: Literal["cash"]


def typed(annotation, field=...):
    return create_model("Arguments", x=(annotation, field)).model_json_schema()


def one(schema, **root):
    return {"type": "object", "properties": {"x": schema}, **root}


def rewritten(schema, server):
    return portable(schema, server, "gpt-5" if server == "openai" else "any")


TREE = {"name": "a", "folders": [{"name": "b", "folders": [{"name": "c", "folders": [{"name": "d"}]}]}]}
NUMBER, TEXT = {"type": "number"}, {"type": "string"}
# A schema, a call that fits, and a call whose fault every provider must still be shown.
CASES = {
    "pair": (typed(tuple[float, float]), [1.5, 2], ["a", "b"]),
    "mixed tuple": (typed(tuple[str, int] | None), ["a", 1], [True, 1]),
    "tuple of tuples": (typed(tuple[tuple[int, int], ...]), [[1, 2]], [1]),
    "draft 7 tuple": (
        one({"type": "array", "items": [TEXT, NUMBER], "additionalItems": False}),
        ["a", 1],
        [{}],
    ),
    "bare list": (one({"type": "array"}), [1, "a", None, {"b": [[2]]}, [3]], "a"),
    "any value": (typed(list[Any]), [{"a": 1}, 2.5], {}),
    "recursion": (typed(Folder), TREE, {"name": "a", "folders": [{"name": 1}]}),
    "tagged union": (typed(Card | Cash, Field(discriminator="kind")), {"kind": "cash"}, {"kind": "gold"}),
    "mapping": (typed(dict[str, Card]), {"a": {"kind": "card", "number": "1"}}, []),
    "set": (typed(set[int]), [1, 2], ["a"]),
    "numbers as choices": (typed(Literal[1, 2]), 2, "2"),
    "mixed choices": (one({"enum": ["", "a/b", 1, None, True]}), None, []),
    "type list": (one({"type": ["array", "string", "null"], "items": TEXT, "maxLength": 9_000}), None, [1]),
    "OpenAPI null": (one({"type": "string", "nullable": True, "format": "binary"}), None, 1),
    "look-around": (one({"type": "string", "pattern": r"^(?!\.)\S+@\S+$"}), "a@b", 1),
    "draft 4 bound": (one({"type": "integer", "minimum": 0, "exclusiveMinimum": True}), 1, "1"),
    "boolean schemas": (one({"type": "object", "properties": {"a": True, "b": False}}), {"a": 1}, 1),
    "pointer": ({"properties": {"a": {"items": [NUMBER]}, "x": {"$ref": "#/properties/a/items/0"}}}, 1, "a"),
    "lost reference": (one({"type": "array", "items": {"$ref": "#/components/Pet"}}), [{}], 1),
    "intersection": (one({"allOf": [one(TEXT), {"required": ["x", "y"]}]}), {"x": "a", "y": 1}, {"x": 1}),
    "root reference": ({"$ref": "#/definitions/A", "definitions": {"A": one(NUMBER)}, "$id": "a"}, 1, "a"),
    "root union": ({"oneOf": [one(NUMBER, required=["x"]), one(TEXT)]}, "a", []),
    "one of two": (one(TEXT, anyOf=[{"required": ["x"]}, {"required": ["y"]}]), "a", 1),
    "malformed": (one({"type": "STRING", "required": True, "description": None, "properties": []}), "a", 1),
}


@pytest.mark.parametrize("server", RULES)
def test_a_schema_is_taken_and_still_tells_good_calls_from_bad(server):
    for name, (schema, good, bad) in CASES.items():
        before = copy.deepcopy(schema)
        result = rewritten(schema, server)
        assert refusal(server, result) is None, name
        fits = Draft202012Validator(result).is_valid
        assert (fits({"x": good}), fits({"x": bad})) == (True, False), name
        assert schema == before, name


@pytest.mark.parametrize(
    ("server", "schema", "told"),
    [
        ("openai", typed(tuple[str, int]), '(items in order: [{"type":"string"},{"type":"integer"}])'),
        ("openai", one({"type": "string", "pattern": "^(?!a)"}), "(pattern: ^(?!a))"),
        ("openai", CASES["one of two"][0], '[{"required":["x"]},{"required":["y"]}]'),
        ("gemini", typed(int, Field(gt=0, description="Seats.")), "Seats. (exclusive minimum: 0)"),
        ("gemini", typed(int | None, Field(3, description="Seats.")), "Seats. (default: 3)"),
        ("gemini", typed(Literal[1, 2]), "(enum: [1,2])"),
        ("gemini", typed(dict[str, int]), '(additional properties: {"type":"integer"})'),
        ("gemini", typed(Folder), 'same form as the enclosing: "Folder"'),
        ("xai", typed(tuple[float, float]), "(max items: 2)"),
        ("llamacpp", typed(str, Field(max_length=10_000)), "(max length: 10000)"),
        ("ollama", one({"type": "string", "format": "date"}), "(format: date)"),
    ],
)
def test_what_is_dropped_is_told_to_the_model(server, schema, told):
    assert json.dumps(told)[1:-1] in json.dumps(rewritten(schema, server))


def test_a_property_whose_name_is_refused_can_still_be_given():
    schema = {"properties": {"$top": NUMBER, "q": TEXT}, "required": ["$top"], "additionalProperties": False}
    result = rewritten(schema, "anthropic")
    assert list(result["properties"]) == ["q"]
    assert '{"$top":{"type":"number"}}' in result["description"]
    assert Draft202012Validator(result).is_valid({"$top": 1})


@pytest.mark.parametrize("server", ["openai", "anthropic"])
def test_a_schema_that_the_provider_takes_is_left_alone(server):
    for schema in (typed(Folder), typed(str | None, Field(None, pattern=r"^\d+$", max_length=500))):
        assert rewritten(schema, server) == schema


@pytest.mark.parametrize(
    ("provider", "model", "server"),
    [
        ("openrouter", "google/gemini-3-pro", "gemini"),
        ("openrouter", "x-ai/grok-4", "xai"),
        ("openrouter", "openai/gpt-5", "openai"),
        ("bedrock", "us.anthropic.claude-sonnet-4-5", "anthropic"),
        ("openai", "Gemini-2.5-Flash", "gemini"),
        ("openai", "qwen3-8b", "llamacpp"),
        ("azure", "production", "openai"),
        ("ollama", "claude-distilled", "ollama"),
    ],
)
def test_behind_a_router_the_models_name_says_whose_rules_apply(provider, model, server):
    schema = typed(Folder | None, Field(None, alias="$a"))
    schema["properties"]["b"] = {"type": "string", "enum": ["a/b"], "pattern": "a"}
    assert portable(schema, provider, model) == rewritten(schema, server)


@pytest.mark.parametrize("server", RULES)
def test_an_answer_that_is_a_mapping_keeps_its_open_keys(server):
    schema = {"type": "object", "additionalProperties": NUMBER}
    assert portable(schema, server, "any", is_output=True)["additionalProperties"] == NUMBER


def test_references_that_multiply_do_not_blow_the_schema_up():
    levels = {
        str(n): {"type": "object", "properties": {k: {"$ref": f"#/$defs/{n + 1}"} for k in "abcd"}}
        for n in range(40)
    }
    result = rewritten(one({"$ref": "#/$defs/0"}, **{"$defs": levels}), "gemini")
    assert len(json.dumps(result)) < 100_000
    assert list(result["properties"]["x"]["properties"]) == list("abcd")


NAMES = ["a", "b", "$c", "type", "properties"]
SCALARS = [None, True, False, 0, 1, 2.5, 200, "", "a", "a/b"]


def some(rng, values, most=3):
    return rng.sample(values, rng.randint(1, most))


def random_value(rng, depth=2, in_list=False):
    kind = rng.random() if depth else 1
    if kind < 0.3:
        return {name: random_value(rng, depth - 1) for name in some(rng, NAMES)}
    if kind < 0.55 and not in_list:
        return [random_value(rng, depth - 1, in_list=True) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def random_object(rng, part):
    extras = {
        "required": some(rng, NAMES, 1),
        "additionalProperties": part(),
        "patternProperties": {"^[ab]": part()},
        "propertyNames": {"maxLength": 4},
    }
    chosen = {keyword: value for keyword, value in extras.items() if rng.random() < 0.25}
    return {"type": "object", "properties": {name: part() for name in some(rng, NAMES)}, **chosen}


def random_schema(rng, depth, *, may_refer=True):
    def part():
        return random_schema(rng, depth - 1)

    def beside():  # A reference here would be a circle that no value ends.
        return random_schema(rng, depth - 1, may_refer=may_refer)

    leaves = [
        lambda: rng.random() < 0.8,
        lambda: {"type": some(rng, ["string", "integer", "number", "boolean", "null", "array", "object"])},
        lambda: {"enum": some(rng, SCALARS)},
        lambda: {"const": random_value(rng, 1)},
        lambda: {"type": ["number", "string"], "exclusiveMinimum": 0, "maxLength": 500, "pattern": "^(?!b)"},
        lambda: {"$ref": rng.choice(["#", "#/$defs/shared"])} if may_refer else {},
    ]
    branches = [
        lambda: random_object(rng, part),
        lambda: {"type": "array", "items": part(), "uniqueItems": True},
        lambda: {"type": "array", "prefixItems": [part(), part()], rng.choice(["items", "contains"]): part()},
        lambda: {"type": "array", "prefixItems": [part()], "maxItems": rng.randint(1, 2)},
        lambda: {keyword: [beside(), beside()] for keyword in some(rng, ["anyOf", "oneOf", "allOf"], 2)},
        lambda: {"not": beside()},
        lambda: {"if": beside(), "then": beside(), "anyOf": [beside(), {"type": "null"}]},
    ]
    return rng.choice(branches if depth > 0 and rng.random() < 0.7 else leaves)()


@pytest.mark.parametrize("server", RULES)
def test_whatever_the_original_accepts_the_rewrite_accepts(server):
    rng, accepted = random.Random(server), 0
    for _ in range(20):
        forms = [random_object(rng, lambda: random_schema(rng, 2)) for _ in range(2)]
        closed = [{"properties": form["properties"], "additionalProperties": False} for form in forms]
        schema = rng.choice([forms[0], {"allOf": forms}, {"type": "object", "oneOf": closed}])
        schema = {**schema, "type": "object", "$defs": {"shared": random_schema(rng, 2, may_refer=False)}}
        result = rewritten(schema, server)
        assert refusal(server, result) is None, schema
        original, rewrite = Draft202012Validator(schema), Draft202012Validator(result)
        for call in ({name: random_value(rng) for name in some(rng, NAMES, 2)} for _ in range(30)):
            if original.is_valid(call):
                accepted += 1
                assert rewrite.is_valid(call), (schema, call)
    assert accepted > 50


def test_nonsense_in_any_keyword_gives_a_valid_schema():
    rng = random.Random(0)
    keywords = ["type", "properties", "required", "items", "prefixItems", "enum", "anyOf", "allOf", "$ref"]
    keywords += ["additionalProperties", "pattern", "format", "maxItems", "multipleOf", "description"]

    def nonsense(depth):
        values = [*SCALARS, -1, "(", "#", "array", [], ["object", None]]
        values += (
            [nonsense(depth - 1), [nonsense(depth - 1)], {"a": nonsense(depth - 1)}] * 3 if depth else []
        )
        return {keyword: rng.choice(values) for keyword in some(rng, keywords, 5)}

    for server in [*RULES] * 15:
        assert refusal(server, rewritten(schema := nonsense(2), server)) is None, schema
