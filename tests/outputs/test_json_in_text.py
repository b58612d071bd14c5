"""The JSON in a reply is found among prose and code, and never taken from a part of something else."""

import json

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel

from perdure import Agent, ModelGuardrail
from perdure.core.json_in_text import json_in
from perdure.testing import scripted

VALUE = {"code": "Run:\n```sh\nmake [all] {x}\n```\nor ```{}```", "n": [1, 2]}
BARE, INDENTED = json.dumps(VALUE), json.dumps(VALUE, indent=2)
FORMS = [
    "```json\n$\n```",
    "Here it is:\n```\n$\n```\nAsk again [any time].",
    "````JSON\r\n$\r\n````",
    "~~~json\n$\n~~~",
    "```json$```",
    "```json\n$",
    "```javascript\n$\n```",
    "Here: $",
    "\ufeff$",
    "`$`",
    "<answer>$</answer>",
    "[INFO] [1] and [Smith, 2020] say, for {name} at [10:30]: $ See [the docs](https://example.com) [2, 3].",
    "- [ ] checked\n- [x] done\n$",
    "I ran\n```python\nprint({'a': [1]}, {\"b\": 2})\n```\nand got $",
    "```python\n[1]\n```\n```json\n$\n```",
    "For {'a': 1, 'b': 2}:\n```json\n$\n```",
    'You asked about {"id": 7}.\n```json\n$\n```',
    "$\nOnce more:\n$",
]


@pytest.mark.parametrize("form", FORMS)
def test_the_value_is_found(form):
    assert json_in(form.replace("$", BARE)) == json_in(form.replace("$", INDENTED)) == VALUE


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("```json\n42\n```", 42),
        ("By [1], they are [3, 4].", [3, 4]),
        ("Ids: [7]", [7]),
        ('{"a": "one\ntwo"}', {"a": "one\ntwo"}),
    ],
)
def test_a_number_a_list_and_a_raw_line_break_are_read(text, value):
    assert json_in(text) == value


@pytest.mark.parametrize(
    "text",
    [
        'Either {"a": 1} or {"a": 2}',
        '```json\n{"a": 1}\n```\n```json\n{"a": true}\n```',
        '```json\n{"a": 1}\n{"a": 2}\n```',
        '{"a": oops, "b": {"c": 1}}',
        '{a: {"c": 1}}',
        '[{"a": 1}, {"a": 2',
        'Like {"a": 1}:\n```json\n{"a": 2,}\n```',
        'As in [1]: ["a", "b",]',
        '{"a": "```{}```',
        "By [2, 5], they are [3, 4].",
        "As in [1], none found.",
        "- [ ] I could not do it",
        "No JSON [at all].",
        "[" * 100_000,
        "{x} " * 100_000,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_broken_or_ambiguous_is_refused(text):
    with pytest.raises(ValueError, match="JSON"):
        json_in(text)


@settings(deadline=None, database=None, derandomize=True, max_examples=200)
@given(st.lists(st.text('`~{}[]"\\\n json1', max_size=12), max_size=3), st.sampled_from(FORMS))
def test_no_string_hides_the_value_or_stands_in_for_it(strings, form):
    assert json_in(form.replace("$", json.dumps({"s": strings}))) == {"s": strings}


def test_answers_verdicts_and_routes_are_read_the_same_way(runtime):
    class Fix(BaseModel):
        code: str

    def fenced(**fields):
        return scripted(f"See [1].\n```json\n{json.dumps(fields)}\n```")

    judge = ModelGuardrail(fenced(passed=True, reason="Its ``` is fine"), policy="Be kind")
    coder = Agent("coder", fenced(**VALUE), output_type=Fix, guardrails=[judge])
    router = fenced(agent="coder", reasoning="It has ```")
    result = runtime.run(
        Agent("desk", router, agents=[coder, Agent("other", scripted("No"))], strategy="router"), "Go"
    )
    assert (result.children[0].output, result.usage.requests) == (Fix(code=VALUE["code"]), 3)
