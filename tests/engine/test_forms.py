"""Reading a person's answer to a form."""

import json
import random

import jsonschema
import pytest

from perdure.core import forms

TEXT, FLAG = {"type": "string"}, {"type": "boolean"}
COUNT = {"type": "integer", "minimum": 1, "maximum": 9}
HERO = {"type": "string", "oneOf": [{"const": "h1", "title": "Robin"}, {"const": "h2", "title": "Marian"}]}
PET = {"type": "string", "enum": ["p1", "p2"], "enumNames": ["Cat", "Dog"]}
COLOURS = {"type": "array", "maxItems": 2, "items": {"type": "string", "enum": ["red", "green", "blue"]}}
DAY, MAIL = {"type": "string", "format": "date"}, {"type": "string", "format": "email"}


def form(required=None, **fields):
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields if required is None else required),
    }


@pytest.mark.parametrize(
    ("asked", "answer", "values"),
    [
        (form(), None, {}),
        (form(), "Yes", {}),
        (form(), "no", None),
        (form(), '{"approved": true}', {}),
        (form(a=TEXT), "42", {"a": "42"}),
        (form(a=TEXT), '{"a": "b"}', {"a": "b"}),
        (form(a=FLAG), None, {"a": True}),
        (form(a=FLAG), "no", {"a": False}),
        (form(a=COUNT), " 3 ", {"a": 3}),
        (form(a={"type": "number"}), "2.5", {"a": 2.5}),
        (form(a=HERO), "marian", {"a": "h2"}),
        (form(a=PET), "Dog", {"a": "p2"}),
        (form(a=COLOURS), "red, Blue", {"a": ["red", "blue"]}),
        (form(a=DAY), "2030-02-28", {"a": "2030-02-28"}),
        (form(["a"], a=TEXT, b={**COUNT, "default": 2}, c=FLAG), "Zoë", {"a": "Zoë", "b": 2}),
        (form([], a=TEXT, b=TEXT), '{"a": null}', {}),
        (form([], a={**COUNT, "default": 0}, b=TEXT), None, {}),
    ],
)
def test_an_answer_is_read_in_the_fields_types(asked, answer, values):
    assert forms.filled(asked, answer) == values


@pytest.mark.parametrize(
    ("asked", "answer", "cause"),
    [
        (form(), "perhaps", "yes or no"),
        (form(a=TEXT), None, "a is required"),
        (form(a=TEXT), '{"b": "c"}', "no field 'b'"),
        (form(a=TEXT, b=TEXT), "c", "a JSON object"),
        (form(a={**TEXT, "minLength": 3}), "ab", "at least 3 characters"),
        (form(a=COUNT), "10", "at most 9"),
        (form(a=COUNT), "1.5", "a whole number"),
        (form(a=COUNT), "true", "a whole number"),
        (form(a={"type": "number"}), "NaN", "a number"),
        (form(a=HERO), "John", r"h1 \(Robin\)"),
        (form(a=COLOURS), "red, green, blue", "at most 2"),
        (form(a=DAY), "2030-02-30", "a date"),
        (form(a=MAIL), "zoe", "an email address"),
    ],
)
def test_an_answer_that_does_not_fit_is_refused_with_the_cause(asked, answer, cause):
    with pytest.raises(ValueError, match=cause):
        forms.filled(asked, answer)


def test_whatever_is_accepted_fits_the_schema_and_no_form_breaks_the_reader():
    chance, accepted = random.Random(3), 0
    values = [None, True, 0, 3, 2.5, 10**400, "", "3", "yes", "red", "h1", [], ["red"], [1], {}, {"a": 1}]
    keywords = ["type", "enum", "enumNames", "oneOf", "items", "format", "minimum", "maxLength", "default"]
    for _ in range(3_000):
        fields = {
            name: chance.choice([TEXT, FLAG, COUNT, HERO, COLOURS]) for name in "ab"[: chance.randint(0, 2)]
        }
        is_sound = chance.random() < 0.5
        if not is_sound:
            fields["a"] = {**fields.get("a", {}), chance.choice(keywords): chance.choice(values)}
        asked = form(chance.choice([None, []]), **fields)
        answer = json.dumps(chance.choice([{name: chance.choice(values) for name in fields}, *values]))
        assert all(isinstance(each, str) for each in (*forms.described(asked), *forms.options(asked)))
        try:
            found = forms.filled(asked, answer)
        except ValueError:
            continue
        if is_sound and found is not None:
            jsonschema.validate(found, asked)
            accepted += 1
    assert accepted > 100
