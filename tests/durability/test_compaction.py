"""A full context is summarised in a recorded step, and the transcript stays whole."""

import pytest
from hypothesis import given, settings, strategies as st

from perdure import Agent, AgentRuntime, Attachment, tool
from perdure.core import context_window
from perdure.core.messages import Message, ToolCall, user
from perdure.testing import calls, fails, rerun, says, scripted
from support.durable import is_paired, results_in, unique
from support.replays import runs_replayed

OVERFLOW = fails(400, code="context_length_exceeded", message="Too many tokens.")


@tool(effect="read")
async def fetch(n: int) -> str:
    return f"{n}:".ljust(1000, "x")


def small_model(chars, turns=12):
    """Fetch in pairs up to a count, with a context of so many characters. A summary is the count so far."""

    def step(request):
        text = "".join(message.content for message in request.messages)
        if len(text) > chars:
            return OVERFLOW
        if request.agent == "compaction":
            return f"at {text.rpartition(':x')[0].rpartition(' ')[2] or text[23:25]}"
        if results := results_in(request):
            n = int(results[-1].content.partition(":")[0]) + 1
        else:
            n = int(text.split("at ")[-1].split()[0]) + 1 if "summarised" in text else 0
        return calls("fetch", n=n) + calls("fetch", n=n + 1) if n < turns else "done"

    return scripted(step)


def test_an_overflow_in_a_tool_loop_is_compacted_and_never_sent_again(runtime):
    model = small_model(9_000)
    handle = runtime.start(Agent("reader", model, tools=[fetch]), "Read on")
    result = handle.wait()

    assert result.output == "done"
    assert [call.args["n"] for call in result.tool_calls] == list(range(12))
    assert [len(message.content) for message in results_in(result)] == [1000] * 12
    asked = [tuple(m.encoded() for m in request.messages) for request in model.requests]
    assert len(set(asked)) == len(asked)
    assert all(is_paired(request.messages) for request in model.requests)
    assert "word for word:\nRead on" in model.requests[-1].messages[0].content
    assert "compaction" in [event.type for event in handle.events()]
    assert result.usage.requests > result.turns
    assert runs_replayed(handle.history()) == 1


