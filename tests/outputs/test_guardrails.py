"""Each kind of guardrail, at each position, with each way to fail."""

import json

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    AgentRuntime,
    DefinitionError,
    Guardrail,
    GuardrailResult,
    ModelGuardrail,
    RegexGuardrail,
    define_agent,
    guardrail,
    tool,
)
from perdure.testing import calls, fails, says, scripted
from support.answers import Hesitant, of_type, read_until, shown
from support.processes import pending

CARD = "4111-2222"
BAD, FIXED, GOOD = f"Card {CARD}", "Card [removed]", "No card"


def verdict_on(text):
    fixed = text.replace(CARD, "[removed]")
    return GuardrailResult(passed=CARD not in text, message="No cards.", fixed_output=fixed)


def judge(request):
    verdict = verdict_on(request.messages[0].content)
    reason = f"No cards. It says {CARD}."
    return json.dumps({"passed": verdict.passed, "reason": reason, "fixed": verdict.fixed_output})


def no_cards(value):
    return verdict_on(value if isinstance(value, str) else json.dumps(value))


def rail(kind, **options):
    if kind == "function":
        return Guardrail(no_cards, **options)
    if kind == "regex":
        return RegexGuardrail(r"\d{4}-\d{4}", message="No cards.", **options)
    return ModelGuardrail(scripted(judge), "No cards.", **options)


@pytest.fixture(params=["function", "regex", "model"])
def kind(request):
    return request.param


@pytest.fixture
def notes():
    return []


@pytest.fixture
def note(notes):
    def note(text: str) -> str:
        notes.append(text)
        return "Noted"

    return note


def finished(stream):
    """A run's result, once it is certain that no event or message of it shows the card."""
    events, result = list(stream), stream.handle.wait()
    assert CARD not in repr(events) + repr(result.messages) + repr(result)
    assert shown(events, result.agent) == (result.output or "")
    return result


def test_input(runtime, kind):
    def start(on_fail, prompt=BAD):
        echo = scripted(lambda request: request.messages[-1].content)
        return runtime.start(
            Agent("a", echo, guardrails=[rail(kind, position="input", on_fail=on_fail)]), prompt
        )

    assert start("raise", GOOD).wait().output == GOOD
    refused = start("raise").wait()
    assert (refused.stop_reason, refused.turns, refused.messages) == ("input_guardrail", 0, [])
    assert "No cards." in refused.error
    assert start("fix").wait().output == FIXED
    held = start("human")
    assert pending(held)[0].args == {"content": BAD}
    held.answer(GOOD)
    assert held.wait().output == GOOD


def test_output(runtime, kind):
    def stream(on_fail, *turns, **options):
        guardrails = [rail(kind, on_fail=on_fail, **options)]
        return runtime.stream(Agent("a", scripted(*turns), guardrails=guardrails), "Hi")

    assert finished(stream("raise", BAD)).stop_reason == "output_guardrail"
    assert finished(stream("fix", BAD)).output == FIXED
    told = finished(stream("retry", BAD, lambda request: request.messages[-1].content))
    assert told.is_success and "No cards." in told.output
    spent = finished(stream("retry", BAD, max_retries=2))
    assert (spent.stop_reason, spent.turns) == ("output_guardrail", 3)
    held = stream("human", BAD)
    assert pending(held.handle)[0].args == {"content": BAD}
    held.handle.reject("Never.")
    assert "Never." in finished(held).error


def test_tool_calls(runtime, kind, note, notes):
    def start(on_fail):
        model = scripted(calls("note", text=BAD), calls("note", text=GOOD), "Done")
        guardrails = [rail(kind, position="tool", on_fail=on_fail)]
        notes.clear()
        return runtime.start(Agent("a", model, tools=[note], guardrails=guardrails), "Hi")

    assert (start("raise").wait().stop_reason, notes) == ("tool_guardrail", [])
    assert "No cards." in start("retry").wait().tool_calls[0].result and notes == [GOOD]
    assert start("fix").wait().tool_calls[0].args == {"text": FIXED} and notes == [FIXED, GOOD]
    held = start("human")
    assert "No cards." in pending(held)[0].prompt and notes == []
    held.approve()
    assert held.wait().is_success and notes == [BAD, GOOD]


