import itertools

import pytest

import perdure
from perdure import Agent, AgentRuntime, Budget, DefinitionError, tool, tools_from
from perdure.activities.tools.python.fingerprints import variant_of
from perdure.testing import calls, fails, says, scripted

MODEL = "openai/gpt-4o"


def find(order: str) -> str:
    return order


def untyped(order):
    return order


def circle():
    first = Agent("first", MODEL)
    first.agents = [Agent("second", MODEL, agents=[first])]
    return first


def tower(levels):
    agent = Agent("leaf", scripted("Deep."))
    for level in range(levels):
        agent = Agent(f"level{level}", agents=[agent], strategy="sequential")
    return agent


WRONG = {
    "two tools of one name": (lambda: Agent("a", MODEL, tools=[find, tool(find)]), "'a'.*`tools`.*'find'"),
    "two members of one name": (
        lambda: Agent("a", MODEL, agents=[Agent("b", MODEL), Agent("b", MODEL)]),
        "'a'.*`agents`.*'b'",
    ),
    "a cycle": (circle, "first -> second -> first"),
    "no model": (lambda: Agent("a"), "'a'.*`model`.*AGENT_LLM_MODEL"),
    "a member with no model": (lambda: Agent("a", MODEL, agents=[Agent("b")]), "'b'.*`model`"),
    "no provider": (lambda: Agent("a", "gpt-4o"), "'a'.*`model`.*openai/gpt-4o"),
    "no model name": (lambda: Agent("a", "openai/"), "'a'.*`model`"),
    "a misspelt provider": (lambda: Agent("a", "opneai/gpt-4o"), "'a'.*`model`.*opneai"),
    "an unknown strategy": (lambda: Agent("a", MODEL, strategy="relay"), "'a'.*`strategy`.*handoff"),
    "an untyped parameter": (lambda: Agent("a", MODEL, tools=[untyped]), "'a'.*'untyped'.*'order'"),
    "a tool that is a number": (lambda: Agent("a", MODEL, tools=[3]), "'a'.*`tools`"),
    "a router with tools": (
        lambda: Agent(
            "a", agents=[Agent("b", MODEL)], strategy="router", router=Agent("r", MODEL, tools=[find])
        ),
        "'a'.*`router`.*`tools`",
    ),
    "no name": (lambda: Agent(" ", MODEL), "`name`"),
    "no turns": (lambda: Agent("a", MODEL, max_turns=0), "'a'.*`max_turns`"),
    "turns in words": (lambda: Agent("a", MODEL, max_turns="many"), "'a'.*max_turns"),
    "a temperature of NaN": (lambda: Agent("a", MODEL, temperature=float("nan")), "'a'.*`temperature`"),
    "too deep": (lambda: tower(2_000), "levels deep"),
    "a misspelt option": (lambda: tool(approval=True), "no option 'approval'.*approval_required"),
    "an unknown effect": (lambda: tool(find, effect="delete"), "'find': effect"),
    "a gate in words": (lambda: tool(find, approval_required="no"), "'find'.*`approval_required`"),
    "retries of a once tool": (
        lambda: Agent("a", MODEL, tools=[tool(find, effect="once", retries=1)]),
        "'a'.*'find'.*`retries`",
    ),
    "a broken schema": (lambda: tool(find, input_schema={"type": "thing"}), "'find'.*`input_schema`"),
    "an object with no tools": (lambda: tools_from(object()), "no tools"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_definition_is_named_before_anything_connects(case, tmp_path):
    make, message = WRONG[case]
    with AgentRuntime(home=tmp_path / "home") as runtime, pytest.raises(DefinitionError, match=message):
        runtime.run(make(), "Go")
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt"),
        (None, {}, "prompt"),
        ([{"role": "narrator", "content": "Hi"}], {}, "role"),
        ("Go", {"context": {"db": object()}}, "`context`"),
        ("Go", {"context": {"text": "x" * 100_000}}, "`context` is over"),
        ("Go", {"budget": {"dollars": 1}}, "`budget`"),
        ("Go", {"sesion_id": "a"}, "sesion_id"),
    ],
)
def test_a_wrong_request_is_named(runtime, prompt, options, message):
    with pytest.raises(DefinitionError, match=message):
        runtime.run(Agent("a", scripted("Hi.")), prompt, **options)


def test_teams_nest_to_the_stated_depth(runtime):
    assert runtime.run(tower(16), "Go", budget=Budget(tokens=1_000)).output == "Deep."


@pytest.mark.parametrize("name", ["Kundendienst Süd", "a.b~c/d", "客服", "x" * 100, "a' OR '1'='1"])
def test_any_printable_name_will_do(runtime, name):
    result = runtime.run(Agent(name, agents=[Agent(name, scripted("Hi."))], strategy="parallel"), "Go")
    assert result.sub_results[name].output == "Hi."


def test_the_default_model_comes_from_the_environment(runtime, model_server, monkeypatch):
    model_server.script = scripted("Hi.")
    monkeypatch.setenv("AGENT_LLM_MODEL", MODEL)
    assert runtime.run(Agent("a"), "Go").output == "Hi."


def test_every_public_name_loads():
    assert {"Agent", "ModelRequest", "RunSummary", "ToolCallResult"} < set(perdure.__all__)
    assert all(getattr(perdure, name) for name in perdure.__all__)


def test_a_copy_of_a_record_or_a_turn_refuses_a_field_that_it_lacks():
    with pytest.raises(TypeError, match="no field 'token'"):
        perdure.Budget().replace(token=5)
    with pytest.raises(DefinitionError, match=r"no option 'dealy'.*delay"):
        calls("pay").but(dealy=1)


def test_unwrap_gives_the_answer_or_says_why_there_is_none(runtime):
    assert runtime.run(Agent("a", scripted("5"), output_type=int), "Go").unwrap() == 5
    assert runtime.run(Agent("a", scripted("null"), output_type=int | None), "Go").unwrap() is None
    with pytest.raises(perdure.RunFailedError, match=r"stopped \(authentication\)") as raised:
        runtime.run(Agent("a", scripted(fails(401))), "Go").unwrap()
    assert raised.value.result.stop_reason == "authentication"


def test_errors_that_a_caller_handles_differently_are_of_different_kinds():
    kinds = (
        "UnavailableError",
        "ConfigurationError",
        "RunNotFoundError",
        "AgentNotFoundError",
        "ScheduleNotFoundError",
    )
    for one, other in itertools.permutations(kinds, 2):
        assert not issubclass(getattr(perdure, one), getattr(perdure, other))


def test_models_keep_the_fingerprints_that_runs_in_flight_hold():
    assert variant_of(perdure.Endpoint("openai/gpt-4o", base_url="http://127.0.0.1:1/v1")) == "637a31b393"
    assert variant_of(perdure.Endpoint("anthropic/m", base_url="http://127.0.0.1:1/v1")) == "484e2dde2a"
    assert variant_of(scripted(calls("pay", cents=1), says("Paid."))) == "97e3e1a9b1"
