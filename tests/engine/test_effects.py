"""What a tool's effect decides: its order in a turn, and what happens when a call is repeated."""

import threading
import time
from decimal import Decimal

import pytest

from perdure import (
    Agent,
    AgentRuntime,
    OutcomeUnknown,
    Pipeline,
    Step,
    ToolContext,
    http_tool,
    mcp_tool,
    tool,
)
from perdure.adapters.conductor import to_agent_config
from perdure.core.call_log import call_digest
from perdure.testing import calls, scripted
from support.durable import results_in
from support.processes import eventually, pending


def test_whatever_declares_nothing_runs_once_and_still_exports():
    tools = [
        tool(lambda: "", name="send"),
        http_tool("post", url="https://shop.example/", method="POST"),
        mcp_tool("https://shop.example/mcp"),
        tool(lambda: "", name="retried", retries=2),
        http_tool("put", url="https://shop.example/", method="PUT", retries=2),
        http_tool("get", url="https://shop.example/"),
    ]
    assert [each.definition.effect for each in tools] == [*["once"] * 3, "write", "write", "read"]
    assert len(to_agent_config(Agent("desk", "openai/test", tools=tools))["tools"]) == 6


@pytest.fixture
def editor():
    """An agent whose edits would lose each other if they overlapped."""
    file = [""]

    def make(turn, **options):
        @tool(**options)
        def append(text: str) -> None:
            before = file[0]
            time.sleep(0.05)
            file[0] = before + text

        read = tool(lambda: file[0], name="read", effect="read")
        reviewer = Agent("reviewer", scripted(lambda _: f"Saw {file[0]}"))
        return Agent("editor", scripted(turn, "Done."), tools=[append, read, reviewer])

    make.file = file
    return make


def test_effects_run_in_order_and_reads_and_sub_agents_wait_for_them(runtime, editor):
    a, b, c = (calls("append", text=text) for text in "abc")
    turn = (
        calls("read")
        + a
        + calls("append", text=1.5)
        + b
        + calls("read")
        + c
        + calls("reviewer", request="Look")
    )
    results = runtime.run(editor(turn), "Go").tool_calls

    assert [call.result for call in results if call.name != "append"] == ["", "ab", "Saw abc"]


@pytest.mark.parametrize("approval_required", [True, lambda text: text != "-"])
def test_approvals_are_asked_at_once_and_run_in_the_models_order(runtime, editor, approval_required):
    turn = calls("append", text="a") + calls("append", text="b") + calls("append", text="c") + calls("read")
    handle = runtime.start(editor(turn, approval_required=approval_required), "Go")
    a, b, c = sorted(pending(handle, 3), key=lambda approval: approval.args["text"])
    handle.approve(c.id)
    handle.reject("No", b.id)
    eventually(lambda: [event for event in handle.events(follow=False) if event.type == "rejected"])
    assert editor.file == [""]
    handle.approve(a.id)

    assert handle.wait().tool_calls[-1].result == "ac"


def test_sub_agents_overlap_with_each_other_and_with_later_effects(runtime):
    together = threading.Barrier(3, timeout=30)
    meet = tool(lambda: together.wait() >= 0, name="meet")
    member = Agent("member", scripted(calls("meet"), "Met."), tools=[meet])
    turn = calls("member", request="One") + calls("member", request="Two") + calls("meet")
    result = runtime.run(Agent("lead", scripted(turn, "Done."), tools=[member, meet]), "Go")

    assert [call.result for call in result.tool_calls if call.name == "meet"] == [True] * 3


def test_a_repeat_of_an_unknown_call_has_the_same_key_until_it_succeeds(perdure_env):
    keys = []

    @tool
    def send(cents: Decimal, to: str, context: ToolContext, note: str = "") -> str:
        keys.append(context.idempotency_key)
        if len(keys) < 3:
            raise OutcomeUnknown("No answer.")
        return "Sent."

    same, respelt = calls("send", cents=21, to="A"), calls("send", to="A", cents="21.00", note="")
    agent = Agent("desk", scripted(same, respelt, "Unsure.", same, same, "Done."), tools=[send])
    with AgentRuntime(history_events=10) as runtime:
        first, second = (runtime.run(agent, "Go", session_id="s") for _ in range(2))

    assert keys[0] == keys[1] == keys[2] != keys[3]
    assert [(each.kind, each.count) for each in first.problems] == [("unknown_outcome", 2)]
    assert first.is_success and second.problems == []


