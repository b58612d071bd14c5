"""One budget covers a whole tree. Each scripted turn costs 15 tokens unless it says otherwise."""

import pytest

from perdure import Agent, Budget, DefinitionError, Pipeline, Step, define_agent, tool
from perdure.testing import calls, says, scripted
from support.processes import pending
from support.shapes import HOLDERS, around, chaired, speaker


@tool(effect="read")
def ponder() -> str:
    return "Hmm."


@tool(approval_required=True)
def wait_for_a_person() -> str:
    return "go on"


def spender(name="spender", **turn):
    return speaker(name, calls("ponder").but(**turn), tools=[ponder], max_turns=1000)


def stuck():
    return speaker("stuck", calls("wait_for_a_person"), tools=[wait_for_a_person])


def shares(runtime, result):
    return [runtime.handle(child.workflow_id).input().budget.tokens for child in result.children]


def test_the_root_counts_every_descendant_once_and_its_budget_stops_them_all(runtime):
    leaves = [speaker("quick"), spender("a"), spender("b")]
    panel = Agent("panel", agents=[around("sequential", leaves[1]), leaves[2]], strategy="parallel")
    never = speaker("never")

    result = runtime.run(leaves[0] >> panel >> never, "Go", budget=Budget(tokens=135))

    assert (result.is_success, result.status, result.stop_reason) == (False, "FAILED", "token_budget")
    assert [len(leaf.model.requests) for leaf in (*leaves, never)] == [1, 4, 4, 0]
    assert (result.usage.total_tokens, result.sub_results["panel"].usage.total_tokens) == (135, 120)


@pytest.mark.parametrize("shape", HOLDERS)
def test_a_member_of_any_shape_is_held_to_the_roots_cost_limit(runtime, shape):
    member = spender(cost_usd=0.5)

    chaired(handle := runtime.start(around(shape, member), "Go", budget=Budget(cost_usd=0.4)))
    result = handle.wait()

    assert (result.stop_reason, result.usage.cost_usd, len(member.model.requests)) == ("cost_limit", 0.5, 1)


def test_members_that_call_models_share_equally_and_the_next_gets_what_is_left(runtime):
    members = [speaker("a"), define_agent(str.upper), speaker("b")]
    team = Agent("panel", agents=members, strategy="parallel") >> speaker("closer")

    result = runtime.run(team, "Go", budget=Budget(tokens=1000))

    assert shares(runtime, result.sub_results["panel"]) == [500, None, 500]
    assert shares(runtime, result) == [1000, 970]


def test_a_supervisors_own_spending_overspend_and_cancelled_tasks_all_count(runtime):
    member, glutton = stuck(), speaker("glutton", says("Burp.", output_tokens=590))

    model = scripted(
        calls("create_task", agent="stuck", prompt="Work", background=True),
        calls("wait_for_a_person"),
        calls("cancel_task", task_id="task-1"),
        calls("create_task", agent="glutton", prompt="Work"),
        calls("create_task", agent="quick", prompt="Work"),
        "Done.",
    )
    members = [member, glutton, speaker("quick")]
    boss = Agent("lead", model, agents=members, tools=[wait_for_a_person], strategy="supervisor")
    handle = runtime.start(boss, "Go", budget=Budget(tokens=1000))
    handle.approve(next(each.id for each in pending(handle, 2) if each.agent == "lead"))
    result = handle.wait()

    assert shares(runtime, result) == [(1000 - 15) // 2, (1000 - 75) // 2, (1000 - 690) // 2]
    assert (result.is_success, result.usage.total_tokens) == (True, 720)


def test_an_answer_that_overshoots_is_kept_but_is_no_success(runtime):
    assert runtime.run(speaker("exact"), "Go", budget=Budget(tokens=15)).is_success

    result = runtime.run(speaker("over"), "Go", budget=Budget(tokens=14))

    assert (result.is_success, result.stop_reason, result.output) == (False, "token_budget", "I am over.")


def test_no_code_runs_once_the_budget_is_overspent(runtime):
    paid, undone = [], []
    hold = Step(str.upper, rollback=lambda text: undone.append(text))
    pay = define_agent(lambda text: paid.append(text), name="pay")

    for team in (speaker("writer") >> pay, Pipeline("p", steps=[hold, speaker("writer"), paid.append])):
        assert runtime.run(team, "go", budget=Budget(tokens=10)).stop_reason == "token_budget"

    assert (paid, undone) == ([], ["GO"])


def test_a_branch_that_overspends_the_whole_budget_stops_its_siblings(runtime):
    glutton = speaker("glutton", says("Burp.", output_tokens=5000))
    panel = Agent("panel", agents=[stuck(), glutton], strategy="parallel")

    result = runtime.run(panel, "Go", budget=Budget(tokens=1000))

    assert (result.stop_reason, result.sub_results["stuck"].status) == ("token_budget", "CANCELLED")


def test_a_deadline_ends_the_whole_tree(runtime):
    handle = runtime.start(around("parallel", around("sequential", stuck())), "Go", budget=Budget(seconds=1))

    assert (handle.wait().status, handle.wait().stop_reason) == ("TIMED_OUT", "timeout")
    for child_id in [event.child_id for event in handle.events() if event.type == "handoff"]:
        assert runtime.handle(child_id).get_status().status == "CANCELLED"


def test_a_cost_limit_on_a_model_with_no_price_is_never_a_success(runtime, model_server):
    model_server.script = scripted("Hello.")
    team = Agent("member", "openai/no-such-price") >> speaker("never")

    result = runtime.run(team, "Go", budget=Budget(cost_usd=1))

    assert (result.stop_reason, list(result.sub_results)) == ("cost_unmeasurable", ["member"])


@pytest.mark.parametrize("budget", [{"tokens": -1}, {"seconds": 0}, {"dollars": 1}, 1000])
def test_a_wrong_budget_is_refused(runtime, budget):
    with pytest.raises(DefinitionError, match="`budget` must be"):
        runtime.run(speaker("a"), "Go", budget=budget)
