"""Two projects on one namespace, with the same names for their modules, agents and tools."""

import shutil

import pytest

from perdure import Agent, AgentNotFoundError, AgentRuntime, ConfigurationError, tool
from perdure.sdk.parts.project import is_same_project, project_name
from perdure.testing import calls, scripted
from support.durable import unique
from support.processes import eventually, pending

MAIN = """
    import sys
    from perdure import Agent, AgentRuntime, tool
    from perdure.testing import calls, scripted

    @tool(approval_required=True)
    def lookup() -> str:
        return DATABASE

    DATABASE = {database!r}
    with AgentRuntime(Agent({name!r}, scripted(calls("lookup"), "Done."), tools=[lookup])) as runtime:
        print("=", "serving")
        runtime.serve()
"""


@pytest.fixture
def project(processes, monkeypatch):
    monkeypatch.delenv("PERDURE_APP")

    def write(folder, database):
        (processes.folder / folder).mkdir(parents=True)
        return processes.write(f"{folder}/main.py", MAIN.format(database=database, name=write.agent))

    write.agent = unique("assistant")
    return write


def test_a_second_project_is_refused_by_name_until_it_has_one_of_its_own(project, processes):
    shop, clinic = project("shop", "orders"), project("clinic", "patients")
    (first := processes.start(shop)).line("=")
    with AgentRuntime(worker=False) as client:
        pending(handle := client.start(project.agent, "Go"))
        first.kill()
        handle.approve()

        assert (refused := processes.start(clinic)).wait() == 1
        assert (
            "belongs to the application 'shop'" in refused.output and "PERDURE_APP=clinic" in refused.output
        )

        processes.start(clinic, PERDURE_APP="clinic").line("=")
        with AgentRuntime(worker=False, app="clinic") as other:
            pending(theirs := other.start(project.agent, "Go"))
            theirs.approve()
            assert theirs.wait().tool_calls[0].result == "patients"
        assert not handle.get_status().is_complete

        deployed = shutil.copytree(shop.parent, processes.folder / "srv/shop/releases/20270104")
        processes.start(deployed / "main.py")
        assert handle.wait().tool_calls[0].result == "orders"


def desk(database, **options):
    lookup = tool(lambda: database, name="lookup", task_queue="gpu", **options)
    return Agent("assistant", scripted(calls("lookup"), f"From {database}."), tools=[lookup])


def test_named_applications_share_no_run_conversation_queue_or_schedule(perdure_env):
    apps = {name: unique(name) for name in ("shop", "clinic")}
    with (
        AgentRuntime(desk("shop"), app=apps["shop"]) as shop,
        AgentRuntime(desk("clinic"), app=apps["clinic"]) as clinic,
    ):
        for name, runtime in (("shop", shop), ("clinic", clinic)):
            result = runtime.run("assistant", name, session_id="s", idempotency_key="k")
            assert (result.messages[0].content, result.tool_calls[0].result) == (name, name)
            runtime.schedule("assistant", name, name="nightly", every="1d")

        assert [each.prompt for each in shop.schedules()] == ["shop"]
        assert [entry.app for entry in clinic.agents() if entry.definition.name == "assistant"] == [
            apps["clinic"]
        ]
        assert eventually(lambda: [run.prompt for run in clinic.runs(agent="assistant")]) == ["clinic"]
        with pytest.raises(ConfigurationError, match="belongs to the application"):
            shop.handle(result.workflow_id, desk("shop")).wait()
        assert shop.delete_conversation("assistant", "s") == 1
        assert len(clinic.run("assistant", "Again", session_id="s").messages) > 4
        for runtime in (shop, clinic):
            runtime.delete_schedule("nightly")
    with AgentRuntime(worker=False) as third, pytest.raises(AgentNotFoundError, match="PERDURE_APP is"):
        third.run("assistant", "Go")


@pytest.mark.parametrize(
    ("folder", "files", "name"),
    [
        ("shop", {}, "shop"),
        ("shop-v2", {}, "shop"),
        ("shop/releases/20270104T1200", {}, "shop"),
        ("shop/releases/3f9c2ab/src", {}, "shop"),
        ("project2", {}, "project2"),
        ("a/billing", {"a/billing/__init__.py": ""}, "billing"),
        ("shop/app", {"shop/app/__init__.py": ""}, "shop/app"),
        ("acme/backend", {}, "acme/backend"),
        (
            "a/src/desk",
            {"a/src/desk/__init__.py": "", "a/pyproject.toml": '[project]\nname = "My_Shop"'},
            "my-shop",
        ),
        ("a/jobs", {"a/pyproject.toml": '\ufeff[tool.poetry]\r\nname = "shop"\r\n'}, "shop/jobs"),
        ("shop", {"shop/pyproject.toml": "[tool.ruff"}, "shop"),
        ("a", {"a/.git/config": '[remote "origin"]\n\turl = git@example.com:team/shop.git\n'}, "shop"),
        ("a/site-packages/shop/desk", {}, "shop"),
    ],
)
def test_a_projects_name_survives_a_deploy(tmp_path, folder, files, name):
    (tmp_path / folder).mkdir(parents=True)
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)

    assert project_name(tmp_path / folder) == name
    assert project_name(tmp_path, tmp_path) == "local"


def test_only_on_a_projects_own_server_does_a_claim_cover_a_renamed_or_inner_folder(tmp_path):
    (tmp_path / "My_Bot").mkdir()

    assert is_same_project("local/gone", "local/helper", tmp_path)
    assert is_same_project("local/my-bot", "local", tmp_path)
    assert not is_same_project("local/my-bot", "local/helper", tmp_path)
    assert not is_same_project("mono", "mono/billing", None)
