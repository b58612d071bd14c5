"""Reading `.env`."""

import os
import re
from pathlib import Path

import pytest

from perdure import ConfigurationError
from perdure.cli.env import load_env, read_env
from perdure.worker.settings import Settings

TYPED = """# Café
export A = one   # why
B="two words"
C='pa${A}#s'
D=${A}/x#y
E=
F= # none yet
G=old
G=new
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_people_write_and_save_it(folder, encoding, newline):
    (folder / ".env").write_bytes(TYPED.replace("\n", newline).encode(encoding))
    assert read_env(folder / ".env") == {
        "A": "one",
        "B": "two words",
        "C": "pa${A}#s",
        "D": "one/x#y",
        "G": "new",
    }


@pytest.mark.parametrize(
    "line",
    [
        b"KEY: sk-secret",
        b"set KEY=sk-secret",
        b'KEY="sk-secret',
        b"sk-secret",
        b"$env:KEY=sk-secret",
        b"K=sk-secret\xe9",
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_not_quoted(folder, line):
    (folder / ".env").write_bytes(b"A=1\n\n" + line + b"\n")
    with pytest.raises(ConfigurationError, match=r"\.env, line 3: ") as raised:
        load_env(None)
    assert "secret" not in str(raised.value)


def test_the_environment_wins_and_paths_mean_the_same_from_a_subfolder(write, folder, monkeypatch):
    write(".env", "PERDURE_HOME=state\nPERDURE_PAYLOAD_STORE=s3://b/p\nPERDURE_DRAIN_SECONDS=1")
    (folder / "sub/.env").mkdir(parents=True)  # As a virtual environment may be called.
    monkeypatch.chdir(folder / "sub")
    os.environ["PERDURE_DRAIN_SECONDS"] = "2"
    assert load_env(None) == folder / ".env"
    settings = Settings()
    assert (settings.home, settings.payload_store, settings.drain_seconds) == (
        folder / "state",
        "s3://b/p",
        2,
    )


def test_a_file_above_the_repository_is_not_read(write, folder, monkeypatch):
    write(".env", "A=1")
    (folder / "project/.git").mkdir(parents=True)
    monkeypatch.chdir(folder / "project")
    assert load_env(None) is None


def test_commands_read_it_or_the_named_file(cli, write):
    write("a.yaml", "name: a")
    assert "none.env cannot be read" in cli("--env-file", "none.env", "plan", "a.yaml", code=3).stderr
    write(".env", "AGENT_LLM_MODEL=openai/nearest")
    write("other.env", "AGENT_LLM_MODEL=openai/named")
    assert "openai/named" in cli("--env-file", "other.env", "plan", "a.yaml", "-f", "outline").stdout
    del os.environ["AGENT_LLM_MODEL"]
    assert "openai/nearest" in cli("plan", "a.yaml", "-f", "outline").stdout


def test_the_example_file_works_as_it_is_and_with_every_line_in_use(write):
    example = Path(__file__).parents[2] / ".env.example"
    assert read_env(example) == {}
    load_env(write(".env", re.sub(r"(?m)^# (?=[A-Z_]+=)", "", example.read_text())))
    assert Settings().drain_seconds == 120
