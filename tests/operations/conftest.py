import secrets

import pytest

from support.shop import Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def name():
    """An agent's name that no other test uses."""
    return f"a{secrets.token_hex(4)}"


@pytest.fixture
def store(perdure_env, tmp_path, monkeypatch):
    """A payload store for this test alone. Ask for it before `runtime`."""
    monkeypatch.setenv("PERDURE_PAYLOAD_STORE", str(tmp_path / "store"))
    return tmp_path / "store"
