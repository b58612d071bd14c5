"""A `session_id` joins runs into one conversation, in which they speak in order."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from perdure import Agent, AgentRuntime, PerdureError, RunNotFoundError, tool
from perdure.sdk.client import start
from perdure.sdk.client.internals import run_on
from perdure.testing import calls, scripted
from support.durable import client_of, is_paired, unique
from support.processes import eventually, pending


@tool(approval_required=True)
def refund() -> str:
    return "refunded"


@tool
def export() -> str:
    return "e" * 50_000


def reply(request):
    """Call the tool that the user names, else say all that the user has said."""
    if (last := request.messages[-1]).role == "user" and last.content in ("refund", "export"):
        return calls(last.content)
    return " ".join(message.content for message in request.messages if message.role == "user")


@pytest.fixture
def chat():
    return Agent(unique("chat"), scripted(reply), tools=[refund, export])


def is_gone(runtime, workflow_id):
    try:
        runtime.handle(workflow_id).get_status()
    except RunNotFoundError:
        return True


def forget(runtime, workflow_id):
    """Delete a run, as retention does."""
    runtime.handle(workflow_id).delete()
    eventually(lambda: is_gone(runtime, workflow_id))


def test_each_run_reads_its_own_conversation_and_no_other(runtime, chat):
    runtime.run(chat, "a", session_id="one")
    second = runtime.run(chat, "b", session_id="one")

    assert [message.content for message in second.messages] == ["a", "a", "b", "a b"]
    assert (second.turns, second.usage.requests) == (1, 1)
    assert runtime.run(chat, "c", session_id="two").output == "c"
    assert runtime.run(chat, "d", session_id="one", context={"tenant": "other"}).output == "d"
    assert runtime.run(chat, "e").output == "e"


def test_messages_are_taken_in_the_order_they_were_started(runtime, chat):
    handles = [runtime.start(chat, str(n), session_id="s") for n in range(6)]

    assert [handle.wait().output for handle in handles] == ["0 1 2 3 4 5"[: 2 * n + 1] for n in range(6)]


@pytest.mark.parametrize("count", [8, pytest.param(300, marks=pytest.mark.soak)])
def test_concurrent_messages_are_each_taken_once(runtime, chat, count):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: runtime.run(chat, str(n), session_id="s"), range(count))
        heard = sorted((result.output.split() for result in results), key=len)

    assert sorted(map(int, heard[-1])) == list(range(count))
    assert heard == [heard[-1][: n + 1] for n in range(count)]


def test_a_conversation_outlives_its_runs_and_its_worker(perdure_env, chat):
    with AgentRuntime() as runtime:
        forget(runtime, runtime.run(chat, "export", session_id="s").workflow_id)
    with AgentRuntime() as runtime:
        result = runtime.run(chat, "again", session_id="s")

    assert (result.output, result.tool_calls) == ("export again", [])
    assert result.messages[2].content == chat.model.requests[-1].messages[2].content == "e" * 50_000


def test_a_large_summary_outlives_the_run_that_made_it(perdure_env):
    model = scripted(lambda request: "s" * 40_000 if request.agent == "compaction" else "OK")
    agent = Agent(unique("chat"), model, context_tokens=1)
    with AgentRuntime() as runtime:
        for result in [runtime.run(agent, text, session_id="s") for text in "ab"]:
            runtime.handle(result.workflow_id).delete()
    with AgentRuntime() as runtime:
        runtime.run(Agent(agent.name, model), "c", session_id="s")

    assert model.requests[-1].messages[0].content.endswith("s" * 40_000)


def test_a_conversation_follows_its_runs_to_another_task_queue(perdure_env, chat):
    with AgentRuntime(task_queue=unique("old")) as runtime:
        runtime.run(chat, "a", session_id="s")
    with AgentRuntime(task_queue=unique("new")) as runtime:
        handles = [runtime.start(chat, text, session_id="s") for text in "bc"]

        assert [handle.wait().output for handle in handles] == ["a b", "a b c"]


def test_a_run_waits_behind_an_approval_says_so_and_can_be_cancelled(runtime, chat):
    first, second, third = (runtime.start(chat, text, session_id="s") for text in ("refund", "b", "c"))
    pending(first)
    eventually(lambda: "its turn in conversation" in second.get_status().waiting_for)
    second.cancel()
    assert second.wait().status == "CANCELLED"

    first.approve()
    assert third.wait().output == "refund c"


def test_a_cancelled_turn_stays_in_the_conversation_with_a_result_for_its_call(runtime, chat):
    first = runtime.start(chat, "refund", session_id="s")
    pending(first)
    first.send("late")
    first.cancel()
    result = runtime.run(chat, "b", session_id="s")

    assert result.output == "refund late b"
    assert is_paired(result.messages) and result.messages[2].content.startswith("Not run")


def test_a_terminated_run_does_not_block_the_conversation(runtime, chat):
    runtime.run(chat, "a", session_id="s")
    stuck = runtime.start(chat, "refund", session_id="s")
    pending(stuck)
    run_on(runtime, client_of(runtime).get_workflow_handle(stuck.workflow_id).terminate())

    assert runtime.run(chat, "b", session_id="s").output == "a b"


def test_a_run_joins_by_itself_if_its_client_dies_first(runtime, chat, monkeypatch):
    async def never(*_): ...

    runtime.run(chat, "a", session_id="s")
    monkeypatch.setattr(start, "enqueue", never)

    assert runtime.run(chat, "b", session_id="s").output == "a b"


def test_a_repeated_key_adds_nothing_until_its_run_is_deleted(runtime, chat):
    first, again = (runtime.run(chat, "a", session_id="s", idempotency_key="k") for _ in range(2))
    assert (again.workflow_id, again.output) == (first.workflow_id, "a")

    forget(runtime, first.workflow_id)
    assert runtime.run(chat, "b", session_id="s", idempotency_key="k").output == "a b"


@pytest.mark.parametrize("strategy", ["router", "sequential", "parallel"])
def test_a_teams_members_read_the_conversation(runtime, chat, strategy):
    choice = {"router": lambda text: chat.name} if strategy == "router" else {}
    team = Agent(unique("team"), agents=[chat], strategy=strategy, **choice)
    runtime.run(team, "a", session_id="s")
    runtime.run(team, "b", session_id="s")

    asked = [message.content for message in chat.model.requests[-1].messages]
    assert (asked[0], len(asked), asked[2]) == ("a", 3, "b")


def test_deleting_a_conversation_removes_its_runs_and_files_and_no_others(runtime, chat, perdure_env):
    def files():
        return set(Path(perdure_env["PERDURE_PAYLOAD_STORE"]).glob(f"{chat.name}*/*"))

    runtime.run(chat, "kept", session_id="s", context={"tenant": "other"})
    kept = files()
    first = runtime.run(chat, "export", session_id="s")
    waiting = runtime.start(chat, "refund", session_id="s")
    with pytest.raises(PerdureError, match=f"{waiting.workflow_id} of the conversation has not ended"):
        runtime.delete_conversation(chat, "s")
    waiting.cancel()
    waiting.wait()

    assert runtime.delete_conversation(chat, "s") == 2
    assert files() == kept
    assert runtime.run(chat, "anew", session_id="s").output == "anew"
    assert runtime.run(chat, "b", session_id="s", context={"tenant": "other"}).output == "kept b"
    assert runtime.delete_conversation(chat, "never") == 0
    eventually(lambda: is_gone(runtime, first.workflow_id))
