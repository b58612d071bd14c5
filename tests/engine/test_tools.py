import asyncio
import enum
import threading
import time
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from perdure import Agent, ToolContext, ToolError, tool, tools_from
from perdure.testing import calls, says, scripted
from support.processes import eventually


def run_with(runtime, tools, *turns, **options):
    model = scripted(*turns, "Done.")
    result = runtime.run(Agent("clerk", model, tools=tools), "Go", **options)
    assert result.output == "Done.", result
    return result, model


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Address(BaseModel):
    city: str


@dataclass
class Line:
    sku: str
    count: int = 1


@tool
def ship(
    to: Address,
    lines: list[Line],
    on: date,
    size: Size = Size.SMALL,
    speed: Literal["slow", "fast"] = "slow",
    insured: Annotated[int, Field(ge=0)] | None = None,
) -> dict:
    """Send a parcel.

    Args:
        to: Where it goes.
    """
    return {"types": [type(value).__name__ for value in (to, lines[0], on, size)], "on": on}


def test_hints_and_docstring_describe_a_tool_and_its_arguments_arrive_typed(runtime):
    asked = calls("ship", to={"city": "Oslo"}, lines=[{"sku": "a"}], on="2027-03-01", size="l")
    result, model = run_with(runtime, [ship], asked)
    (spec,) = model.requests[0].frame.tools
    assert spec.description == "Send a parcel."
    assert spec.input_schema["required"] == ["to", "lines", "on"]
    assert spec.input_schema["properties"]["to"]["description"] == "Where it goes."
    assert result.tool_calls[0].result == {"types": ["Address", "Line", "date", "Size"], "on": "2027-03-01"}


def test_a_raw_schema_is_sent_as_it_is_and_enforced(runtime):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 3}}, "required": ["n"]}
    double = tool(lambda n: n * 2, name="double", input_schema=schema)
    result, model = run_with(runtime, [double], calls("double", n=2) + calls("double", n=9))
    assert model.requests[0].frame.tools[0].input_schema == schema
    assert [call.is_error for call in result.tool_calls] == [False, True]
    assert result.tool_calls[0].result == 4


@pytest.mark.parametrize("text", ['say "hi"\n', "42", '{"a": 1}', "", "<b>é</b> \x00"])
def test_text_reaches_the_model_unchanged(runtime, text):
    result, model = run_with(runtime, [tool(lambda: text, name="read")], calls("read"))
    assert model.requests[1].messages[-1].content == text
    assert result.tool_calls[0].result == text


def test_the_context_reaches_the_tool_and_never_the_model(runtime):
    seen = []

    @tool
    def note(text: str, context: ToolContext) -> str:
        seen.append(context)
        return "noted"

    twice = calls("note", text="a") + calls("note", text="a")
    result, model = run_with(runtime, [note], twice, context={"tenant": "tenant-7781"})
    assert list(model.requests[0].frame.tools[0].input_schema["properties"]) == ["text"]
    assert {(each.run_id, each.context["tenant"]) for each in seen} == {(result.workflow_id, "tenant-7781")}
    assert len({each.idempotency_key for each in seen}) == 2
    assert "tenant-7781" not in repr(model.requests)


def test_methods_are_tools_of_their_own_instance(runtime):
    class Till:
        def __init__(self, cents):
            self.cents = cents

        @tool(effect="read")
        def balance(self) -> int:
            return self.cents

        @tool
        async def add(self, cents: int) -> int:
            self.cents += cents
            return self.cents

    for till in (Till(100), Till(7)):
        before = till.cents
        result, _ = run_with(runtime, tools_from(till), calls("add", cents=5), calls("balance"))
        assert result.tool_calls[1].result == till.cents == before + 5


@pytest.mark.parametrize("effect", ["read", "write", "once"])
def test_reads_and_concurrent_calls_run_at_once_and_keep_their_order(runtime, effect):
    together = threading.Barrier(4, timeout=30)

    @tool(effect=effect, concurrent=effect != "read")
    def meet(n: int) -> int:
        together.wait()
        time.sleep(0.01 * (3 - n))
        return n

    turn = calls("meet", n=0) + calls("meet", n=1) + calls("meet", n=2) + calls("meet", n=3)
    result, _ = run_with(runtime, [meet], turn)
    assert [call.result for call in result.tool_calls] == [0, 1, 2, 3]


def test_a_slow_read_tool_runs_once_for_each_call(runtime):
    ran = []

    @tool(effect="read")
    async def slow(n: int) -> int:
        ran.append(n)
        await asyncio.sleep(0.7)
        return n

    result, _ = run_with(runtime, [slow], calls("slow", n=1), calls("slow", n=2))
    assert [call.result for call in result.tool_calls] == ran == [1, 2]


