import json

import pytest
from typer.testing import CliRunner

from perdure.cli.main import app

APP = """
from perdure import Agent
from perdure.testing import scripted

model = scripted(lambda request: f"New code: {request.frame.system}")
digest = Agent("cli_digest", model, instructions="Sum up.")
"""


@pytest.fixture
def perdure(perdure_env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def invoke(*words, code=0, **options):
        result = CliRunner().invoke(app, list(words), **options)
        assert result.exit_code == code, (result.output, result.exception)
        return result

    return invoke


def test_fork_prints_the_new_answer_from_the_runs_workers_or_from_given_code(
    perdure, runtime, shop, tmp_path
):
    agent = shop.agent()
    run_id = runtime.run(agent, "Refund A7").workflow_id

    result = perdure("fork", run_id, "--instructions", "-", input="Be brief.\n")
    assert result.stdout == "Refunded.\n"
    assert f"forked from turn 3 of {run_id}" in result.stderr
    assert agent.model.requests[-1].frame.system == "Be brief."

    (tmp_path / "forked_app.py").write_text(APP)
    assert perdure("fork", run_id, "--turn", "2", "--agent", "forked_app.py").stdout == "New code: Sum up.\n"
    started = json.loads(perdure("fork", run_id, "--detach", "--json").stdout)
    assert runtime.handle(started["workflow_id"]).wait().output == "Refunded."
    assert shop.ran == ["find_order", "refund"]

    assert "from turn 1 to turn 3" in perdure("fork", run_id, "--turn", "9", code=2).stderr
    perdure("fork", "nobody-1", code=4)


def test_schedules_are_added_listed_paused_and_deleted(perdure, tmp_path):
    (tmp_path / "scheduled_app.py").write_text(APP)
    add = ("schedules", "add", "yearly", "scheduled_app.py", "What", "is", "new?", "--task-queue", "idle")

    result = perdure(*add, "--cron", "0 9 1 7 *", "--timezone", "Europe/Paris", "--max-cost", "0.5")
    assert "runs cli_digest at 0 9 1 7 * (Europe/Paris). Next: " in result.stdout
    assert "No worker polls" in result.stderr
    assert "It is paused." in perdure("schedules", "pause", "yearly").stdout
    perdure(*add, "--every", "500 weeks")
    [row] = [line for line in perdure("schedules", "list").stdout.splitlines() if line.startswith("yearly")]
    assert row.split() == ["yearly", "cli_digest", "every", "3500d", "paused", "0", "0", "-"]
    resumed = json.loads(perdure("schedules", "resume", "yearly", "--json").stdout)
    assert (resumed["prompt"], resumed["is_paused"]) == ("What is new?", False)

    perdure("schedules", "delete", "yearly")
    assert "yearly" not in perdure("schedules", "list", "--json").stdout
    perdure("schedules", "delete", "yearly", code=4)
    assert "written with a unit" in perdure(*add, "--every", "15", code=2).stderr
