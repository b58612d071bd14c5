"""Whatever a tool or a step returns, the model and the caller get its value."""

import json
import math
import sys
import time
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel, Field, SecretStr

from perdure import Agent, Pipeline, Step, tool
from perdure.activities.plain_values import json_of
from perdure.core.runs import Value
from perdure.testing import calls, scripted
from support.processes import pending

HUGE = math.factorial(2000)
DIGITS = str(Decimal(HUGE))


@dataclass
class Holder:
    held: Any


class Record(BaseModel):
    held: Any = Field(serialization_alias="Held")
    private: str = Field("left out", exclude=True)


class Money:
    def __str__(self):
        return "12 EUR"


class Account:
    def __init__(self):
        self.owner, self.api_key, self._cache = "Ann", "sk-4f9a1c", {}


class Unprintable:
    def __str__(self):
        raise RuntimeError("closed")


def web(size):
    nodes = [[] for _ in range(size)]
    for node in nodes:
        node.extend(nodes)
    return nodes[0]


def own_parent():
    record = Record(held=None)
    record.held = record
    return record


def read(value):
    return Value(text=json_of(value, with_gaps=True), is_json=True).parsed


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (Holder([math.nan, Decimal("NaN"), Decimal("1.10"), {3}]), {"held": [None, None, "1.10", [3]]}),
        ({1: "a", "1": "b", (2, date(2027, 3, 1)): "c"}, {"1": "a", "1 (2)": "b", "2,2027-03-01": "c"}),
        (Record(held=[Money(), SecretStr("4f9a1c"), -HUGE]), {"Held": ["12 EUR", "**********", -HUGE]}),
        ({HUGE: "\udc80"}, {DIGITS: "\ufffd"}),
        ([Account(), SimpleNamespace(n=1), KeyError(2)], [{"owner": "Ann"}, {"n": 1}, "KeyError: 2"]),
        ([1, Unprintable()], [1, "[could not be read: RuntimeError: closed]"]),
        ([(str(each) for each in (1, Unprintable()))], [["1", "[could not be read: RuntimeError: closed]"]]),
        (web(1), ["[circular reference]"]),
        ([[1]] * 2, [[1], [1]]),
    ],
    ids=range(9),
)
def test_an_awkward_value_is_written_as_plain_json(value, plain):
    assert read(value) == plain


def test_a_web_of_cycles_and_a_deep_nest_are_cut_short():
    assert len(json_of(web(30))) < 30_000
    assert "[circular reference]" in json_of(own_parent()) and "left out" not in json_of(own_parent())
    deep = []
    for _ in range(5_000):
        deep = [deep]
    assert "nested more than" in str(read(deep))


def test_frames_and_arrays_keep_their_values_and_their_gaps():
    np, pd = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"due": pd.to_datetime(["2027-03-01", None]), "n": pd.array([None, 2], dtype="Int64")}
    )
    columns = {"due": {"0": "2027-03-01T00:00:00", "1": None}, "n": {"0": None, "1": 2}}
    assert read([frame, Record(held=frame), Holder(frame)]) == [columns, {"Held": columns}, {"held": columns}]
    assert read(pd.concat([frame.n, frame.n])) == {"0": None, "1": 2, "0 (2)": None, "1 (2)": 2}
    assert read(frame.groupby(frame.due.dt.to_period("M")).size()) == {"2027-03": 1}
    assert read([np.int64(1), np.float32(0.1), np.bool_(True), np.longdouble(2)]) == [1, 0.1, True, 2]
    assert read(np.array(["2027-03-01", "NaT"], "M8[ns]")) == ["2027-03-01T00:00:00.000000000", None]
    assert read(np.array([(1, np.nan)], [("n", int), ("x", float)])) == [{"n": 1, "x": None}]
    assert read(np.ma.array([1, 2], mask=[0, 1], dtype="f4")) == [1, None]


def test_polars_frames_are_rows():
    frame = pytest.importorskip("polars").DataFrame({"due": [datetime(2027, 3, 1), None]})
    rows = [{"due": "2027-03-01T00:00:00"}, {"due": None}]
    assert read([frame, frame.lazy(), frame["due"]]) == [rows, rows, ["2027-03-01T00:00:00", None]]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(4_290, 4_310) | st.integers(0, 9_000), st.integers(-9, 9), st.sampled_from([1, -1]))
