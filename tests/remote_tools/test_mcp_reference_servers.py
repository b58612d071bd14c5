"""The protocol's own reference servers, unmodified, as an agent uses them.

Each is pointed only at a temporary folder, and is offered without any tool that reaches another host.
"""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

from perdure import Agent, mcp_tool
from perdure.testing import calls, scripted
from support.durable import results_in
from support.processes import pending

NPM_VERSION, PYPI_VERSION = "2026.8.31", "2026.10.19"
PNG = b"\x89PNG\r\n\x1a\n" + random.Random(2).randbytes(60_000)
NOTE = "The tide turns at four, and the sluice must be shut by then.\n"

pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("mcp-reference-servers")]


def installed(name, commands):
    """The folder of a server, which is installed once for each user."""
    (folder := user_cache_path("perdure") / "tests" / name).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            for command in commands(folder):
                subprocess.run(command, check=True)
            (folder / "installed").touch()
    return folder


def from_npm(name, *args, **options):
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This server needs Node.js.")
    package = f"@modelcontextprotocol/server-{name}"
    flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    folder = installed(
        f"server-{name}@{NPM_VERSION}",
        lambda folder: [["npm", "install", "--prefix", folder, *flags, f"{package}@{NPM_VERSION}"]],
    )
    script = folder / "node_modules" / package / "dist" / "index.js"
    return mcp_tool(name=name, command="node", args=[script, *args], **options)


def from_pypi(name, *args, **options):
    packages = [f"mcp-server-{each}=={PYPI_VERSION}" for each in ("git", "time")]
    packages.append("GitPython==3.1.62")  # 3.3 cannot commit with Debian 12's git.
    folder = installed(
        f"mcp-servers-{PYPI_VERSION}",
        lambda folder: [
            [sys.executable, "-m", "venv", folder / "venv"],
            [folder / "venv/bin/pip", "install", "-q", "--disable-pip-version-check", *packages],
        ],
    )
    return mcp_tool(name=name, command=folder / f"venv/bin/mcp-server-{name}", args=args, **options)


def everything(folder):
    return from_npm("everything", "stdio", cwd=folder, exclude=["gzip-file-as-resource", "get-env"])


def start(runtime, server, *turns):
    """A run that makes these calls, and its model."""
    model = scripted(*turns, "Done.")
    return runtime.start(Agent("reference", model, tools=[server]), "Go"), model


def seen_by(handle, model):
    """The results as the model was given them."""
    assert handle.wait().output == "Done."
    return results_in(model.requests[-1])


def test_filesystem_gives_each_text_once_and_an_image_as_an_image(runtime, tmp_path):
    (tmp_path / "chart.png").write_bytes(PNG)
    note = str(tmp_path / "note.txt")
    turn = (
        calls("write_file", path=note, content=NOTE)
        + calls("read_text_file", path=note)
        + calls("read_media_file", path=str(tmp_path / "chart.png"))
        + calls("directory_tree", path=str(tmp_path))
        + calls("read_text_file", path=str(tmp_path / "missing.txt"))
    )
    wrote, read, image, tree, missing = seen_by(*start(runtime, from_npm("filesystem", tmp_path), turn))
    assert (wrote.content.count(note), read.content) == (1, NOTE)
    assert [(each.media_type, each.content) for each in image.attachments] == [("image/png", PNG)]
    assert len(image.content) < 200
    assert sorted(entry["name"] for entry in json.loads(tree.content)) == ["chart.png", "note.txt"]
    assert missing.is_error and "ENOENT" in missing.content


def test_everything_instructs_the_model_and_asks_a_person(runtime, tmp_path):
    turn = (
        calls("get-structured-content", location="Chicago")
        + calls("get-tiny-image")
        + calls("get-resource-reference", resourceType="Blob")
        + calls("get-resource-links", count=2)
        + calls("trigger-elicitation-request")
    )
    handle, model = start(runtime, everything(tmp_path), turn)
    [question] = pending(handle)
    assert "hero-2 (Green Lantern)" in question.prompt
    handle.answer('{"name": "Zoë", "integer": "7", "titledSingleSelectEnum": "Wonder Woman"}', question.id)

    weather, image, blob, links, answered = seen_by(handle, model)
    assert "Everything Server" in model.requests[0].frame.system
    assert weather.content.count("humidity") == 1
    assert [each.media_type for each in image.attachments] == ["image/png"]
    assert "This is a base64 blob" in blob.content
    assert links.content.count("[link: ") == 2
    assert all(part in answered.content for part in ("Name: Zoë", "Integer: 7", "hero-3"))


@pytest.mark.soak
def test_everything_runs_a_task_that_asks_and_sends_a_person_to_a_page(runtime, tmp_path):
    """The pages are only shown. Nothing opens them."""
    turn = calls("simulate-research-query", topic="python", ambiguous=True) + calls(
        "trigger-url-elicitation", url="https://sign-in.example/", errorPath=True
    )
    handle, model = start(runtime, everything(tmp_path), turn)
    prompts = []
    for event in handle.events():
        if event.type == "waiting":
            prompts.append(event.approval.prompt)
            handle.answer("snake" if len(prompts) == 1 else "yes", event.approval_id)

    report, signed_in = seen_by(handle, model)
    assert "Research Report: python" in report.content and "**Clarification**: snake" in report.content
    assert len(prompts) == 3 and "a page on sign-in.example" in prompts[2]
    assert "completed the URL elicitation" in signed_in.content


@pytest.mark.soak
def test_git_commits_once_after_approval(runtime, tmp_path):
    def git(*args):
        return subprocess.run(
            ["git", "-C", tmp_path, *args], check=True, capture_output=True, text=True
        ).stdout

    git("init")
    git("config", "user.name", "Zoë")
    git("config", "user.email", "zoe@desk.example")
    (tmp_path / "note.txt").write_text(NOTE)
    where = {"repo_path": str(tmp_path)}
    turns = (
        calls("git_add", files=["note.txt"], **where) + calls("git_diff_staged", **where),
        calls("git_commit", message="Note the tide", **where) + calls("git_log", **where),
        calls("git_show", revision="nonesuch", **where),
    )
    server = from_pypi("git", "--repository", tmp_path, approval_required=["git_commit"])
    handle, model = start(runtime, server, *turns)
    handle.approve(pending(handle)[0].id)

    _, staged, commit, log, unknown = seen_by(handle, model)
    assert not commit.is_error, commit.content
    assert (staged.content.count(NOTE.strip()), log.content.count("Note the tide")) == (1, 1)
    assert unknown.is_error and git("log", "--format=%s") == "Note the tide\n"


@pytest.mark.soak
def test_time_converts_and_reports_a_wrong_zone(runtime):
    turn = calls("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo") + calls(
        "get_current_time", timezone="Mars/Olympus"
    )
    server = from_pypi("time", "--local-timezone", "UTC", effect="read")
    converted, wrong = seen_by(*start(runtime, server, turn))
    assert "T21:00:00+09:00" in json.loads(converted.content)["target"]["datetime"]
    assert wrong.is_error and "Mars/Olympus" in wrong.content
