"""Help, `perdure plan` and `perdure doctor`."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

from perdure import Agent, AgentRuntime
from perdure.cli.exits import ExitCode
from perdure.testing import fails, scripted
from support.processes import eventually

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()


def findings(result):
    return [(each["check"], each["result"], each["detail"]) for each in json.loads(result.stdout)]


def test_help_loads_nothing_slow():
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import perdure.cli.__main__"
    said = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    loaded = {name.partition(".")[0] for name in said.stdout.splitlines()[-1].split()}
    assert not loaded & {"temporalio", "pydantic", "openai", "rich", "asyncio", "fastapi", "yaml"}


def test_every_command_has_help_and_the_manual_has_every_command_and_exit_code(cli):
    commands = re.findall(r"(?m)^  ([a-z]+)  +[A-Z]", cli("--help").stdout)
    assert {"demo", "gateway", "fork", "schedules", "doctor"} <= set(commands)
    for command in commands:
        assert cli(command, "-h").stdout.startswith("Usage:")
        assert f"`perdure {command}" in MANUAL
    assert all(f"| {code.value} |" in MANUAL for code in ExitCode)
    assert "Did you mean" in cli("aprove", code=2).stderr
    assert cli("--version").stdout.startswith("perdure 0.")


def test_a_plan_needs_no_server_and_no_key(cli, write, shop, folder):
    write(
        "desk.yaml", "name: desk\nmodel: openai/gpt-4o\nagents: [{name: till, model: openai/x, tools: pay}]"
    )
    assert json.loads(cli("plan", "desk.yaml", "--tools", "shop").stdout)["name"] == "desk"
    chart = cli("plan", "desk.yaml", "--tools", "shop", "--format", "mermaid").stdout
    assert chart.startswith("flowchart")
    assert all(part in chart for part in ("desk", "till", "pay"))
    assert "desk.yaml: Agent 'till': `tools` names 'pay'" in cli("plan", "desk.yaml", code=2).stderr
    assert not (folder / ".perdure").exists()


def test_doctor_passes_in_a_new_folder_and_leaves_nothing(cli, folder):
    assert "ok    temporal    The embedded Server" in cli("doctor").stdout
    assert [path.name for path in folder.iterdir()] == [".git"]


def test_doctor_reports_each_fault_and_no_secret(cli, write, perdure_env, monkeypatch):
    write(".env", "PERDURE_ENCRYPTON_KEYS=sk-secret-value\nAGENT_LLM_MODEL=openai/gpt-4o")
    monkeypatch.setenv("PERDURE_PAYLOAD_STORE", str(write("file", "") / "store"))
    result = cli("doctor", "--json", code=1)
    problems = {check: detail for check, verdict, detail in findings(result) if verdict != "ok"}
    assert "Did you mean PERDURE_ENCRYPTION_KEYS?" in problems["settings"]
    assert "PERDURE_PAYLOAD_STORE" in problems["store"]
    assert "OPENAI_API_KEY" in problems["model"]
    assert "sk-secret" not in result.output


def test_doctor_calls_a_model_only_when_asked(cli, write, perdure_env, model_server):
    write("a.yaml", "name: a\nmodel: openai/gpt-4o")
    cli("doctor", "a.yaml")
    assert model_server.received == []
    assert "openai/gpt-4o answers." in cli("doctor", "a.yaml", "--call-model").stdout
    model_server.script = scripted(fails(401, message="Revoked."))
    assert "Revoked." in cli("doctor", "a.yaml", "--call-model", code=1).stdout


def test_doctor_finds_runs_that_have_no_worker(cli, perdure_env, name):
    with AgentRuntime(worker=False) as client:
        handle = client.start(Agent(name, "openai/gpt-4o"), "Hello")
        eventually(lambda: f"perdure-{name} has 1 open run and no worker" in cli("doctor").stdout)
        handle.cancel()


def test_an_unreachable_temporal_is_one_line(cli, monkeypatch):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{held.getsockname()[1]}")
        (line,) = cli("runs", code=3).output.splitlines()
        assert "connection was refused" in line
        assert ("temporal", "fail", line.removeprefix("Error: ")) in findings(cli("doctor", "--json", code=1))
