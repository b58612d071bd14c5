"""Tools as people write them: wrapped, partly applied, lazy, and with slips in them."""

import asyncio
import functools
import sqlite3
import sys
import threading

import pytest
from pydantic import BaseModel, field_validator

from perdure import Agent, AgentRuntime, DefinitionError, ToolContext, tool, tools_from
from perdure.testing import calls, scripted
from support.processes import pending


def told(runtime, given, name, **args):
    result = runtime.run(Agent("clerk", scripted(calls(name, **args), "Done."), tools=[given]), "Go")
    return result.messages[2].content


def traced(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def pay(cents: float, account: str = "main") -> str:
    return f"Paid from {account}."


gated = tool(pay, approval_required=True)


class Desk:
    @tool
    def greet(self) -> str:
        return "Hello."

    @traced
    @tool(approval_required=True)
    def pay(self, cents: int) -> str:
        return "Paid."


@pytest.mark.parametrize(
    "tools",
    [
        lambda: [traced(gated)],
        lambda: [functools.partial(gated, account="north")],
        lambda: [tool(gated, name="pay_out")],
        lambda: tools_from(Desk()),
    ],
)
def test_wrapping_a_tool_cannot_drop_its_approval(runtime, tools):
    with pytest.raises(DefinitionError, match="approval and other settings"):
        runtime.run(Agent("clerk", scripted(calls("pay", cents=1), "Done."), tools=tools()), "Go")


def test_what_a_partial_fills_is_neither_shown_to_the_model_nor_open_to_it(runtime):
    north = tool(
        functools.partial(pay, account="north"), approval_required=lambda account: account != "north"
    )
    assert list(north.tool.input_schema["properties"]) == ["cents"]
    assert told(runtime, north, "pay", cents=1) == "Paid from north."
    assert told(runtime, north, "pay", cents=1, account="south").startswith("Not run")


@pytest.mark.parametrize("gate", [lambda acount: acount == "north", lambda amount=0, limit=9: amount > limit])
def test_a_misspelt_parameter_of_an_approval_function_is_refused(gate):
    with pytest.raises(DefinitionError, match=r"not one of its parameters \(cents, account\)"):
        tool(pay, approval_required=gate)


@pytest.mark.parametrize("gate", [lambda args: args["cents"] > 9, lambda cents=0, limit=9: cents > limit])
def test_an_approval_function_sees_the_arguments_of_a_raw_schema(runtime, gate):
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    raw = tool(lambda payload: "Paid.", name="pay", input_schema=schema, approval_required=gate)
    handle = runtime.start(Agent("clerk", scripted(calls("pay", cents=10), "Done."), tools=[raw]), "Go")
    handle.reject(pending(handle)[0].id)
    assert "~" not in handle.wait().tool_calls[0].result


class Payment(BaseModel):
    cents: float
    note: str


def test_nan_does_not_slip_under_an_approval_limit(runtime):
    @tool(approval_required=lambda payment: payment.cents > 100)
    def send(payment: Payment, memo: str = None) -> str:  # noqa: RUF013
        return f"Sent {payment.note}, {memo}."

    assert "finite number" in told(runtime, send, "send", payment={"cents": "NaN", "note": ""})
    assert told(runtime, send, "send", payment={"cents": 1, "note": "NaN"}, memo=None) == "Sent NaN, None."


def test_a_callable_object_goes_by_its_class_and_may_return_a_cursor_of_rows(runtime):
    class Orders:
        """List the orders."""

        def __call__(self):
            database = sqlite3.connect(":memory:")
            database.row_factory = sqlite3.Row
            return database.execute("select 'A7' as id")

    assert tool(Orders()).tool.description == "List the orders."
    assert told(runtime, Orders(), "Orders") == '[{"id":"A7"}]'


def test_a_validator_may_block_since_it_gets_a_thread(runtime):
    class Order(BaseModel):
        id: str

        @field_validator("id")
        @classmethod
        def exists(cls, given):
            if given != "A7":
                raise ValueError("no such order")
            return threading.current_thread().name

    def ship(order: Order) -> str:
        return order.id

    assert told(runtime, ship, "ship", order={"id": "A7"}) == "perdure-tool"
    assert told(runtime, ship, "ship", order={"id": "B1"}).startswith("Not run: invalid arguments. order.id")
    assert not gated.has_validators


def test_an_error_that_cannot_be_printed_does_not_repeat_the_call(runtime, caplog):
    ran = []

    class Declined(Exception):
        def __str__(self):
            return None

    def charge():
        ran.append(1)
        raise Declined

    assert (told(runtime, charge, "charge"), ran) == ("Error: Declined", [1])
    assert f"(at {__file__}:" in caplog.text


def test_the_model_reads_the_errors_inside_a_group(runtime):
    async def decline():
        raise ValueError("card declined")

    async def charge():
        async with asyncio.TaskGroup() as group:
            group.create_task(decline())

    assert told(runtime, charge, "charge") == "Error: ValueError: card declined"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from Python 3.14.")
def test_an_annotation_may_name_a_class_that_is_not_defined_yet():
    class Shop:
        @tool
        def branch(self, city: str) -> Missing: ...  # noqa: F821

    assert list(Shop().branch.tool.input_schema["properties"]) == ["city"]


def test_tools_made_in_a_comprehension_are_not_taken_for_methods(runtime):
    schema = {"type": "object"}
    made = [tool(lambda **_: "ok", name=name, input_schema=schema) for name in ("a", "b")]
    made += (tool(lambda given: "fine", name=name, input_schema=schema) for name in "c")
    assert (told(runtime, made, "b"), told(runtime, made, "c")) == ("ok", "fine")


def test_services_may_be_any_object_and_the_context_may_name_its_type(perdure_env):
    class Services(list):
        greeting = "Hello."

    @tool(effect="read")
    def greet(context: ToolContext[Services]) -> str:
        return context.services.greeting

    assert greet.tool.input_schema["properties"] == {}
    with AgentRuntime(services=Services(), task_queue="typed-services") as runtime:
        assert told(runtime, greet, "greet") == "Hello."
