"""Whatever is killed, the run goes on. `python chaos recovery` measures how soon."""

import os
import signal
import time

import pytest

from perdure import Agent, AgentRuntime, AsyncAgentRuntime, mcp_tool, tool
from perdure.sdk.client.internals import connection_of
from perdure.testing import calls, replay, scripted
from perdure.worker.embedded.lease import running_server
from support.crash_desk import desk, remote, team
from support.durable import Gate, recorded, unique
from support.mcp_desk import HttpDesk
from support.processes import eventually, pending


@pytest.fixture
def steps(ledger, monkeypatch):
    """The ledger's entries for a job, or one field of them."""
    monkeypatch.setenv("LEDGER", str(ledger.path))
    monkeypatch.setenv("PERDURE_TOOL_TAKEOVER_SECONDS", "8")
    return lambda job, field="step": [entry[field] for entry in ledger.entries if entry["job"] == job]


def test_after_kill_9_only_the_step_in_flight_is_affected(processes, steps, tmp_path):
    queue = unique("crash")
    doomed = processes.worker("support.crash_desk", "team", task_queue=queue, HOLD=str(tmp_path / "never"))
    jobs = {
        "stream: look": "turn 1",
        "a: look read": "read",
        "b: look write write": "write",
        "c: look once": "once",
        "d: gated": "gated",
        "e: look gated": "turn 1",
    }
    with AgentRuntime(worker=False, task_queue=queue) as client:
        runs = {job: client.start(team if job[0] == "b" else desk, job, stream=True) for job in jobs}
        runs["d: gated"].approve(pending(runs["d: gated"])[0].id)
        waiting = pending(runs["e: look gated"])[0]
        eventually(lambda: all(step in steps(job) for job, step in jobs.items()))
        doomed.kill()
        runs["e: look gated"].approve(waiting.id)
        before = {job: len(steps(job)) for job in jobs}
        with AgentRuntime(team, task_queue=queue):
            results = {job: run.wait() for job, run in runs.items()}

    answers = {job: result.output for job, result in results.items()}
    assert [(each.usage.requests, each.usage.lost_requests) for each in results.values()][:2] == [
        (3, 1),
        (3, 0),
    ]
    assert {job: steps(job)[before[job] :] for job in jobs} == {
        "stream: look": ["turn 1"],
        "a: look read": ["read", "turn 2"],
        "b: look write write": ["write", "turn 2", "write", "turn 3"],
        "c: look once": ["turn 2"],
        "d: gated": ["turn 1"],
        "e: look gated": ["gated", "turn 2"],
    }
    first, again, later = filter(None, steps("b: look write write", "key"))
    assert first == again != later
    assert answers["stream: look"] == "looked"
    assert answers["b: look write write"] == "looked, write done, write done"
    assert answers["c: look once"].startswith("looked, Outcome unknown: its worker was lost")
    assert answers["d: gated"].startswith("Outcome unknown")


def test_sigterm_hands_a_model_stream_over_and_drains_tools(processes, steps, tmp_path):
    queue, release = unique("drain"), tmp_path / "release"
    leaving = processes.worker("support.crash_desk", "desk", task_queue=queue, HOLD=str(release))
    with AgentRuntime(worker=False, task_queue=queue) as client:
        talking, paying = (client.start(desk, job, stream=True) for job in ("stream: look", "pay: once"))
        events = talking.events()
        next(event for event in events if event.type == "text_delta")
        eventually(lambda: "once" in steps("pay: once"))
        with AgentRuntime(desk, task_queue=queue):
            leaving.signal()
            assert talking.wait().output == "looked"
            assert leaving.popen.poll() is None
            release.touch()
            assert (paying.wait().output, leaving.wait()) == ("once done", 0)

        assert "reset" in [event.type for event in events]
        # The turn was handed back, and did not have to time out.
        handed = recorded(talking.history(), "activity_task_started")[-1].last_failure
        assert handed.application_failure_info.type == "declined"
    assert steps("pay: once") == ["turn 0", "once", "turn 1"]
    assert steps("pay: once", "pid")[-1] == os.getpid()


