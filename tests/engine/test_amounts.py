"""An amount runs as the model meant it and as the approver saw it, or it does not run."""

import sqlite3
from datetime import datetime

import pytest
from pydantic import BaseModel

from perdure import Agent, guardrail, tool
from perdure.testing import calls, scripted
from support.processes import pending

PRICE = {
    "type": "object",
    "properties": {
        "eur": {"type": "number", "multipleOf": 0.01},
        "note": {"type": "string", "nullable": True},
    },
}


class Refund(BaseModel):
    cents: int


def refund(cents: int = 100_000, rate: float = 0.0, on: datetime | None = None) -> int:
    return cents


def start(runtime, function, raw, **options):
    model = scripted(calls("refund").but(raw=raw), "Done")
    return runtime.start(Agent("clerk", model, tools=[tool(function, name="refund", **options)]), "Go")


@pytest.mark.parametrize(
    ("raw", "why"),
    [
        ('{"cents": "5.000"}', "could mean 5 or 5000"),
        ('{"rate": "1.250"}', "could mean 1.25 or 1250"),
        ('{"cents": 5, "cents": 5000}', "appears twice"),
        ('{"rate": "1e999"}', "finite"),
        ('{"on": "20300131"}', "not a number"),
    ],
)
def test_a_value_with_two_readings_runs_nothing(runtime, raw, why):
    [call] = start(runtime, refund, raw).wait().tool_calls
    assert not call.ran and why in call.result


def test_an_approver_and_a_guardrail_see_the_default_that_will_be_paid(runtime):
    [asked] = pending(start(runtime, refund, '{"rate": 1}', approval_required=True))
    assert "cents = 100000" in asked.prompt and "rate" not in asked.prompt

    small = guardrail(lambda args: args.get("cents", 0) <= 5_000, name="small", on_fail="retry")
    [call] = start(runtime, refund, '{"cents": ""}', guardrails=[small]).wait().tool_calls
    assert (call.ran, call.args) == (False, {"cents": 100_000})


@pytest.mark.parametrize(("eur", "runs"), [(19.99, True), (0.07, True), (20, True), (19.995, False)])
def test_a_raw_schema_takes_whole_cents_and_a_nullable_null(runtime, eur, runs):
    run = start(runtime, lambda eur, note: eur, f'{{"eur": {eur}, "note": null}}', input_schema=PRICE)
    assert run.wait().tool_calls[0].ran == runs


@pytest.mark.parametrize("answer", ['{"cents": true}', '{"cents": "1.000"}', '{"cents": 5, "cents": 500}'])
def test_a_typed_answer_with_a_doubtful_amount_is_asked_for_again(runtime, answer):
    agent = Agent("clerk", scripted(answer, '{"cents": 7}'), output_type=Refund)
    assert runtime.run(agent, "Go").output == Refund(cents=7)


def test_a_row_keeps_two_columns_of_one_name(runtime):
    def rows():
        (database := sqlite3.connect(":memory:")).row_factory = sqlite3.Row
        return database.execute("select 1 id, 2 id").fetchall()

    assert start(runtime, rows, "{}").wait().tool_calls[0].result == [{"id": 1, "id (2)": 2}]
