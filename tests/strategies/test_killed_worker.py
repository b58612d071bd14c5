"""One worker runs every shape and is killed with all of them half done. Another finishes them."""

import secrets
from collections import Counter

from perdure import AgentRuntime
from support.killed_shapes import AGENTS
from support.processes import Ledger, Processes, eventually, pending


def test_every_shape_resumes_and_repeats_only_the_call_that_was_in_flight(
    perdure_env, tmp_path, monkeypatch, subtests
):
    ledger, queue = Ledger(tmp_path / "ledger.jsonl"), f"killed-{secrets.token_hex(6)}"
    monkeypatch.setenv("SHAPES_LEDGER", str(ledger.path))
    monkeypatch.setenv("PERDURE_TOOL_TAKEOVER_SECONDS", "8")
    serve = f"import perdure, support.killed_shapes as m; perdure.AgentRuntime(task_queue={queue!r})"

    def done_by(shape):
        return Counter(what for run_id, what in ledger.entries if run_id == handles[shape].workflow_id)

    with Processes(tmp_path) as processes, AgentRuntime(worker=False, task_queue=queue) as client:
        worker = processes.start("-c", f"{serve}.serve(*m.AGENTS.values())")
        eventually(
            lambda: (
                {a.name for a in AGENTS.values()}
                <= {e.definition.name for e in client.agents() if e.queue == queue}
            )
        )
        handles = {shape: client.start(agent, "Go") for shape, agent in AGENTS.items()}
        handles["manual"].answer("member", pending(handles["manual"])[0].id)
        eventually(lambda: sum(what.startswith("hold") for _, what in ledger.entries) == len(AGENTS))
        next(event for event in handles["one_branch"].events() if event.type == "agent_done")

        worker.kill()
        (tmp_path / "go").touch()
        with AgentRuntime(*AGENTS.values(), task_queue=queue):
            results = {shape: handle.wait(100) for shape, handle in handles.items()}

    for shape, result in results.items():
        with subtests.test(shape):
            done = done_by(shape)
            [hold] = [what for what in done if what.startswith("hold")]
            assert done.pop(hold) == 2, "The call in flight runs again, with the same idempotency key."
            assert set(done.values()) <= {1} and ("pay" in done) == (shape != "custom")
            assert result.usage.requests == sum(" turn " in what for what in done)
            if shape == "rollback":
                assert [step.status for step in result.step_results] == [
                    "rolled_back",
                    "rolled_back",
                    "failed",
                ]
            else:
                assert result.is_success and "released" in result.output
