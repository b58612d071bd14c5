"""Handoff, sequential and parallel teams, and agents as tools."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from perdure import Agent, DefinitionError, agent_tool, define_agent, text_mention, tool, tool_result
from perdure.core.limits import MAX_DEPTH
from perdure.testing import calls, fails, scripted
from support.processes import eventually, pending
from support.replays import runs_replayed
from support.shapes import around, echo, last, speaker


class Order(BaseModel):
    id: str
    cents: int


def assert_each_call_has_one_result(model):
    for request in model.requests:
        asked = [call.id for message in request.messages for call in message.calls]
        assert asked == [message.call_id for message in request.messages if message.role == "tool"]


def test_a_turn_with_a_tool_and_two_handoffs_runs_the_tool_and_takes_the_first(runtime):
    noted = []

    def note(text: str) -> str:
        noted.append(text)
        return "noted"

    billing, sales = speaker("billing"), speaker("sales")
    turn = calls("transfer_to_billing") + calls("note", text="A7") + calls("transfer_to_sales")
    desk = speaker("desk", turn, "Done.", tools=[note], agents=[sales, billing])

    result = runtime.run(desk, "Help")

    assert (result.output, noted, list(result.sub_results)) == ("Done.", ["A7"], ["billing"])
    assert [message.content for message in desk.model.requests[1].messages[2:]] == [
        "I am billing.",
        "noted",
        "Not run: only one handoff is taken per turn, and it went to billing.",
    ]
    assert last(billing.model.requests[0]) == "noted"
    assert [call.name for call in result.tool_calls] == ["note"]
    assert_each_call_has_one_result(desk.model)
    assert_each_call_has_one_result(billing.model)


def test_a_parent_may_hand_off_again_and_the_next_member_sees_the_first_ones_answer(runtime):
    billing, sales = speaker("billing", description="Handles refunds."), speaker("sales")
    turns = (calls("transfer_to_billing"), calls("transfer_to_sales", message="Offer a voucher."), "Done.")
    desk = speaker("desk", *turns, agents=[billing, sales])

    result = runtime.run(desk, "Help")

    assert [child.agent for child in result.children] == ["billing", "sales"]
    assert "Handles refunds." in desk.model.requests[0].frame.tools[0].description
    seen = [message.content for message in sales.model.requests[0].messages]
    assert seen == ["Help", "", "I am billing.", "[desk]: Offer a voucher."]


def test_a_parent_that_never_stops_handing_off_ends_at_its_turn_limit(runtime):
    desk = speaker(
        "desk", calls("transfer_to_billing"), agents=[speaker("billing")], max_turns=3, max_repeats=None
    )

    result = runtime.run(desk, "Help")

    assert (result.is_success, result.stop_reason, result.usage.requests) == (False, "max_turns", 6)
    assert len(result.messages) == 7


def test_a_long_conversation_reaches_a_member_whole(runtime):
    member, document = speaker("member"), "A long document. " * 20_000

    assert runtime.run(around("handoff", around("parallel", member)), document).is_success
    assert last(member.model.requests[0]) == document


def test_a_message_sent_to_the_root_reaches_the_member_that_is_working(runtime):
    @tool(approval_required=True)
    def refund() -> str:
        return "paid"

    member = speaker("member", calls("refund"), echo, tools=[refund])
    handle = runtime.start(around("handoff", member), "Refund")
    [approval] = pending(handle)

    handle.send("Use the other card.")
    next(e for e in handle.events() if e.type == "user_message" and e.agent == "member")
    handle.approve(approval.id)

    assert handle.wait().sub_results["member"].output == "Use the other card."


def test_each_members_output_is_the_next_ones_input(runtime):
    """The parent has no model."""
    first, second, third = (speaker(name, lambda r, name=name: f"{last(r)}>{name}") for name in "abc")

    result = runtime.run(first >> second >> third, "x")

    assert (result.agent, result.output, list(result.sub_results)) == ("a_b_c", "x>a>b>c", ["a", "b", "c"])
    assert len(third.model.requests[0].messages) == 1


def test_a_typed_output_reaches_the_next_member_and_the_caller_as_its_type(runtime):
    @define_agent
    def double(order: Order) -> Order:
        return Order(id=order.id, cents=2 * order.cents)

    reader = speaker("reader", '{"id": "A7", "cents": 5}', output_type=Order)

    assert runtime.run(reader >> double, "Read it").output == Order(id="A7", cents=10)


def test_a_sequence_stops_at_the_member_that_fails(runtime):
    never = speaker("never")

    result = runtime.run(speaker("first") >> speaker("broken", fails(401)) >> never, "Go")

    assert (result.stop_reason, result.output, never.model.requests) == ("authentication", None, [])
    assert result.error.startswith("broken stopped")


@pytest.mark.parametrize("where", ["gate", "termination"])
def test_a_rule_ends_a_sequence_early_even_on_a_tool_result_from_deep_inside(runtime, where):
    def stock() -> str:
        return "sold out"

    rule = tool_result("stock", contains="sold out") | text_mention("never said")
    checker = around("sequential", speaker("clerk", calls("stock"), "Sorry.", tools=[stock]), "checker")
    team = Agent("shop", agents=[checker, speaker("seller")], strategy="sequential")
    setattr(checker if where == "gate" else team, where, rule)

    result = runtime.run(team, "Buy")

    assert (result.stop_reason, result.output, list(result.sub_results)) == (
        "termination",
        "Sorry.",
        ["checker"],
    )


def test_parallel_results_keep_their_order_and_the_failed_branch_is_named(runtime):
    released = {name: threading.Event() for name in "abc"}

    def branch(name, turn):
        async def held(request):
            while not released[name].is_set():
                await asyncio.sleep(0.01)
            return turn

        return speaker(name, held)

    members = [branch("a", "A"), branch("b", fails(400)), branch("c", "C")]
    handle = runtime.start(Agent("panel", agents=members, strategy="parallel"), "Go")
    eventually(lambda: all(member.model.requests for member in members))
    endings = (event.target for event in handle.events() if event.type == "agent_done")
    for name in "cba":
        released[name].set()
        assert next(endings) == name
    result = handle.wait()

    assert [(child.agent, child.is_success) for child in result.children] == [
        ("a", True),
        ("b", False),
        ("c", True),
    ]
    assert (result.status, result.output) == ("FAILED", "[a]: A\n\n[c]: C")
    assert result.error.startswith("b stopped (bad_request)")
    assert all(runtime.handle(child.workflow_id).get_status().is_complete for child in result.children)
    assert runs_replayed(handle.history()) == 4


def test_parallel_members_wait_for_their_own_approvals(runtime):
    paid = []

    @tool(approval_required=True)
    def refund(order_id: str) -> str:
        paid.append(order_id)
        return "paid"

    members = [speaker(name, calls("refund", order_id=name), echo, tools=[refund]) for name in "ab"]
    handle = runtime.start(Agent("panel", agents=members, strategy="parallel"), "Go")
    approvals = {approval.agent: approval.id for approval in pending(handle, 2)}

    handle.reject("Too much.", approvals["a"], by="tests")
    handle.approve(approvals["b"])

    assert handle.wait().output == "[a]: Not run: Not approved by tests. Too much.\n\n[b]: paid"
    assert paid == ["b"]


@pytest.mark.parametrize("strategy", ["handoff", "supervisor", "swarm", "router"])
def test_a_parent_that_needs_a_model_is_refused_without_one(strategy):
    with pytest.raises(DefinitionError, match=r"Agent 'boss'.*`model`"):
        Agent("boss", agents=[speaker("member")], strategy=strategy).compile()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"strategy": "relay"}, "`strategy` is 'relay'"),
        ({"strategy": "parallel", "tools": [lambda: 1]}, "calls no `tools`"),
        ({"strategy": "parallel", "termination": text_mention("x")}, "`termination`"),
        ({"strategy": "sequential", "fallback": "member"}, "need strategy 'router'"),
        ({"strategy": "router", "patterns": {"nobody": ["x"]}}, "`patterns` names 'nobody'"),
        ({"strategy": "random", "allowed_transitions": {"member": ["nobody"]}}, "names 'nobody'"),
    ],
)
def test_a_wrong_team_is_refused_with_its_name_and_field(settings, problem):
    with pytest.raises(DefinitionError, match=f"Agent 'team'.*{problem}"):
        Agent("team", agents=[speaker("member")], **settings).compile()


def test_teams_nest_to_the_stated_depth_and_no_further(runtime):
    agent = speaker("leaf")
    for level in range(MAX_DEPTH):
        agent = around("sequential", agent, f"{'a-long-name-' * 7}{level}")

    assert runtime.run(agent, "Go").output == "I am leaf."
    with pytest.raises(DefinitionError, match=f"more than {MAX_DEPTH} levels"):
        around("sequential", agent).compile()


def test_an_agent_as_a_tool_sees_only_its_request_and_can_need_approval(runtime):
    expert = speaker("expert", echo)
    ask = agent_tool(expert, name="ask_expert", approval_required=True)
    desk = Agent("desk", scripted(calls("ask_expert", request="What is A7?"), echo), tools=[ask])
    handle = runtime.start(desk, "A private preamble")
    [approval] = pending(handle)
    assert expert.model.requests == []

    handle.approve(approval.id, args={"request": "What is B8?"})

    assert handle.wait().sub_results["expert"].output == "What is B8?"
    assert len(expert.model.requests[0].messages) == 1