def test_an_integer_of_any_length_survives_history(length, offset, sign):
    number = sign * 10**length + offset
    assert Value.of(read([number])).parsed == [number]
    assert repr(read(number)) == str(Decimal(number))


def test_an_enormous_integer_is_its_digits():
    assert read(-(10**300_000) - 7) == "-1" + "0" * 299_999 + "7"


def test_a_huge_integer_reaches_the_model_and_every_reader(runtime):
    limit = sys.get_int_max_str_digits()

    async def factorials(n: int):
        yield math.factorial(n)

    def halve(n: int) -> int:
        return n // 2

    model = scripted(calls("factorials", n=2000) + calls("halve", n=DIGITS), DIGITS)
    handle = runtime.start(Agent("maths", model, tools=[factorials, halve], output_type=int), "Go")
    result = handle.wait()

    assert model.requests[1].messages[-2].content == f"[{DIGITS}]"
    assert [call.result for call in result.tool_calls] == [[HUGE], HUGE // 2] and result.output == HUGE
    assert [event.result for event in handle.events() if event.type == "tool_result"] == [[HUGE], HUGE // 2]
    assert DIGITS in repr(result) and DIGITS in repr(handle.get_status().output)
    assert json.loads(json.dumps(result.to_dict()))["tool_calls"][0]["result"] == [DIGITS]
    assert sys.get_int_max_str_digits() == limit


def test_steps_pass_awkward_values_on_even_through_an_approval(runtime):
    def first(request):
        return Holder({"n": HUGE, "price": Money()})

    def second(holder: Holder) -> int:
        return holder.held["n"] + len(holder.held["price"])

    handle = runtime.start(Pipeline("sums", steps=[first, Step(second, approval_required=True)]), "Go")
    (asked,) = pending(handle)
    assert asked.args == {"input": {"held": {"n": DIGITS, "price": "12 EUR"}}}
    handle.approve(asked.id)
    assert handle.wait().output == handle.get_status().output == HUGE + 6


def test_a_false_object_does_not_pass_as_a_verdict(runtime):
    class Refusal(Money):
        def __bool__(self):
            return False

    step = Step(lambda order: "Shipped.", name="ship", validate=lambda order: Refusal())
    assert "did not pass validation" in runtime.run(Pipeline("orders", steps=[step]), "Go").error


@pytest.mark.parametrize("returned", [object(), web(3), Unprintable()], ids=range(3))
def test_a_tool_that_returns_has_succeeded(runtime, returned):
    give = tool(lambda: returned, name="give")
    (call,) = runtime.run(Agent("clerk", scripted(calls("give"), "Done."), tools=[give]), "Go").tool_calls
    assert (call.is_error, call.result) == (False, read(returned))


def test_a_model_may_write_a_huge_integer_bare_in_a_call_and_in_its_answer(runtime):
    def halve(n: int) -> int:
        return n // 2

    model = scripted(calls("halve").but(raw=f'{{"n": {DIGITS}}}'), f'It is {{"held": [{DIGITS}]}}.')
    result = runtime.run(Agent("maths", model, tools=[halve], output_type=dict[str, list[int]]), "Go")
    assert (result.tool_calls[0].result, result.output) == (HUGE // 2, {"held": [HUGE]})


def test_a_background_task_may_answer_with_a_huge_integer(runtime):
    member = Pipeline("sums", steps=[Step(lambda request: HUGE, name="big")])
    nap = tool(lambda: time.sleep(0.05), name="nap", effect="read")

    def until_told(request):
        return "Done." if DIGITS in request.messages[-1].content else calls("nap")

    model = scripted(calls("create_task", agent="sums", prompt="Go", background=True), until_told)
    options = {"strategy": "supervisor", "max_repeats": None, "max_turns": 500}
    lead = Agent("lead", model, tools=[nap], agents=[member], **options)
    assert runtime.run(lead, "Go").output == "Done."
