import pytest

from support.processes import Ledger, Processes

SLOW_FOLDERS = ("durability", "gateway", "console", "engine", "isolation")


def pytest_collection_modifyitems(items):
    """Begin with the tests that mostly wait, so that the quick ones can fill the gaps."""
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)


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
