"""The builder, and the JSON step loop for models without native tool calls."""

import asyncio
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest

from perdure import Agent, ConfigurationError, DefinitionError, RunFailedError, string_tool, tool
from perdure.testing import calls, scripted, stalls
from support.processes import eventually
from support.shapes import last, speaker, step

THINK, DONE = step("THINK", text="Hmm."), step("OUTPUT", text="Done.")
WEATHER = {
    "name": "weather",
    "description": "Gives the weather.",
    "doc": "Pass a city.",
    "executor": lambda city: f"Sunny in {city}",
}


def ask(name="weather", given="Goa"):
    return step("TOOL_REQUEST", functionName=name, input=given)


def built(*turns, tools=(WEATHER,), **settings):
    builder = Agent.builder().set_instructions("You forecast.")
    for each in tools:
        builder.tool(each)
    return builder.build(model=scripted(*turns), **settings)


def results(history):
    return [json.loads(message.content)["toolResult"] for message in history if message.role == "developer"]


def test_run_gives_the_history_and_interceptors_see_it_as_it_happens(runtime):
    turns = (step("INITAL", text="Weather."), THINK, ask(), step("analyse", text="Warm."), DONE)
    agent, seen = built(*turns), []
    agent.attach_interceptor(seen.append)

    history = agent.run("How is Goa?", runtime=runtime)

    result = '{"functionName": "weather", "input": "Goa", "toolResult": "Sunny in Goa"}'
    assert [message.content for message in history] == ["How is Goa?", *turns[:3], result, *turns[3:]]
    assert [message.role for message in history] == [
        "user",
        *["assistant"] * 3,
        "developer",
        *["assistant"] * 2,
    ]
    assert (seen, history.output, history.result.tool_calls[0].args) == (
        history[1:],
        "Done.",
        {"city": "Goa"},
    )


def test_a_bare_model_name_and_a_key_reach_openai_and_the_key_stays_out_of_history(runtime, model_server):
    model_server.script, key = scripted(THINK, ask(), DONE), f"sk-{secrets.token_hex(12)}"
    agent = (
        Agent.builder().set_instructions("You forecast.").tool(**WEATHER).build(api_key=key, model="gpt-4o")
    )

    history = agent.run("How is Goa?", runtime=runtime)

    sent = model_server.received[-1]
    assert (sent.headers["authorization"], sent.body["model"]) == (f"Bearer {key}", "gpt-4o")
    assert "tools" not in sent.body and sent.body["messages"][0]["content"] == agent.system_prompt
    assert [message["role"] for message in sent.body["messages"][1:]] == ["user", "assistant"] * 2 + ["user"]
    recorded = runtime.handle(history.result.workflow_id).history().histories[0].events
    assert key.encode() not in b"".join(event.SerializeToString() for event in recorded)


def test_a_missing_key_is_named_before_the_run(runtime, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)

    with pytest.raises(ConfigurationError, match="OPENAI_API_KEY"):
        Agent.builder().build().run("Hello", runtime=runtime)


def test_the_system_prompt_holds_the_protocol_the_instructions_and_each_tools_doc(capsys):
    built(DONE).print_system_prompt()

    printed = capsys.readouterr().out
    places = [
        printed.index(text)
        for text in ("TOOL_REQUEST", "You forecast.", "Gives the weather.", "Pass a city.")
    ]
    assert places == sorted(places)


def test_runs_start_clean_unless_they_are_given_a_session_or_a_history(runtime):
    agent, session = built(DONE), secrets.token_hex(4)
    with ThreadPoolExecutor() as pool:
        one, two = pool.map(lambda query: agent.run(query, runtime=runtime), ["One", "Two"])

    agent.run("One", runtime=runtime, session_id=session)
    in_session = agent.run("Two", runtime=runtime, session_id=session)

    assert ([one[0].content, two[0].content], len(one), len(two)) == (["One", "Two"], 2, 2)
    assert in_session == agent.run([*one, "Two"], runtime=runtime) == [*one, *two]


@pytest.mark.parametrize("reply", [f"```json\n{DONE}\n```", f"Here you are: {DONE}"])
def test_a_fence_or_prose_around_a_step_costs_nothing(runtime, reply):
    history = built(reply).run("Go", runtime=runtime)

    assert (history.output, history.result.turns) == ("Done.", 1)


@pytest.mark.parametrize(
    "broken",
    ['{"step": "OUTPUT", "text": "Do', "Plain words.", '{"text": "x"}', THINK + DONE, step("TOOL_REQUEST")],
)
def test_a_broken_step_gets_a_repair_turn(runtime, broken):
    agent = built(broken, DONE)

    assert agent.run("Go", runtime=runtime).output == "Done."
    assert "could not be read" in last(agent.model.requests[1])


