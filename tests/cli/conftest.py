import os
import secrets
import sys
import textwrap
from unittest import mock

import pytest
from typer.testing import CliRunner

from perdure.cli.main import app
from support.terminal import Terminal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty project. Whatever a command imports from it, or reads from its .env, is undone."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "PERDURE_", "OPENAI_"))]:
            if name != "PERDURE_TEMPORAL_BIN":
                del os.environ[name]
        os.environ["TEMPORAL_CONFIG_FILE"] = str(tmp_path / "none.toml")
        yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


@pytest.fixture
def name():
    """An agent's name that no other test uses, and with it a task queue."""
    return f"a{secrets.token_hex(4)}"


@pytest.fixture
def write(folder, name):
    """Write a file of the project, with `NAME` standing for the test's own agent name."""

    def writing(path, text):
        (file := folder / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).replace("NAME", name))
        return file

    return writing


@pytest.fixture
def cli():
    """Run a command in this process, and require its exit code. A crash is raised."""

    def running(*args, code=0, input=None):
        result = CliRunner().invoke(app, list(map(str, args)), input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return running


@pytest.fixture
def terminal(perdure_env):
    opened = []

    def opening(*args, **env):
        opened.append(Terminal(*args, **env))
        return opened[-1]

    yield opening
    for each in opened:
        each.close()


@pytest.fixture
def shop(write):
    """A module whose agent looks an order up, and then asks to refund it."""
    return write(
        "shop.py",
        """
        from perdure import Agent, tool
        from perdure.testing import calls, scripted
        from support.processes import Ledger

        @tool(effect="read")
        def look_up(order: str) -> dict:
            "Find an order."
            return {"order": order, "cents": 500}

        @tool(approval_required=True)
        def pay(order: str, cents: int) -> str:
            "Pay an order back."
            Ledger("ledger.jsonl").add([order, cents])
            return f"paid {cents}"

        script = [calls("look_up", order="007"), calls("pay", order="007", cents=500)]
        clerk = Agent(
            "NAME",
            scripted(*script, lambda request: f"Result: {request.messages[-1].content}"),
            tools=[look_up, pay],
        )
        """,
    )