def test_a_call_that_reached_a_frozen_worker_is_not_begun_after_it_was_given_up(processes, steps):
    sleeper = processes.worker("support.crash_desk", "remote", task_queue=unique("unused"))
    queue = unique("frozen")
    with AgentRuntime(worker=False, task_queue=queue) as client, AgentRuntime(task_queue=queue) as runtime:
        runtime.register(remote, only_queues=[queue])
        assert client.run(remote, "before: far").output == "far done"
        sleeper.signal(signal.SIGSTOP)
        assert client.run(remote, "during: far").output.startswith("Outcome unknown")
        sleeper.signal(signal.SIGCONT)
        assert client.run(remote, "after: far").output == "far done"
    sleeper.signal()
    sleeper.wait()

    assert steps("during: far") == ["turn 0", "turn 1"]


def test_a_killed_program_finds_its_run_again_by_its_key(processes, steps, tmp_path):
    """The program is the waiting client and the only worker."""
    queue, job = unique("program"), "a: look write"
    program = processes.write(
        "program.py",
        f"""
        from perdure import AgentRuntime
        from support.crash_desk import desk
        AgentRuntime(task_queue={queue!r}).run(desk, {job!r}, idempotency_key={queue!r}, session_id={queue!r})
        """,
    )
    first = processes.start(program, HOLD=str(tmp_path / "never"))
    eventually(lambda: "write" in steps(job))
    first.kill()
    with AgentRuntime(task_queue=queue) as runtime:
        result = runtime.run(desk, job, idempotency_key=queue, session_id=queue)
        following = runtime.run(desk, "And now?", session_id=queue)

    assert result.output == "looked, write done"
    assert steps(job)[:6] == ["turn 0", "look", "turn 1", "write", "write", "turn 2"]
    assert following.messages[:-2] == result.messages


def test_killing_the_server_loses_no_result_approval_or_event(perdure_env, steps, tmp_path):
    gate = Gate()

    @tool
    async def ship() -> str:
        await gate.hold()
        return "shipped"

    with AgentRuntime(home=tmp_path / "home") as runtime:
        working = runtime.start(Agent("desk", scripted(calls("ship"), "done"), tools=[ship]), "Go")
        waiting = runtime.start(desk, job := "a: write gated")
        events = waiting.events()
        seen = [next(events)]
        approval = pending(waiting)[0]
        gate.wait()
        os.kill(running_server(connection_of(runtime).settings).pid, signal.SIGKILL)
        gate.open()

        assert working.wait().tool_calls[0].result == "shipped"
        waiting.approve(approval.id)
        seen += events

    assert seen[-1].output == "write done, gated done"
    assert [event.seq for event in seen] == list(range(1, len(seen) + 1))
    assert steps(job) == ["turn 0", "write", "turn 1", "gated", "turn 2"]


@pytest.mark.soak
def test_a_worker_whose_tools_block_and_burn_the_cpu_loses_nothing(runtime):
    ran = []

    @tool(effect="once")
    def crunch(burn: bool) -> str:
        ran.append(burn)
        until = time.monotonic() + 15
        while time.monotonic() < until:
            sum(range(1000)) if burn else time.sleep(1)
        return "crunched"

    model = scripted(lambda request: calls("crunch", burn=request.messages[0].content == "burn"), "done")
    busy = [runtime.start(Agent("busy", model, tools=[crunch]), job) for job in ["sleep"] + ["burn"] * 8]
    eventually(lambda: len(ran) == 9)

    assert runtime.run(Agent("quick", scripted("done")), "Go").output == "done"
    assert [handle.wait().tool_calls[0].result for handle in busy] == ["crunched"] * 9
    assert len(ran) == 9


async def test_a_warm_workers_run_replays_on_a_fresh_one(perdure_env):
    server = await HttpDesk().start()
    agent = Agent(
        "warm", scripted(calls("create_ticket", title="Late"), "done"), tools=[mcp_tool(server.url)]
    )
    try:
        async with AsyncAgentRuntime(task_queue=unique("warm")) as runtime:
            results = [await runtime.run(agent, "Go") for _ in range(2)]
            cold, warm = [await runtime.handle(result.workflow_id).history() for result in results]
    finally:
        await server.stop()

    assert [result.tool_calls[0].is_error for result in results] == [False, False]
    assert (replay(cold), replay(warm), server.count("tools/call")) == (1, 1, 2)
