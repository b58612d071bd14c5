"""A sender that would block a run or a conversation is refused before it writes anything."""

import pytest

from perdure import Agent, AgentRuntime, ConfigurationError, PerdureError, tool
from perdure.core import limits
from perdure.testing import calls, scripted
from support.durable import unique
from support.processes import pending

pytestmark = pytest.mark.usefixtures("perdure_env")

RIGHT, OTHER = f"right:{'a1' * 32}", f"other:{'b2' * 32}"


def payer():
    pay = tool(lambda: "Paid.", name="pay", approval_required=True)
    return Agent("payer", scripted(calls("pay"), "Done."), tools=[pay])


@pytest.mark.parametrize(
    ("workers", "strangers"),
    [
        (RIGHT, None),
        (RIGHT, OTHER),
        (RIGHT, f"right:{'c3' * 32}"),
        (RIGHT, f"{OTHER},{RIGHT}"),
        (None, OTHER),
    ],
    ids=["no key", "another key", "another key of that name", "rotated too early", "workers have none"],
)
def test_a_client_with_the_wrong_key_cannot_block_a_conversation(workers, strangers):
    agent, queue = Agent("chat", scripted(lambda request: str(len(request.messages)))), unique("keys")
    with AgentRuntime(agent, task_queue=queue, encryption_keys=workers) as runtime:
        assert runtime.run(agent, "One", session_id="begun").output == "1"
        for has_worker in (False, True):
            with AgentRuntime(worker=has_worker, task_queue=queue, encryption_keys=strangers) as stranger:
                for session in ("begun", "new"):
                    with pytest.raises(ConfigurationError, match="PERDURE_ENCRYPTION_KEYS"):
                        stranger.start(agent, "Mine", session_id=session)
        assert runtime.start(agent, "Two", session_id="begun").wait(20).output == "3"
        assert runtime.start(agent, "One", session_id="new").wait(20).output == "1"


def test_nor_one_whose_agent_is_not_served_by_name():
    agent, queue = Agent("chat", scripted(lambda request: str(len(request.messages)))), unique("keys")
    with AgentRuntime(task_queue=queue, encryption_keys=RIGHT) as runtime:
        runtime.run(agent, "One", session_id="s")
        with (
            AgentRuntime(worker=False, task_queue=queue, encryption_keys=OTHER) as stranger,
            pytest.raises(ConfigurationError, match=r"'right'.*Add that key"),
        ):
            stranger.start(agent, "Mine", session_id="s")
        assert runtime.start(agent, "Two", session_id="s").wait(20).output == "3"


def test_a_client_that_can_read_a_run_still_writes_nothing_that_its_workers_cannot():
    agent = payer()
    with AgentRuntime(agent, encryption_keys=RIGHT) as runtime:
        run = runtime.start(agent, "Go")
        pending(run)
        with AgentRuntime(worker=False, encryption_keys=f"{OTHER},{RIGHT}") as early:
            handle = early.handle(run.workflow_id)
            for request in (lambda: handle.send("Hello"), handle.approve, lambda: early.start("payer", "Go")):
                with pytest.raises(ConfigurationError, match="workers of 'payer' lack"):
                    request()
            handle.cancel("A reason that no worker could read.")
        assert run.wait(20).error == "The run was cancelled."


def refused_after(request, most):
    """How often a request succeeds before it is refused."""
    for count in range(most):
        try:
            request()
        except PerdureError as error:
            assert "too many" in str(error) and "worker" in str(error)
            return count
    raise AssertionError("It was never refused.")


@pytest.mark.parametrize(
    "limit", [40, pytest.param(None, marks=[pytest.mark.soak, pytest.mark.timeout(900)])]
)
def test_messages_and_pauses_leave_room_for_a_decision(monkeypatch, limit):
    monkeypatch.setattr(limits, "MAX_SIGNALS", limit := limit or limits.MAX_SIGNALS)
    agent = payer()
    with AgentRuntime(worker=False) as client:
        with AgentRuntime(agent):
            handle = client.start(agent, "Go")
            [asked] = pending(handle)
        handle.pause()
        assert refused_after(lambda: handle.send("Hello?"), 10_001) == limit - 1
        assert refused_after(handle.pause, 1) == 0
        assert refused_after(handle.resume, 10_001) == limit // 8
        handle.approve(asked.id)
        with AgentRuntime(agent):
            result = handle.wait()
    assert (result.output, len(result.messages)) == ("Done.", 4 + limit - 1)


def test_a_conversation_with_no_worker_keeps_room_for_its_runs_to_leave(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIGNALS", 3)
    agent = Agent("chat", scripted("Hello."))
    with AgentRuntime(worker=False) as client:
        assert refused_after(lambda: client.start(agent, "Hi", session_id="s"), 10) == 3
