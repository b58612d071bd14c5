"""A router chooses by function or model, then by patterns, then its fallback."""

import pytest

from perdure import Agent, Budget, ToolContext
from perdure.testing import fails, says, scripted, stalls
from support.processes import eventually
from support.shapes import last, route, speaker

PATTERNS = {"billing": ["refund", "invoice"], "sales": ["price", "buy", "Discount"]}


def triage(*turns, **settings):
    members = [speaker("billing", description="Refunds."), speaker("sales"), speaker("general")]
    return Agent("triage", scripted(*turns) if turns else None, agents=members, strategy="router", **settings)


def test_the_result_shows_the_decision_and_counts_its_cost(runtime):
    router = triage(says(route("billing", 0.8, "It is about money."), cost_usd=0.25), min_confidence=0.8)
    handle = runtime.start(router, "Refund A7")
    result = handle.wait()

    assert (result.output, list(result.sub_results)) == ("I am billing.", ["billing"])
    assert dict(result.route) == {
        "agent": "billing",
        "source": "model",
        "confidence": 0.8,
        "reasoning": "It is about money.",
    }
    assert (result.usage.total_tokens, result.usage.cost_usd) == (30, 0.25)
    assert "- billing: Refunds." in router.model.requests[0].frame.system
    assert [(e.target, e.name) for e in handle.events() if e.type == "route"] == [("billing", "model")]


@pytest.mark.parametrize(
    "reply", [f"Sure:\n```json\n{route('sales')}\n```", "Sales.", '{"agentId": "sales"}']
)
def test_a_choice_is_read_as_models_really_write_it(runtime, reply):
    assert runtime.run(triage(reply), "Hello").route.agent == "sales"


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (route("legal"), "'legal' is not one of"),
        (route("sales", 90), "from 0 to 1"),
        ("sales", "no confidence"),
    ],
)
def test_the_second_attempt_says_what_was_wrong_with_the_first(runtime, reply, problem):
    router = triage(reply, route("billing"), min_confidence=0.5)

    assert runtime.run(router, "Hello").route.agent == "billing"
    assert problem in last(router.model.requests[1])


@pytest.mark.parametrize(
    ("turn", "prompt", "agent", "source", "why"),
    [
        (route("general", 0.3), "A refund, or a DISCOUNT on the price?", "sales", "pattern", "0.3"),
        ("No idea.", "A refund of the price", "billing", "pattern", "not valid JSON"),
        (route("sales", 0.3), "Hello", "general", "fallback", "0.3"),
        (fails(400, message="No such model."), "Hello", "general", "fallback", "No such model."),
    ],
)
def test_without_a_confident_choice_patterns_decide_and_then_the_fallback(
    runtime, turn, prompt, agent, source, why
):
    result = runtime.run(triage(turn, min_confidence=0.5, patterns=PATTERNS, fallback="general"), prompt)

    assert (result.output, result.route.source) == (f"I am {agent}.", source)
    assert why in result.route.reasoning


def test_with_no_fallback_nobody_is_picked_at_random(runtime):
    result = runtime.run(triage(route("sales", 0.1), min_confidence=0.5), "Hello")

    assert (result.stop_reason, result.children, result.route) == ("no_route", [], None)
    assert "`fallback`" in result.error


def test_patterns_alone_need_no_model(runtime):
    result = runtime.run(triage(patterns={"sales": "buy"}, fallback="general"), "I want to buy")

    assert (result.route.agent, result.usage.requests) == ("sales", 1)


def test_a_function_may_choose_by_context_and_return_a_name_or_a_member(runtime):
    def choose(request: str, context: ToolContext):
        return {"gold": router.agents[1], "plain": "billing"}.get(context.context["plan"])

    router = triage(router=choose, fallback="general")
    routes = [runtime.run(router, "Hi", context={"plan": plan}).route for plan in ("gold", "plain", "none")]

    assert [(each.agent, each.source) for each in routes] == [
        ("sales", "function"),
        ("billing", "function"),
        ("general", "fallback"),
    ]


def test_another_agent_may_do_the_choosing(runtime):
    chooser = speaker("chooser", route("sales"), instructions="Prefer sales.")

    assert runtime.run(triage(router=chooser), "Hello").route.agent == "sales"
    assert chooser.model.requests[0].frame.system.startswith("Prefer sales.")


def test_routing_comes_out_of_the_members_budget(runtime):
    router = triage(route("sales"))

    result = runtime.run(router, "Hello", budget=Budget(tokens=15))

    assert (result.stop_reason, router.agents[1].model.requests) == ("token_budget", [])


def test_cancelling_during_routing_starts_no_member(runtime):
    router = triage(stalls(), fallback="general")
    handle = runtime.start(router, "Hello")
    eventually(lambda: router.model.requests)

    handle.cancel()

    assert (handle.wait().status, handle.wait().children) == ("CANCELLED", [])
