"""What mypy and pyright make of a user's program, and whether the declared types and packages are true."""

import ast
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from perdure import AgentRuntime, AsyncAgentRuntime
from perdure.sdk.client.sync import RuntimeOptions
from perdure.worker.settings import Settings, SettingsOptions

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("program.py")
WRONG = {number for number, line in enumerate(PROGRAM.read_text().splitlines(), 1) if "  # wrong" in line}


def check(folder, *command, **env):
    shutil.copy(PROGRAM, folder)
    command = [sys.executable, "-m", *command, PROGRAM.name]
    return subprocess.run(
        command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True
    ).stdout


def test_mypy_reports_the_mistakes_and_nothing_else(tmp_path):
    said = check(tmp_path, "mypy", "--strict", "--follow-imports=silent", MYPYPATH=str(ROOT / "src"))
    assert set(map(int, re.findall(r"program.py:(\d+): error", said))) == WRONG, said


@pytest.mark.skipif(not shutil.which("node"), reason="pyright needs Node")
def test_pyright_reports_the_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT / "src")]}))
    said = check(tmp_path, "pyright", "--pythonpath", sys.executable, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")
    assert set(map(int, re.findall(r"program.py:(\d+):\d+ - error", said))) == WRONG, said


def test_the_typed_options_are_the_real_ones():
    assert SettingsOptions.__annotations__.keys() == Settings.model_fields.keys()
    own = inspect.signature(AsyncAgentRuntime).parameters.keys() - {"agents", "settings"}
    assert RuntimeOptions.__annotations__.keys() == own | Settings.model_fields.keys()


def test_both_runtimes_and_their_handles_show_the_same_names():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    with AgentRuntime() as blocking:
        assert public(blocking) == public(AsyncAgentRuntime())
        assert public(blocking.handle("a")) == public(AsyncAgentRuntime().handle("a"))


def test_every_package_that_the_source_imports_is_declared():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {**project["optional-dependencies"], "dev": ["pytest"]}  # Only pytest loads the fixtures.
    declared = {normal(name) for names in (project["dependencies"], *extras.values()) for name in names}
    files = [
        *(ROOT / "src/perdure").glob("*.py"),
        *(f for d in (ROOT / "src/perdure").iterdir() for f in d.glob("**/*.py")),
    ]
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).partition(".")[0]
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    } - {*sys.stdlib_module_names, "annotationlib", "perdure"}
    providers = packages_distributions()
    assert [name for name in imported if declared.isdisjoint(map(normal, providers[name]))] == []
