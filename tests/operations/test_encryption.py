import base64
import secrets

import pytest

from perdure import Agent, AgentRuntime, PerdureError, tool
from perdure.testing import calls, fails, replay, rerun, says, scripted
from support.processes import eventually, pending
from support.replays import runs_replayed

pytestmark = pytest.mark.usefixtures("perdure_env")

PLACES = (
    *(
        "prompt",
        "instructions",
        "description",
        "context",
        "session",
        "argument",
        "edit",
        "approver",
        "reason",
    ),
    *("result", "bulk", "raised", "refusal", "answer", "message", "cancellation", "schedule", "fork"),
)


def marked(tag):
    return {place: f"{place}-{tag}-{secrets.token_hex(4)}" for place in PLACES}


def desk(marks):
    @tool(approval_required=True, description=marks["description"])
    def refund(note: str) -> str:
        return marks["result"]

    @tool(effect="read")
    def report() -> str:
        return marks["bulk"] * 3_000

    def broken() -> str:
        raise ValueError(marks["raised"])

    turns = calls("report") + calls("broken"), calls("refund", note=marks["argument"]), says(marks["answer"])
    support = Agent(
        "support", scripted(*turns), instructions=marks["instructions"], tools=[refund, report, broken]
    )
    refusal = scripted(fails(400, message=marks["refusal"]))
    return Agent(
        "desk", refusal, fallback_models=[scripted(calls("transfer_to_support"), "Bye")], agents=[support]
    )


def begin(runtime, agent, marks):
    run = runtime.start(
        agent, marks["prompt"], stream=True, session_id=marks["session"], context={"tenant": marks["context"]}
    )
    pending(run)
    return run


def finish(runtime, agent, run, marks):
    run.send(marks["message"])
    run.approve(args={"note": marks["edit"]}, by=marks["approver"], reason=marks["reason"])
    result = run.wait()
    fork = runtime.fork(run.workflow_id, prompt=marks["fork"])
    pending(fork)
    fork.cancel(marks["cancellation"])
    assert marks["cancellation"] in fork.wait().error
    runtime.schedule(agent, marks["schedule"], name="sealed", every="1w")
    runtime.delete_schedule("sealed")
    return result


def found_on_disk(home, marks):
    """In the database, its write-ahead log, the server's log and the payload files; base64 counts too."""
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())

    def spellings(mark):
        return [mark, *(base64.b64encode(b"x" * shift + mark)[4:-4] for shift in range(3))]

    return {
        place for place, mark in marks.items() if any(form in stored for form in spellings(mark.encode()))
    }


def test_nothing_is_left_in_clear_and_keys_rotate_under_an_open_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_HOME", str(tmp_path))
    for name in ("PAYLOAD_STORE", "ADDRESS", "NAMESPACE", "ENCRYPTION_KEYS"):  # It searches a server's files.
        monkeypatch.delenv(f"PERDURE_{name}", raising=False)
    old, new = (f"{name}:{secrets.token_hex(32)}" for name in ("old", "new"))
    plain, sealed = marked("plain"), marked("sealed")

    with AgentRuntime(drain_seconds=1) as runtime:
        agent = desk(plain)
        before = finish(runtime, agent, begin(runtime, agent, plain), plain)
    assert found_on_disk(tmp_path, plain) == set(PLACES), "The search must find what is not encrypted."

    agent = desk(sealed)
    with AgentRuntime(encryption_keys=old, drain_seconds=1) as runtime:
        run_id, forgotten = begin(runtime, agent, sealed).workflow_id, runtime.start(agent, sealed["prompt"])
        pending(forgotten)
        runtime.register(
            later := Agent("later", scripted(sealed["answer"])), Agent("retired", scripted("Bye"))
        )
    with AgentRuntime(agent, encryption_keys=f"{new},{old}", drain_seconds=1) as runtime:
        result = finish(runtime, agent, run := runtime.handle(run_id), sealed)
        assert result.tool_calls[0].result == sealed["bulk"] * 3_000
        assert runtime.handle(before.workflow_id).wait().tool_calls == before.tool_calls
        recording = run.history()
        latest = runtime.run(later, sealed["prompt"]).workflow_id
    assert found_on_disk(tmp_path, sealed) == set()

    assert runs_replayed(recording, encryption_keys=f"{new},{old}") == 2
    assert rerun(agent, recording, encryption_keys=f"{new},{old}").output == "Bye"
    with AgentRuntime(later, encryption_keys=new) as runtime:
        assert [entry.definition.name for entry in runtime.agents()] == ["desk", "later"]
        assert runtime.handle(latest).wait().output == sealed["answer"]
        with pytest.raises(PerdureError, match="'old'"):
            runtime.handle(run_id).wait()
        assert latest in eventually(lambda: [listed.workflow_id for listed in runtime.runs()])
        [asked] = pending(runtime.start(agent, sealed["prompt"]))
        assert eventually(runtime.approvals) == [asked]
    with AgentRuntime(worker=False) as runtime, pytest.raises(PerdureError, match="PERDURE_ENCRYPTION_KEYS"):
        runtime.handle(latest).wait()


def test_a_client_without_the_key_can_cancel_a_run_but_cannot_write_into_it(request):
    pay = tool(lambda: "Paid.", name="pay", approval_required=True)
    agent, key = Agent("locked", scripted(calls("pay"), "Done."), tools=[pay]), secrets.token_hex(32)
    with AgentRuntime(task_queue=request.node.name, encryption_keys=key) as runtime:
        for other in (None, secrets.token_hex(32)):
            run = runtime.start(agent, "Go")
            pending(run)
            with AgentRuntime(worker=False, encryption_keys=other) as stranger:
                with pytest.raises(PerdureError, match="Add that key"):
                    stranger.handle(run.workflow_id).send("Hello")
                stranger.handle(run.workflow_id).cancel("A private reason.")
            assert run.wait(20).error == "The run was cancelled."
            with pytest.raises(PerdureError, match=r"^This data is encrypted"):
                replay(run.history())
            run.delete()
