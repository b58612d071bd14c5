import pytest

from support.processes import Ledger, Processes


@pytest.fixture(autouse=True)
def no_default_model(monkeypatch):
    monkeypatch.delenv("AGENT_LLM_MODEL", raising=False)


@pytest.fixture
def runtime(perdure_runtime):
    return perdure_runtime


@pytest.fixture
def processes(perdure_env, tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.jsonl")
