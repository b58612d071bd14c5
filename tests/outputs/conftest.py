import pytest

from support.models import point_at


@pytest.fixture
def server(model_server, monkeypatch):
    point_at(model_server, monkeypatch)
    return model_server