def test_repairs_are_bounded_and_thinking_is_limited_to_thirty_turns(runtime):
    for reply, reason, turns in (("Plain words.", "model_mistake", 3), (THINK, "max_turns", 30)):
        with pytest.raises(RunFailedError, match=reason) as caught:
            built(reply).run("Go", runtime=runtime)

        assert caught.value.result.turns == turns
        assert [message.role for message in caught.value.history].count("assistant") == turns
    assert built(DONE, max_turns=50).max_turns == 50


def test_the_model_is_told_of_an_unknown_tool_an_exception_and_a_missing_input(runtime):
    failing = SimpleNamespace(name="failing", description="Fails.", executor=lambda text: 1 / 0)
    agent, seen = (
        built(ask("Weather"), ask("failing"), ask(given=None), ask(given=7), DONE, tools=[WEATHER, failing]),
        [],
    )
    agent.attach_interceptor(seen.append)

    history = agent.run("Go", runtime=runtime)

    unknown, raised, missing, number = results(history)
    assert "The tools are: weather, failing" in unknown and "ZeroDivisionError" in raised
    assert ("'city' is a required" in missing, number, seen) == (True, "Sunny in 7", history[1:])


def test_typed_tools_and_handoffs_work_in_steps(runtime):
    def add(a: int, b: int) -> int:
        return a + b

    turns = (
        ask("add", {"a": 1, "b": 2}),
        ask("add", '{"a": 3, "b": 4}'),
        ask("add", "1+2"),
        ask("transfer_to_b", ""),
    )
    agent = built(*turns, DONE, tools=[add], agents=[speaker("b")])

    assert results(agent.run("Go", runtime=runtime)) == [
        "3",
        "7",
        "Not run: the input must be a JSON object that fits the tool's schema.",
        "I am b.",
    ]


def test_a_step_member_reads_its_parents_native_calls_as_alternating_text(runtime):
    member = built(DONE, name="member")
    turn = (
        calls("weather", city="Goa")
        + calls("weather", city="Oslo")
        + calls("transfer_to_member", message="Go")
    )
    desk = speaker("desk", turn, "Done.", tools=[string_tool(**WEATHER)], agents=[member])

    runtime.run(desk, "Help")

    seen = member.model.requests[0].messages
    assert all(earlier.role != later.role for earlier, later in pairwise(seen))
    assert "Sunny in Goa" in seen[-1].content and "Sunny in Oslo" in seen[-1].content


def test_only_the_output_step_streams_as_text(runtime):
    events = runtime.stream(built(THINK, ask(), DONE), "Go")

    assert "".join(event.content for event in events if event.type == "text_delta") == "Done."


def test_an_interceptor_may_be_async_may_fail_and_can_be_detached(runtime, caplog):
    agent, seen = built(DONE), []

    async def watch(message):
        seen.append(message.content)

    agent.attach_interceptor(lambda message: 1 / 0)
    detach = agent.attach_interceptor(watch)
    agent.run("One", runtime=runtime)
    detach()

    assert (agent.run("Two", runtime=runtime).output, seen) == ("Done.", [DONE])
    assert "An interceptor of agent" in caplog.text


async def test_cancelling_an_async_caller_cancels_its_run(runtime):
    agent, thought = built(THINK, stalls()), threading.Event()
    agent.attach_interceptor(lambda message: thought.set())
    running = asyncio.create_task(agent.run_async("Go"))
    assert await asyncio.to_thread(lambda: eventually(lambda: thought.is_set() and agent.model.requests))

    running.cancel()
    await asyncio.wait([running])

    assert runtime.handle(agent.model.requests[0].run_id).get_status().status == "CANCELLED"


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda b: b.tool(WEATHER).tool(WEATHER), "holds the name 'weather' 2 times"),
        (lambda b: b.tool(name="weather"), "`executor` of tool 'weather' must be a function"),
        (lambda b: b.tool(name="add", executor=lambda a, b: a + b), "nothing would fill 'b'"),
        (lambda b: b.tool(WEATHER, docs="x"), "no option 'docs'"),
        (lambda b: b.tool(tool(lambda: "", name="two words")), "must be 1 to 64 letters"),
        (lambda b: b.set_instructions(["Be kind."]), "takes text"),
    ],
)
def test_a_wrong_agent_is_refused_as_it_is_built(make, problem):
    with pytest.raises(DefinitionError, match=problem):
        make(Agent.builder()).build()
