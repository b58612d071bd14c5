import os

import pytest

from perdure.worker.embedded.lease import Lease
from perdure.worker.settings import Settings
from support.s3 import seaweedfs


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", "PERDURE_", "AWS_")) and name != "PERDURE_TEMPORAL_BIN":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PERDURE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    lease = Lease(Settings(home=tmp_path_factory.mktemp("shared")))
    yield lease.server
    lease.release()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweed")) as url:
        yield url


@pytest.fixture
def aws(monkeypatch, seaweed):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