@pytest.mark.parametrize("task", ["Read on", "Never pay. " * 200 + "Read on"], ids=["short", "stored"])
@pytest.mark.parametrize("in_team", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_the_task_stays_word_for_word_through_every_summary(perdure_env, task, in_team):
    model, image = small_model(9_000, turns=24), Attachment.from_bytes(b"\x89PNG\r\n" + bytes(50_000))
    agent = Agent("reader", model, tools=[fetch])
    if in_team:
        agent = Agent("desk", scripted(calls("transfer_to_reader"), "done"), agents=[agent])
    with AgentRuntime(history_events=60) as runtime:
        run = runtime.start(agent, task, attachments=[image])
        assert run.wait().output == "done"
        assert [event.type for event in run.events()].count("compaction") > 1
        if not in_team:
            assert runtime.fork(run.workflow_id).wait().output == "done"
            assert rerun(agent, run.history()).output == "done"
    for request in (request for request in model.requests if request.agent == "reader"):
        assert task in request.messages[0].content and request.messages[0].attachments == (image,)


@pytest.mark.soak
def test_the_first_and_the_newest_messages_of_a_conversation_stay_word_for_word(runtime):
    agent = Agent(unique("chat"), model := scripted(chatty))
    for prompt in ("Answer in French", *(f"question {n}." for n in range(24))):
        runtime.run(agent, prompt, session_id="s")
    read = " ".join(message.content for message in model.requests[-1].messages)

    assert "word for word:\nAnswer in French" in read and "question 0." not in read
    assert all(f"question {n}." in read for n in range(14, 24))


def test_a_task_that_leaves_no_room_keeps_its_two_ends(runtime):
    model = small_model(9_000, turns=6)
    result = runtime.run(Agent("reader", model, tools=[fetch]), f"Begin {'q' * 7_500} Read on")

    assert result.output == "done"
    assert all(
        part in model.requests[-1].messages[0].content for part in ("Begin q", "left out", "q Read on")
    )


def test_a_message_limit_keeps_the_task_when_the_engine_has_spoken_since(runtime):
    model = scripted(calls("fetch", n=1))
    runtime.run(Agent("reader", model, tools=[fetch], max_messages=2, max_repeats=6), "Read on")

    assert any(message.is_notice for message in model.requests[-1].messages)
    assert {request.messages[0].content for request in model.requests} == {"Read on"}


def test_without_compaction_an_overflow_ends_the_run(runtime):
    model = small_model(3_000)
    result = runtime.run(Agent("reader", model, tools=[fetch], compaction=False), "Read on")

    assert (result.stop_reason, len(model.requests), len(result.tool_calls)) == ("context_overflow", 3, 4)


def test_a_question_that_is_too_long_by_itself_is_not_summarised(runtime):
    model = small_model(3_000)
    result = runtime.run(Agent("reader", model), "q" * 4_000)

    assert (result.stop_reason, len(model.requests)) == ("context_overflow", 1)


def chatty(request):
    if request.agent == "compaction":
        return "what was said"
    if len(request.messages) > 7:
        return OVERFLOW
    return says("answer " * 20, input_tokens=100 * len(request.messages), output_tokens=0)


@pytest.mark.parametrize(("in_team", "refusals"), [(False, 0), (True, 1)])
def test_a_conversation_keeps_its_summary_for_later_runs(runtime, in_team, refusals):
    model = scripted(chatty)
    agent = Agent(unique("chat"), model, context_tokens=700)
    if in_team:
        agent = Agent(unique("team"), agents=[agent], strategy="sequential")
    results = [runtime.run(agent, f"question {n}", session_id="s") for n in range(6)]

    assert [request.agent for request in model.requests].count("compaction") == 1
    assert len(model.requests) == 6 + 1 + refusals
    for request in model.requests[-2:]:
        assert request.messages[0].content.endswith("what was said") and len(request.messages) < 7
    assert [m.content for m in results[-1].messages[::2]] == [f"question {n}" for n in range(6)]


def test_a_system_message_in_the_prompt_outlasts_compaction(runtime):
    model = small_model(9_000)
    prompt = [{"role": "system", "content": "Never pay."}, {"role": "user", "content": "Read on"}]

    assert runtime.run(Agent("reader", model, tools=[fetch]), prompt).output == "done"
    assert model.requests[-1].messages[0] == Message(role="system", content="Never pay.")
    assert "summarised" in model.requests[-1].messages[1].content


def test_a_message_limit_keeps_calls_with_their_results(runtime):
    model = small_model(10**6, turns=6)
    result = runtime.run(Agent("reader", model, tools=[fetch], max_messages=4), "Read on")

    assert (result.output, len(result.messages), len(model.requests[-1].messages)) == ("done", 11, 7)
    assert model.requests[-1].messages[0].content == "Read on"
    assert all(is_paired(request.messages) for request in model.requests)


@settings(deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 500)), max_size=8), st.integers(1, 20))
def test_no_cut_parts_a_call_from_its_result(turns, count):
    """Reasoning is part of the message that holds the calls."""
    messages = [user("Go")]
    for number, (width, size) in enumerate(turns):
        made = tuple(ToolCall(id=f"{number}.{n}", name="fetch") for n in range(width))
        messages.append(Message(role="user" if width < 0 else "assistant", calls=made))
        messages += [Message(role="tool", call_id=call.id, content="x" * size) for call in made]
    cut = context_window.compaction_cut(messages)
    kept, _ = context_window.latest(messages, count, range(1))

    assert is_paired(messages[:cut]) and is_paired(messages[cut:])
    assert is_paired(kept) and kept[0].role == "user" and kept[-1] is messages[-1]