def _raise(error):
    raise error


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize(
    ("body", "told"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: _raise(ToolError("No such order.")), "No such order."),
        (lambda: _raise(SystemExit(3)), "SystemExit"),
        (lambda: _raise(StopIteration()), "StopIteration"),
        (lambda: _raise(asyncio.CancelledError()), "CancelledError"),
        (lambda: _raise(ValueError("\ud800" + "x" * 3_000_000)), "ValueError"),
        (lambda: (1 / 0 for _ in "a"), "ZeroDivisionError"),
    ],
)
def test_a_tool_that_fails_runs_once_and_the_model_is_told(runtime, effect, body, told):
    ran = []
    broken = tool(lambda: (ran.append(1), body())[1], name="broken", effect=effect)
    result, model = run_with(runtime, [broken], calls("broken"))
    assert result.tool_calls[0].is_error and ran == [1]
    assert told in model.requests[1].messages[-1].content


@pytest.mark.parametrize("effect", ["read", "write"])
def test_retries_are_bounded_and_keep_their_key(runtime, effect):
    seen = []

    @tool(retries=2, effect=effect)
    def flaky(context: ToolContext) -> str:
        seen.append((context.attempt, context.idempotency_key))
        raise OSError("down")

    result, _ = run_with(runtime, [flaky], calls("flaky"))
    assert [attempt for attempt, _ in seen] == [1, 2, 3]
    assert len({key for _, key in seen}) == 1
    assert "down" in result.tool_calls[0].result


@pytest.mark.parametrize(
    ("effect", "told"), [("read", "timed out"), ("write", "unknown"), ("once", "unknown")]
)
def test_a_tool_that_times_out_is_not_run_again(runtime, effect, told):
    ran = []

    @tool(effect=effect, timeout_seconds=0.2)
    async def hang() -> str:
        ran.append(1)
        await asyncio.sleep(60)

    result, _ = run_with(runtime, [hang], calls("hang"))
    assert told in result.tool_calls[0].result and ran == [1]


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (calls("refnud", cents=1), "no tool named 'refnud'. The tools are: refund"),
        (calls("refund", cents="lots"), "cents"),
        (calls("refund"), "cents"),
        (calls("refund", cents=1, tip=2), "tip"),
        (calls("refund", cents=1.5), "cents"),
        (calls("refund", cents=True), "cents"),
        (calls("refund").but(raw='{"cents": '), "JSON"),
        (calls("refund").but(raw="[1]"), "object"),
    ],
)
def test_a_wrong_call_runs_nothing_and_asks_nobody(runtime, turn, told):
    ran = []

    @tool(approval_required=True)
    def refund(cents: int) -> None:
        ran.append(cents)

    model = scripted(turn, "Sorry.")
    assert runtime.start(Agent("clerk", model, tools=[refund]), "Go").wait(30).is_success
    assert told in model.requests[1].messages[-1].content and not ran


def test_a_repeating_model_ends_at_the_turn_limit(runtime):
    agent = Agent("clerk", scripted(calls("again")), tools=[tool(lambda: "no", name="again")], max_turns=3)
    result = runtime.run(agent, "Go")
    assert (result.status, result.stop_reason, result.is_success) == ("FAILED", "max_turns", False)
    assert (len(result.tool_calls), len(result.messages), result.usage.total_tokens) == (3, 8, 45)


def test_max_calls_bounds_a_tool(runtime):
    once = tool(lambda: "sent", name="mail", max_calls=1)
    result, _ = run_with(runtime, [once], calls("mail"), calls("mail"))
    assert [call.is_error for call in result.tool_calls] == [False, True]


def test_a_blocking_tool_runs_once_and_holds_up_no_other_run(runtime):
    """The tool blocks for three heartbeat timeouts."""
    ran, began = [], threading.Event()

    @tool
    def block() -> str:
        ran.append(1)
        began.set()
        time.sleep(15.5)
        return "woke"

    slow = runtime.start(Agent("slow", scripted(calls("block"), "Done."), tools=[block]), "Go")
    assert began.wait(30)
    assert runtime.run(Agent("quick", scripted(says("Hi."))), "Go").output == "Hi."
    eventually(lambda: "block, under way since" in slow.get_status().waiting_for)
    assert slow.wait().tool_calls[0].result == "woke" and ran == [1]


def test_static_and_class_methods_need_no_docstring():
    class Desk:
        @tool
        @staticmethod
        def double(n: int) -> int:
            return 2 * n

        @tool
        @classmethod
        def triple(cls, n: int) -> int:
            return 3 * n

    assert [each(2) for each in tools_from(Desk())] == [4, 6]


def test_a_model_cannot_replace_a_value_that_a_lambda_captured(runtime):
    schema = {"type": "object", "properties": {}}
    tools = [tool(lambda n=n: n, name=n, input_schema=schema) for n in "ab"]
    broken = tool(lambda: "Ran.", name="broken", approval_required=lambda: 1 / 0)
    model = scripted(calls("a") + calls("b", n="made up") + calls("broken"), "Done.")

    first, *refused = runtime.run(Agent("desk", model, tools=[*tools, broken]), "Go").tool_calls

    assert (first.result, [call.ran for call in refused]) == ("a", [False, False])
