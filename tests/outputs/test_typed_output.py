"""`output_type`: checked on the worker, repaired a bounded number of times, and typed in the result."""

import datetime
import enum
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from perdure import Agent, DefinitionError, tool
from perdure.testing import calls, says, scripted


class Refund(BaseModel):
    order: str = Field(alias="orderId")
    amount: Decimal

    @field_validator("order")
    @classmethod
    def known(cls, order):
        if not order.startswith("A"):
            raise ValueError("orders start with A")
        return order


@dataclass
class Day:
    date: datetime.date


class Mood(enum.Enum):
    GLAD = "glad"


GOOD, REFUND = '{"orderId": "A7", "amount": "9.10"}', Refund(orderId="A7", amount="9.10")


def test_answers_come_back_as_their_type_however_the_model_wraps_them(runtime):
    for kind, text, value in [
        (Refund, GOOD, REFUND),
        (Refund, f"Here it is:\n```json\n{GOOD}\n```\nAnything [else]?", REFUND),
        (list[Refund], f"The refunds: [{GOOD}]", [REFUND]),
        (list[Refund], "[]", []),
        (Day, '{"date": "2027-01-04"}', Day(datetime.date(2027, 1, 4))),
        (Mood, "glad", Mood.GLAD),
        (Literal["1", "2"], "2", "2"),
        (bool, "false", False),
        ({"type": "object", "required": ["é"]}, '{"\\u00e9": null}', {"é": None}),
    ]:
        stream = runtime.stream(Agent("typed", scripted(text), output_type=kind), "Hi")
        done, result = list(stream)[-1], stream.handle.wait()
        assert (result.output, done.output, result.turns) == (value, value, 1)


def test_prose_is_repaired_with_what_was_wrong(runtime, server):
    server.script = scripted("Sure, I refunded it.", GOOD.replace("A7", "B7"), GOOD)
    assert runtime.run(Agent("typed", "anthropic/m", output_type=Refund), "Hi").output == REFUND
    request = server.received[-1].request
    system, messages = request.frame.system, [message.content for message in request.messages]
    assert "orderId" in system and "not valid JSON" in messages[2] and "orders start with A" in messages[4]


@pytest.mark.parametrize(
    "text", ["No.", f"{GOOD} or {GOOD.replace('A7', 'B8')}", '{"orderId": "A7", "amount": NaN}', "[" * 5000]
)
def test_repairs_are_bounded_and_end_in_a_named_failure(runtime, text):
    result = runtime.run(Agent("typed", scripted(text), output_type=Refund, output_repairs=1), "Hi")
    assert (result.stop_reason, result.output, result.turns) == ("invalid_output", None, 2)
    assert "not a valid Refund" in result.error


def test_tools_are_still_called_on_a_server_where_a_schema_suppresses_calls(runtime, server):
    @tool(effect="read")
    def find() -> str:
        return "A7"

    def like_vllm(request):
        if request.frame.output_schema:
            return GOOD
        return says("It is A7.") if request.messages[-1].role == "tool" else calls("find")

    server.script = like_vllm
    result = runtime.run(Agent("typed", "vllm/m", tools=[find], output_type=Refund), "Hi")
    assert (result.output, [call.name for call in result.tool_calls]) == (REFUND, ["find"])


def test_a_members_typed_answer_is_typed_in_its_teams_result(runtime):
    result = runtime.run(
        Agent("first", scripted("A7")) >> Agent("last", scripted(GOOD), output_type=Refund), "Hi"
    )
    assert result.output == result.sub_results["last"].output == REFUND


def test_a_type_without_a_schema_is_refused_before_the_run(runtime):
    class Opaque:
        pass

    with pytest.raises(DefinitionError, match=r"`output_type`.*pydantic model"):
        runtime.run(Agent("typed", scripted("{}"), output_type=Opaque), "Hi")
