"""Text as it is written: in this process and another, through failures, cursors and sub-agents."""

import asyncio
import itertools

import pytest

from perdure import Agent, AgentRuntime, AsyncAgentRuntime, DefinitionError, RegexGuardrail, tool
from perdure.testing import calls, says, scripted
from support.answers import Hesitant, of_type, read_until, shown

ANSWER = "The order left the warehouse on Monday. 📦"


@tool(effect="read")
def find() -> str:
    return "Found"


def recorded(events):
    return [(event.workflow_id, event.seq, event.type) for event in events if event.seq]


def test_text_arrives_while_the_model_still_writes(runtime):
    model = Hesitant("Half, ", "then the rest.")
    stream = runtime.stream(Agent("writer", model), "Hi")
    events = read_until(stream, lambda events: shown(events) == "Half, ")
    model.go.set()
    events += stream
    assert [event.type for event in events] == ["thinking", "text_delta", "text_delta", "message", "done"]
    assert shown(events) == events[-1].output == "Half, then the rest."


def test_a_run_that_did_not_ask_for_tokens_gives_none(runtime):
    agent = Agent("writer", scripted(ANSWER))
    for stream in (
        runtime.start(agent, "Hi").events(),
        runtime.start(agent, "Hi", stream=True).events(tokens=False),
    ):
        assert [event.type for event in stream] == ["thinking", "message", "done"]


def test_a_failed_attempt_is_reset(runtime, server):
    server.script = scripted(says("The order was lost").cut_after(2), ANSWER)
    events = list(runtime.stream(Agent("writer", "openai/m"), "Hi"))
    steps = [step for step, _ in itertools.groupby((event.type, event.attempt) for event in events[1:-1])]
    assert steps == [("text_delta", 1), ("reset", 2), ("text_delta", 2), ("message", 2)]
    assert shown(events) == events[-1].output == ANSWER


def test_another_process_sees_text_live_joins_late_and_is_told_of_a_lost_worker(processes, server):
    """The stalled attempt is far longer than the end that most heartbeats carry."""
    opening = " ".join(map(str, range(2_500)))
    server.script = scripted(says(opening + ".", piece_chars=len(opening)).stall_after(1), ANSWER)
    processes.write("far.py", "from perdure import Agent; writer = Agent('far_writer', 'openai/m')")
    worker = processes.worker("far", "writer")
    agent = Agent("far_writer", "openai/m")
    with AgentRuntime(worker=False) as client:
        handle = client.start(agent, "Hi", stream=True)
        early = handle.events()
        read_until(early, lambda events: shown(events) == opening)
        early.close()
        late = handle.events()
        events = read_until(late, lambda events: shown(events) == opening)
        worker.signal()
        with AgentRuntime(agent):
            events += late
    assert len(of_type(events, "reset")) == 1
    assert shown(events) == events[-1].output == ANSWER


def test_a_viewer_that_reconnects_during_a_turn_ends_with_the_right_text(runtime):
    """A message sent meanwhile moves the cursor past the start of the turn."""
    model = Hesitant("Half, ", "then the rest.")
    stream = runtime.stream(Agent("writer", model, max_turns=1), "Hi")
    events = read_until(stream, lambda events: shown(events) == "Half, ")
    stream.handle.send("Hurry")
    events += read_until(stream, lambda events: events[-1].type == "user_message")
    stream.close()
    again = stream.handle.events(after=events[-1].cursor)
    events += read_until(again, lambda events: events[-1].type == "text_delta")
    assert shown(events) == "Half, "
    model.go.set()
    events += again
    assert (shown(events), events[-1].status) == ("Half, then the rest.", "COMPLETED")


def test_every_cursor_of_a_tree_resumes_with_nothing_lost_or_repeated(runtime):
    left = Agent("left", scripted(says("Looking.") + calls("find"), "Left."), tools=[find])
    right = Agent("right", scripted("Right."), guardrails=[RegexGuardrail("wrong")])
    both = Agent("both", agents=[left, right], strategy="parallel")
    stream = runtime.stream(Agent("desk", scripted(calls("transfer_to_both"), ANSWER), agents=[both]), "Hi")
    events = list(stream)
    texts = {"left": "Left.", "right": "Right.", "desk": ANSWER}
    assert {(event.agent, event.depth) for event in of_type(events, "text_delta")} == {
        ("left", 2),
        ("right", 2),
        ("desk", 0),
    }
    for seen in range(len(events) + 1):
        whole = [*events[:seen], *stream.handle.events(after=events[seen - 1].cursor if seen else None)]
        assert sorted(recorded(whole)) == sorted(recorded(events))
        assert {agent: shown(whole, agent) for agent in texts} == texts
        assert of_type(whole, "done") == [whole[-1]]


def test_what_is_not_a_cursor_is_refused(runtime):
    handle = runtime.start(Agent("writer", scripted("OK")), "Hi")
    with pytest.raises(DefinitionError, match="not a cursor"):
        list(handle.events(after="yesterday"))


async def test_a_long_answer_reaches_many_viewers_and_adds_nothing_to_history(perdure_env):
    """One viewer stops reading until the run has ended."""
    text = "".join(f"{number:05}" for number in range(20_000))

    async def watch(stream):
        return shown([event async for event in stream])

    async with AsyncAgentRuntime(task_queue="many-viewers") as runtime:
        agent = Agent("long", scripted(says(text, piece_chars=5, piece_delay=1e-9)))
        watched = await runtime.start(agent, "Hi", stream=True)
        slow = watched.events()
        await anext(slow)
        assert set(await asyncio.gather(*(watch(watched.events()) for _ in range(49)))) == {text}
        assert await watch(slow) == text
        unwatched = await runtime.start(Agent("short", scripted("OK")), "Hi")
        await unwatched.wait()
        long, short = await watched.history(), await unwatched.history()
    assert len(long.histories[0].events) == len(short.histories[0].events)
    assert sum(map(len, long.payloads.values())) < 4 * len(text)