def test_a_person_can_release_or_replace_a_held_answer(runtime):
    agent = Agent("a", scripted(BAD), guardrails=[rail("regex", on_fail="human")])
    for decide, output in [(lambda run: run.approve(), BAD), (lambda run: run.answer(GOOD), GOOD)]:
        stream = runtime.stream(agent, "Hi")
        assert CARD not in repr(read_until(stream, lambda events: events[-1].type == "waiting"))
        decide(stream.handle)
        assert shown(stream) == output


def test_an_output_guardrail_skips_turns_that_only_call_tools(runtime, note):
    seen = []

    @guardrail(on_fail="retry", max_retries=1)
    def not_empty(text: str) -> bool:
        seen.append(text)
        return bool(text.strip("."))

    model = scripted(calls("note", text="a"), calls("note", text="b"), "...", "Done")
    assert runtime.run(Agent("a", model, tools=[note], guardrails=[not_empty]), "Hi").output == "Done"
    assert seen == ["...", "Done"]


def test_no_route_carries_a_refused_draft_into_events(runtime, note):
    def guarded(*turns, **options):
        return Agent("top", scripted(*turns), guardrails=[rail("regex")], **options)

    member = Agent("member", scripted(BAD))
    task = calls("create_task", agent="member", prompt="Hi")
    for agent in [
        guarded(says(BAD) + calls("note", text="a"), GOOD, tools=[note]),
        guarded(says(BAD).cut_after(9), GOOD),
        guarded(says(BAD, finish="length")),
        guarded(calls("transfer_to_member"), BAD, agents=[member]),
        guarded(calls("member", request="Hi"), BAD, tools=[member]),
        guarded(task, BAD, agents=[member], strategy="supervisor"),
        guarded("Unused", agents=[member], strategy="sequential"),
        guarded("Unused", agents=[member], strategy="round_robin", max_turns=1),
        guarded(json.dumps(BAD), output_type={"type": "integer"}),
    ]:
        events = list(runtime.stream(agent, "Hi"))
        assert CARD not in repr(events) and of_type(events, "message")
        assert "".join(event.content for event in of_type(events, "text_delta")) == (events[-1].output or "")


def test_a_message_sent_to_a_running_agent_meets_its_input_guardrails(runtime):
    def send(on_fail):
        model = Hesitant("One ", "moment.")
        stream = runtime.stream(
            Agent("a", model, guardrails=[rail("regex", position="input", on_fail=on_fail)]), "Hi"
        )
        read_until(stream, lambda events: events[-1].type == "text_delta")
        stream.handle.send(BAD)
        if on_fail == "fix":  # Otherwise the run may have ended already.
            stream.handle.send(GOOD)
        read_until(stream, lambda events: events[-1].type == "guardrail_fail")
        model.go.set()
        return stream.handle.wait()

    assert [m.content for m in send("fix").messages if m.role == "user"] == ["Hi", FIXED, GOOD]
    refused = send("raise")
    assert refused.stop_reason == "input_guardrail" and CARD not in repr(refused.messages)


def test_a_json_escape_hides_nothing_from_a_guardrail(runtime, note, notes):
    class Reply(BaseModel):
        text: str

    def plain(reply: Reply) -> bool:
        return "café" not in reply.text

    drop = RegexGuardrail(r"\bDROP\s+TABLE", on_fail="fix")
    model = scripted(
        calls("note", text="--\nDROP\tTABLE x"),
        "Prose",
        '{"text": "caf\\u00e9"}',
        '{"text": "a\\nDROP\\nTABLE"}',
    )
    guardrails = [Guardrail(plain, on_fail="retry"), drop]
    agent = Agent("a", model, tools=[tool(note, guardrails=[drop])], output_type=Reply, guardrails=guardrails)
    assert runtime.run(agent, "Hi").output == Reply(text="a\n[removed]")
    assert notes == ["--\n[removed] x"]


def test_guardrails_of_one_name_have_their_own_retries(runtime):
    guardrails = [RegexGuardrail(word, on_fail="retry", max_retries=1) for word in ("red", "blue")]
    assert (
        runtime.run(Agent("a", scripted("red", "blue", "green"), guardrails=guardrails), "Hi").output
        == "green"
    )


