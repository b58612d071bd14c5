"""Finding, reading, steering, exporting and deleting runs."""

import json
import shutil

import pytest

from perdure import Agent, RunNotFoundError, tool
from perdure.cli.loader import load_target
from perdure.testing import calls, fails, scripted
from support.processes import eventually, pending

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold red]x[/] :smile: \u202e\rover"


@pytest.fixture
def waiting(runtime, shop, name):
    team = Agent(f"desk{name}", agents=[load_target("shop.py")], strategy="sequential")
    handle = runtime.start(team, "Refund 007")
    pending(handle)
    return handle


def test_runs_are_listed_and_filtered(cli, runtime, name):
    good = runtime.run(Agent(name, scripted("Fine.")), "First\nrequest")
    bad = runtime.run(Agent(name, scripted(fails(400))), "Second")

    def listed(*args):
        return cli("runs", "--agent", name, *args)

    eventually(
        lambda: [run["status"] for run in json.loads(listed("--json").stdout)] == ["FAILED", "COMPLETED"]
    )
    heading, newer, older = listed().stdout.splitlines()
    assert heading.split() == ["RUN", "STATUS", "STARTED", "REQUEST"]
    assert newer.startswith(f"{bad.workflow_id}  failed (bad_request)")
    assert older.endswith("First request")
    assert listed("--status", "completed", "--ids").stdout == f"{good.workflow_id}\n"
    assert listed("--search", "second", "--ids").stdout == f"{bad.workflow_id}\n"
    assert "Raise --limit" in listed("-n", 1).stderr
    assert "no status 'dnoe'" in cli("runs", "--status", "dnoe", code=2).stderr
    assert bad.workflow_id in cli("show").stdout
    assert "Status: failed (bad_request)" in cli("show", bad.workflow_id, "--follow", code=1).stdout


def test_show_tells_what_an_open_run_did_and_waits_for(cli, waiting, name):
    (approval,) = pending(waiting)
    text = cli("show", waiting.workflow_id).stdout
    steps = ["Request: Refund 007", f"hands work to {name}", "calls look_up(", "look_up gives", "calls pay("]
    places = [
        text.index(step) for step in (*steps, "Status: waiting, 30 tokens", f"perdure approve {approval.id}")
    ]
    assert places == sorted(places)
    shown = json.loads(cli("show", waiting.workflow_id, "--json").stdout)
    assert (shown["is_waiting"], shown["pending_approvals"][0]["id"]) == (True, approval.id)
    assert shown["events"][-1]["type"] == "waiting"

    waiting.approve()
    followed = cli("show", waiting.workflow_id, "--follow").stdout
    assert "Answer: Result: paid 500\nStatus: completed, 45 tokens" in followed
    assert "perdure approve" not in followed
    assert cli("show", waiting.workflow_id).stdout == followed
    last = cli("show", waiting.workflow_id, "--follow", "--json").stdout.splitlines()[-1]
    assert json.loads(last)["output"] == "Result: paid 500"


def test_a_long_result_is_shortened_unless_asked_for_in_full(cli, runtime, name):
    def read() -> str:
        """Read."""
        return "a" * 50_000 + "\n  end"

    run_id = runtime.run(Agent(name, scripted(calls("read"), "Done."), tools=[read]), "Go").workflow_id
    assert len(cli("show", run_id).stdout) < 1_000
    full = cli("show", run_id, "--full").stdout
    assert "a" * 50_000 + "\n" in full
    assert "|   end" in full


def test_text_from_models_tools_and_users_commands_no_terminal(cli, runtime, name):
    @tool(approval_required=True)
    def echo(text: str) -> str:
        """Echo."""
        return text + "\nStatus: forged"

    model = scripted(calls("echo", text=HOSTILE), HOSTILE + "\nStatus: forged")
    handle = runtime.start(Agent(name, model, tools=[echo]), HOSTILE, session_id=HOSTILE)
    run_id = pending(handle)[0].run_id
    outputs = [cli("approvals", run_id), cli("show", run_id), cli("approve", run_id, "--by", HOSTILE)]
    outputs += [cli("show", run_id, "-f"), cli("show", run_id, "--full"), cli("show", HOSTILE, code=4)]
    outputs += [eventually(lambda: (listed := cli("runs", "--agent", name)).stdout and listed)]
    for result in (*outputs, as_json := cli("show", run_id, "--json")):
        assert "[bold red]x[/] :smile:" in result.output
        assert result.output.replace("\n", "").isprintable()
        assert "\nStatus: forged" not in result.output
    assert json.loads(as_json.stdout)["output"] == HOSTILE + "\nStatus: forged"


def test_a_run_is_paused_given_a_message_and_resumed(cli, runtime, shop, ledger):
    handle = runtime.start(load_target("shop.py"), "Refund 007")
    run_id = pending(handle)[0].run_id
    cli("pause", run_id)
    eventually(lambda: handle.get_status().status == "PAUSED")
    cli("approve", run_id)
    cli("send", run_id, "Be", "brief.", "--attach", "shop.py")
    assert "Status: paused" in cli("show", run_id).stdout
    assert ledger.entries == []
    cli("resume", run_id)
    assert handle.wait().output == "Result: Be brief."
    assert handle.wait().messages[-2].attachments[0].name == "shop.py"
    assert "has ended" in cli("send", run_id, "Late", code=5).stderr


def test_cancel_reaches_every_run_that_exists(cli, waiting, ledger):
    result = cli("cancel", "nothing", waiting.workflow_id, "--reason", "Duplicate.", code=4)
    assert "There is no run 'nothing'" in result.stderr
    assert (waiting.wait().status, ledger.entries) == ("CANCELLED", [])
    assert "already ended" in cli("cancel", waiting.workflow_id).stdout


def test_only_an_ended_run_is_deleted(cli, waiting):
    assert "Cancel it first" in cli("delete", waiting.workflow_id, code=5).stderr
    waiting.approve()
    waiting.wait()
    assert "and 1 sub-agent run." in cli("delete", waiting.workflow_id).stdout

    def is_gone():
        try:
            waiting.get_status()
        except RunNotFoundError:
            return True

    eventually(is_gone)


def test_a_history_replays_by_id_and_from_files_with_no_server(cli, waiting, folder, monkeypatch):
    waiting.approve()
    run_id = waiting.wait().workflow_id
    assert cli("replay", run_id).stdout == f"ok      {run_id}\n"
    cli("export", run_id, "-o", "saved/good.json")
    exported = cli("export", run_id).stdout
    assert json.loads(exported)["workflow_id"] == run_id
    (folder / "saved/changed.json").write_text(exported.replace("perdure.model", "perdure.other"))

    monkeypatch.delenv("PERDURE_HOME")
    results = json.loads(cli("replay", "saved", "--json", code=1).stdout)
    assert [(each["source"], each["ok"]) for each in results] == [
        ("saved/changed.json", False),
        ("saved/good.json", True),
    ]
    assert not (folder / ".perdure").exists()
    shutil.copy(folder / "shop.py", folder / "other.json")
    assert "not a run's history" in cli("replay", "other.json", code=2).stderr
    assert "none.json" in cli("replay", "none.json", code=2).stderr


@pytest.mark.parametrize("command", ["runs", "approvals", "agents"])
def test_looking_in_an_unused_folder_creates_nothing(cli, folder, command):
    result = cli(command, "--json")
    assert (result.stdout, "no .perdure" in result.stderr) == ("[]\n", True)
    assert "no .perdure" in cli("show", "any", code=4).stderr
    assert "no module 'desk'" in cli("run", "desk", "Hello", code=4).stderr
    assert not (folder / ".perdure").exists()
