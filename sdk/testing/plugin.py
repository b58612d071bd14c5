"""Pytest fixtures. Pytest finds them wherever Perdure is installed, and nothing loads until one is used."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from perdure.sdk.client.sync import AgentRuntime
    from perdure.sdk.testing.model_server import ModelServer


@pytest.fixture(scope="session")
def perdure_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, str]]:
    """Run a private Temporal server for the test session, and give the variables that select it."""
    from perdure.worker.embedded.lease import Lease
    from perdure.worker.settings import Settings

    home: Path = tmp_path_factory.mktemp("perdure")
    lease = Lease(Settings(home=home))
    yield {"PERDURE_HOME": str(home), "PERDURE_PAYLOAD_STORE": str(home / "payloads")}
    lease.release()


@pytest.fixture
def perdure_env(perdure_server: dict[str, str], monkeypatch: pytest.MonkeyPatch) -> dict[str, str]:
    """Point this test's runtimes and subprocesses at `perdure_server`, overriding the environment.

    Each test is an application of its own, so tests share no conversations, idempotency keys or workers.
    A model that keeps failing is given up after ten seconds.
    """
    import os
    import secrets

    for name in list(os.environ):
        if name.startswith("TEMPORAL_") or name in ("PERDURE_ADDRESS", "PERDURE_NAMESPACE"):
            monkeypatch.delenv(name)
    settings = {
        **perdure_server,
        "PERDURE_APP": f"test-{secrets.token_hex(6)}",
        "PERDURE_RETRY_SECONDS": "10",
        "TEMPORAL_CONFIG_FILE": str(Path(perdure_server["PERDURE_HOME"]) / "none.toml"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return settings


@pytest.fixture
def perdure_runtime(perdure_env: dict[str, str]) -> Iterator["AgentRuntime"]:
    """An `AgentRuntime` on `perdure_server`, which shares nothing with other tests."""
    from perdure.sdk.client.sync import AgentRuntime

    with AgentRuntime(task_queue=perdure_env["PERDURE_APP"], drain_seconds=1) as runtime:
        yield runtime


@pytest.fixture
def model_server(monkeypatch: pytest.MonkeyPatch) -> Iterator["ModelServer"]:
    """A running `ModelServer` that receives every model call, whatever its address. Set its `script`."""
    from perdure.sdk.testing.model_server import ModelServer

    with ModelServer() as server:
        for name, value in {**server.env, "PERDURE_MODEL_URL": server.url}.items():
            monkeypatch.setenv(name, value)
        yield server
