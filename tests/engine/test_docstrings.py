"""The model reads all that a tool's author wrote, and each parameter's text once."""

import functools
import json
from typing import Annotated

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import Field
from typing_extensions import Doc

from perdure import Agent, ToolContext, tool
from perdure.testing import calls, scripted

GOOGLE = """Move money.

Args:
    cents (int): How much,
        at most: 500.
    context: HIDDEN
    account: HIDDEN

Keyword Args:
    memo: Shown to the payee.

Returns:
    The receipt.

Warning:
    It cannot be undone.

Raises:
    ValueError: If the account is empty.

Examples:
    >>> move(5)

Ask first.
"""
CRAMPED = """Move money.
Parameters:
- `cents`: How much,
  at most: 500.
- memo - Shown to the payee.
- context: HIDDEN
Returns: The receipt.
Warning: It cannot be undone.
Raises ValueError: If the account is empty.
>>> move(5)
Ask first.
"""
UNTITLED = """Args:
        cents: How much,
            at most: 500.
        memo: Shown to the payee.
        Note: It cannot be undone.
        renamed: HIDDEN

    Move money. The receipt. If the account is empty. >>> move(5) Ask first.
    """
NUMPY = """Move money.

Parameters
----------
cents : int, optional
    How much,
    at most: 500.
context, account
    HIDDEN

Other Parameters
----------------
memo : Shown to the payee.

Ask first.

Returns
-------
str
    The receipt.

Raises
------
ValueError
    If the account is empty.

Warnings
--------
It cannot be undone.

>>> move(5)
"""
SPHINX = """Move money.

:param int cents: How much,
    at most: 500.
:type cents: HIDDEN
:param context: HIDDEN
:keyword memo: Shown to the payee.
:returns: The receipt.
:raises ValueError: If the account is empty.

.. warning:: It cannot be undone.

>>> move(5)

Ask first.
"""
KEPT = ("Move money.", "The receipt.", "cannot be undone", "account is empty", ">>> move(5)", "Ask first.")


def mover(docstring, **options):
    def move(cents: int, context: ToolContext, account: str, *, memo: str = "") -> str:
        return "Moved."

    move.__doc__ = docstring
    return tool(functools.partial(move, account="north"), **options)


@pytest.mark.parametrize("docstring", [GOOGLE, CRAMPED, UNTITLED, NUMPY, SPHINX], ids=range(5))
def test_every_section_is_kept_and_a_parameters_text_is_in_its_schema_alone(docstring):
    spec = mover(docstring).tool.spec
    assert [text for text in KEPT if text not in spec.description] == []
    assert {name: part["description"] for name, part in spec.input_schema["properties"].items()} == {
        "cents": "How much,\nat most: 500.",
        "memo": "Shown to the payee.",
    }
    assert not any(text in spec.description for text in ("HIDDEN", "How much", "payee", "Args", "Param"))


def test_notes_that_a_raw_schema_lacks_are_in_the_description():
    schema = {"properties": {"cents": {}, "memo": {"description": "Shown to the payee."}}}
    spec = mover(GOOGLE, input_schema=schema).tool.spec
    assert spec.input_schema == schema
    assert [json.dumps(spec.model_dump()).count(text) for text in ("How much", "payee", "HIDDEN")] == [
        1,
        1,
        0,
    ]


def test_the_model_reads_annotations_and_what_a_generator_yields(runtime):
    def rates(
        base: Annotated[str, "An ISO code."],
        days: Annotated[int, Field(description="Working days."), Doc("From today.")],
        where: dict = Field({}, description="A filter."),  # noqa: B008
    ) -> Annotated[object, Field(description="Units for one euro.")]:
        """List rates.

        Args:
            base: An ISO code.
            days: At most 30.
            where: Optional.
            where.bank: Who quotes.

        Yields:
            One rate a day.
        """
        yield from range(days)

    model = scripted(calls("rates", base="NOK", days=2), "Done.")
    assert runtime.run(Agent("clerk", model, tools=[rates]), "Go").tool_calls[0].result == [0, 1]
    (spec,) = model.requests[0].frame.tools
    assert spec.description == "List rates.\n\nYields:\n    One rate a day.\n\nReturns: Units for one euro."
    assert [part["description"] for part in spec.input_schema["properties"].values()] == [
        "An ISO code.",
        "At most 30.\n\nWorking days.\n\nFrom today.",
        "Optional.\nwhere.bank: Who quotes.\n\nA filter.",
    ]


LINES = ("Args:", "Parameters", "---", "", "Returns:", "Note: {}", "cents: {}", ":param memo: {}", "So {}.")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["", "  ", "    "]), st.sampled_from(LINES)), max_size=10))
def test_however_a_docstring_is_laid_out_each_line_is_read_once(lines):
    text = "\n".join(indent + line.format(f"word {n} of it") for n, (indent, line) in enumerate(lines))
    sent = json.dumps(mover(text).tool.spec.model_dump())
    for n, (_, line) in enumerate(lines):
        assert sent.count(f"word {n} of it") == ("{}" in line)