def test_a_guardrail_that_gives_no_verdict_lets_nothing_through(runtime):
    def crashes(text):
        return int(text) > 0

    for broken, reason in [
        (Guardrail(crashes), "error"),
        (Guardrail(lambda text: None), "error"),
        (Guardrail(lambda text: False, on_fail="fix"), "output_guardrail"),
        (RegexGuardrail("^Dear", mode="allow", on_fail="fix"), "output_guardrail"),
        (ModelGuardrail(scripted("Looks fine."), "Be kind."), "output_guardrail"),
        (
            ModelGuardrail(scripted('{"passed": "false", "reason": "\\ud800"}'), "Be kind."),
            "output_guardrail",
        ),
        (ModelGuardrail(scripted(fails(401)), "Be kind."), "authentication"),
    ]:
        result = finished(runtime.stream(Agent("a", scripted(BAD), guardrails=[broken]), "Hi"))
        assert (result.stop_reason, result.output) == (reason, None)


def test_arguments_that_a_tool_guardrail_cannot_read_go_back_to_the_model(runtime, note, notes):
    short = Guardrail(lambda args, tool_name: tool_name == "note" and len(args["text"]) < 9, max_retries=1)
    tools = [tool(note, guardrails=[short])]
    result = runtime.run(
        Agent("a", scripted(calls("note"), calls("note", text="a"), "Done"), tools=tools), "Hi"
    )
    assert (result.output, notes) == ("Done", ["a"])
    stuck = runtime.run(Agent("a", scripted(calls("note")), tools=tools), "Hi")
    assert (stuck.stop_reason, stuck.turns) == ("error", 2) and "KeyError" in stuck.error


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: RegexGuardrail(None), "patterns"),
        (lambda: RegexGuardrail(["a", ""], mode="allow"), "none empty"),
        (lambda: RegexGuardrail("(a"), "not valid"),
        (lambda: RegexGuardrail("a", on_fail="block"), "'retry', 'raise', 'fix' or 'human'"),
        (lambda: ModelGuardrail("openai/m", " "), "policy"),
        (lambda: Guardrail(no_cards, postion="input"), "no option 'postion'"),
    ],
)
def test_a_guardrail_that_cannot_work_is_refused_at_once(make, cause):
    with pytest.raises(DefinitionError, match=cause):
        make()


def redacting():
    return RegexGuardrail(r"\d{4}-\d{4}", position="input", on_fail="fix")


def test_members_never_get_the_original_of_a_fixed_value_after_continue_as_new(perdure_env):
    given = []
    member = define_agent(lambda request: given.append(request) or "Noted.", name="member")
    team = Agent("team", agents=[member], strategy="round_robin", max_turns=3, guardrails=[redacting()])
    with AgentRuntime(history_events=10) as runtime:
        handle = runtime.start(team, {"card": "4111-2222"})
        assert handle.wait().is_success and len(handle.history().histories) > 4

    assert len(given) == 3 and "4111" not in str(given)


@pytest.mark.parametrize("lines", [1, 2_000])
@pytest.mark.parametrize("is_member", [False, True])
def test_input_guardrails_read_text_attachments(perdure_env, tmp_path, lines, is_member):
    (path := tmp_path / "cards.csv").write_text("4111-2222\n" * lines)
    clerk = Agent("clerk", scripted("Read."), guardrails=[redacting()])
    agent = Agent("team", agents=[clerk], strategy="sequential") if is_member else clerk
    with AgentRuntime() as runtime:
        assert runtime.run(agent, "See the file.", attachments=[path]).is_success

    (asked,) = clerk.model.requests[0].messages
    assert (asked.content, asked.attachments[0].text) == ("See the file.", "[removed]\n" * lines)


@pytest.mark.parametrize(("name", "encoding"), [("4111-2222.log", "utf-8"), ("4111-2222.txt", "utf-16")])
def test_a_text_file_is_checked_with_its_name_whatever_its_type_or_encoding(
    perdure_env, tmp_path, name, encoding
):
    (path := tmp_path / name).write_text("Card 4111-2222", encoding)
    clerk = Agent("clerk", scripted("Read."), guardrails=[redacting()])
    with AgentRuntime() as runtime:
        runtime.run(clerk, "See the file.", attachments=[path])

    (file,) = clerk.model.requests[0].messages[0].attachments
    assert (file.name, file.text) == (f"[removed]{path.suffix}", "Card [removed]")
