import pytest


@pytest.fixture(autouse=True)
def no_default_model(monkeypatch):
    monkeypatch.delenv("AGENT_LLM_MODEL", raising=False)


@pytest.fixture
def runtime(perdure_runtime):
    return perdure_runtime