def test_a_call_stays_unknown_when_its_retries_fail(runtime):
    keys = []

    @tool(retries=1)
    def send(context: ToolContext) -> None:
        keys.append(context.idempotency_key)
        raise OutcomeUnknown("No answer.") if len(keys) == 1 else ConnectionError("Refused.")

    result = runtime.run(Agent("desk", scripted(calls("send"), calls("send"), "Done."), tools=[send]), "Go")

    assert "Outcome unknown" in result.tool_calls[0].result and len(keys) == 4 and len(set(keys)) == 1
    assert result.problems[0].kind == "unknown_outcome"


def test_text_that_only_looks_like_a_number_makes_another_call():
    pay = tool(lambda **_: "", name="pay", input_schema={"properties": {"order": {"type": "string"}}}).tool

    assert call_digest(pay, {"order": "007"}) != call_digest(pay, {"order": "7"})


def test_a_step_that_is_run_again_keeps_its_key_and_its_approver_is_told(runtime):
    keys = []

    def charge(order: str, context: ToolContext) -> None:
        keys.append(context.idempotency_key)
        raise OutcomeUnknown("No answer.")

    handle = runtime.start(Pipeline("orders", steps=[Step(charge, approval_required=True)]), "A7")
    handle.approve(pending(handle)[0].id)
    handle.wait()
    fork = runtime.fork(handle.workflow_id, turn=1)

    assert "outcome is unknown" in fork.approve(pending(fork)[0].id).prompt
    assert not fork.wait().is_success and keys == [keys[0]] * 2


def test_an_approver_is_told_of_a_repeat_by_another_member_or_in_one_turn(perdure_env):
    @tool(approval_required=True)
    def refund(cents: int) -> str:
        return "Paid."

    def team(turn):
        reply = scripted(lambda request: "Done." if results_in(request) else turn)
        return Agent("team", agents=[Agent("billing", reply, tools=[refund])], strategy="sequential")

    with AgentRuntime(history_events=10) as runtime:
        handle = runtime.start(team(calls("refund", cents=42)), "Go", session_id="s")
        assert not pending(handle)[0].is_repeat
        handle.approve(args={"cents": 21}, by="finance")
        handle.wait()

        turn = sum((calls("refund", cents=cents) for cents in (21, 7, 7, 9)), calls("refund", cents=42))
        told = {
            a.args["cents"]: a.prompt for a in pending(runtime.start(team(turn), "Go", session_id="s"), 5)
        }

    assert told[21].startswith("The same call already ran at") and told[21].endswith(
        "by finance, and succeeded."
    )
    assert "with edited arguments" in told[42] and "2 times in one turn" in told[7] and told[9] == ""


@pytest.mark.parametrize("cycle", [["a"], ["a", "b"]])
def test_a_model_that_repeats_itself_is_told_and_then_stopped(perdure_env, cycle):
    tools = [tool(lambda: "Nothing.", name=name, effect="read") for name in cycle]
    agent = Agent("desk", scripted(*map(calls, cycle * 9)), tools=tools)
    with AgentRuntime(history_events=10) as runtime:
        result = runtime.run(agent, "Go")

    assert (result.stop_reason, len(result.tool_calls)) == ("repeated_call", len(cycle) + 4)
    assert "You keep calling" in agent.model.requests[-1].messages[-1].content


def test_the_same_call_with_new_results_or_between_other_work_is_no_repeat(runtime):
    ticks = iter(range(99))
    tools = [
        tool(lambda: next(ticks), name="poll", effect="read"),
        tool(lambda: "Failing.", name="test", effect="read"),
    ]
    model = scripted(*[calls("poll")] * 6, *[calls("test"), calls("poll")] * 6, "Done.")

    assert runtime.run(Agent("desk", model, tools=tools), "Go").is_success
