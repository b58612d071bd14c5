"""`perdure demo`, with real workers and a real kill."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from perdure.testing import calls, fails, scripted
from support.processes import eventually


def test_with_no_set_up_and_no_input_the_refund_is_paid_once(cli, write):
    write("typer.py", "raise SystemExit('The demo imported a file from the current folder.')")
    command = ["sh", "-c", 'exec "$0" -P -m perdure.cli demo <&-', sys.executable]
    demo = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    story = [
        "scripted",
        "hands work to billing",
        "find_order gives",
        "waits for approval",
        "kill -9",
        "Worker 2",
    ]
    places = [demo.stdout.index(part) for part in (*story, "exactly once")]
    assert places == sorted(places)
    assert re.findall(r"\w+ ran in .*", demo.stdout) == [
        "find_order ran in worker 1",
        "refund ran in worker 2",
    ]
    assert "\x1b" not in demo.stdout
    for pid in re.findall(r"is process (\d+)", demo.stdout):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)

    assert "refund approved by demo" in cli(*re.search(r"perdure (show \S+)", demo.stdout)[1].split()).stdout
    assert cli("agents", "--json").stdout == "[]\n"


def test_on_a_terminal_it_asks_and_a_rejection_pays_nothing(terminal):
    screen = terminal("demo")
    screen.expect("Worker 1 is dead")
    screen.expect("Approve? [y/n]")
    screen.type("n\n")
    screen.expect("Why not?")
    screen.type("\n")
    assert screen.wait() == 0, screen.text
    assert "nothing was paid" in screen.text
    assert "refund ran" not in screen.text


def test_ctrl_c_with_no_worker_up_leaves_no_open_run(terminal, runtime):
    screen = terminal("demo")
    screen.expect("Approve? [y/n]")
    (run,) = eventually(lambda: runtime.runs(agent="demo_desk", status="waiting"))
    screen.type("\x03")
    assert screen.wait() == 130, screen.text
    assert runtime.handle(run.workflow_id).get_status().status == "CANCELLED"


def test_a_worker_that_dies_by_itself_ends_the_demo(cli, perdure_env, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    assert "worker ended by itself" in cli("demo", code=3).stderr


def test_it_uses_the_default_model_and_refunds_once_however_often_that_asks(
    cli, perdure_env, model_server, monkeypatch
):
    def reply(request):
        is_desk, turns = "support desk" in request.frame.system, len(model_server.requests)
        if is_desk:
            return calls("transfer_to_billing") if turns == 1 else "Over HTTP."
        return calls("refund", order_id="A7", cents=4200) if turns < 4 else "Done."

    model_server.script = scripted(reply)
    monkeypatch.setenv("AGENT_LLM_MODEL", "openai/gpt-4o")
    told = cli("demo").stdout
    assert "The model is openai/gpt-4o" in told
    assert ("Over HTTP." in told, "refund rejected" in told, told.count("refund ran")) == (True, True, 1)


def test_a_model_that_fails_ends_the_demo_with_its_error(cli, perdure_env, model_server, monkeypatch):
    model_server.script = scripted(fails(401, message="No such key."))
    monkeypatch.setenv("AGENT_LLM_MODEL", "openai/gpt-4o")
    assert "No such key." in cli("demo", code=1).stderr


def test_a_model_without_its_key_is_refused_at_once(cli, folder, monkeypatch):
    monkeypatch.setenv("AGENT_LLM_MODEL", "openai/gpt-4o")
    (line,) = cli("demo", code=3).output.splitlines()
    assert "OPENAI_API_KEY" in line
    assert not (folder / ".perdure").exists()
