"""Listing and deciding approvals."""

import json

import pytest

from perdure import Agent, AgentRuntime, ask_person, tool
from perdure.cli.loader import load_target
from perdure.testing import calls, scripted
from support.processes import eventually, pending


@pytest.fixture
def waiting(runtime, shop):
    handle = runtime.start(load_target("shop.py"), "Refund 007")
    yield handle, pending(handle)[0]
    handle.cancel()


def test_a_sub_agents_call_is_listed_and_approved_with_no_worker_up(cli, perdure_env, shop, name, ledger):
    desk = Agent(f"desk{name}", agents=[load_target("shop.py")], strategy="sequential")
    with AgentRuntime() as first:
        run_id = (handle := first.start(desk, "Refund 007")).workflow_id
        pending(handle)

    (listed,) = eventually(
        lambda: [a for a in json.loads(cli("approvals", "--json").stdout) if a["workflow_id"] == run_id]
    )
    assert (listed["tool_name"], listed["args"], listed["agent"]) == (
        "pay",
        {"order": "007", "cents": 500},
        name,
    )
    assert 'order = "007"' in cli("approvals", run_id).stdout
    cli("approve", listed["id"], "--by", "ana", "--reason", "Checked the photo.")
    assert "already approved by ana" in cli("reject", listed["id"], code=5).stderr
    assert cli("approvals", run_id, "--json").stdout == "[]\n"
    assert ledger.entries == []

    with AgentRuntime() as second:
        assert second.handle(run_id, desk).wait().is_success
    assert ledger.entries == [["007", 500]]
    assert "pay approved by ana: Checked the photo." in cli("show", run_id).stdout


@pytest.mark.parametrize(
    ("edit", "ran"),
    [
        (["--set", "cents=250"], ["007", 250]),
        (["--set", "order=008"], ["008", 500]),
        (["--args", '{"order": "9", "cents": 1}'], ["9", 1]),
    ],
)
def test_edited_arguments_are_the_ones_that_run(cli, waiting, ledger, edit, ran):
    handle, _ = waiting
    said = json.loads(cli("approve", handle.workflow_id, *edit, "--json").stdout)
    handle.wait()
    assert ledger.entries == [ran] == [list(said["args"].values())]


def test_a_wrong_edit_or_command_leaves_the_approval_pending(cli, waiting, ledger):
    handle, approval = waiting
    assert "JSON object" in cli("approve", approval.id, "--args", "null", code=2).stderr
    for edit, complaint in [
        (["--set", "cents=2,50"], "cannot be read as JSON"),
        (["--set", "cents=249.99999999999999999"], "would become 250.0"),
        (["--set", "cents=1", "--set", "cents=900"], "two values"),
        (["--args", '{"order": "007", "cents": 1, "cents": 900}'], "appears twice"),
    ]:
        assert complaint in cli("approve", approval.id, *edit, code=2).stderr
    assert "cent" in cli("approve", approval.id, "--set", "cent=250", code=5).stderr
    assert "cents" in cli("approve", approval.id, "--set", "cents=2.5", code=5).stderr
    assert "not a question" in cli("answer", approval.id, "no", code=5).stderr
    assert "not pending" in cli("approve", f"{handle.workflow_id}~0000", code=5).stderr
    assert "no run" in cli("approve", "nothing", code=4).stderr
    assert (pending(handle), ledger.entries) == ([approval], [])


@pytest.mark.parametrize("reason", [["Too late."], ["--reason", "Too late."]])
def test_the_model_reads_why_it_was_rejected(cli, waiting, ledger, reason):
    handle, approval = waiting
    cli("reject", approval.id, *reason, "--by", "ana")
    assert "Not approved by ana. Too late." in handle.wait().output
    assert ledger.entries == []


def test_a_run_id_does_not_choose_among_several(cli, runtime, name):
    @tool(approval_required=True)
    def pay(note: str) -> str:
        """Pay."""

    long = "x" * 5000 + "\u200b\nend"
    model = scripted(calls("pay", note=long) + calls("pay", note="b"), "Done.")
    handle = runtime.start(Agent(name, model, tools=[pay]), "Go")
    ids = [approval.id for approval in pending(handle, 2)]
    refusal = cli("approve", handle.workflow_id, code=5).stderr
    assert all(each in refusal for each in ids)
    assert f'note = "{"x" * 5000}\\u200b\\nend"' in cli("approvals", handle.workflow_id).stdout
    handle.cancel()


def test_a_question_is_answered_and_not_approved(cli, runtime, name):
    model = scripted(
        calls("ask_person", question="Which size?", options=["S", "M"]), lambda r: r.messages[-1].content
    )
    handle = runtime.start(Agent(name, model, tools=[ask_person()]), "Go")
    (question,) = pending(handle)
    assert "Which size?\n    options: S, M" in cli("approvals", handle.workflow_id).stdout
    assert "perdure answer" in cli("approve", question.id, code=5).stderr
    cli("answer", question.id, "M,", "please")
    assert handle.wait().output == "M, please"
