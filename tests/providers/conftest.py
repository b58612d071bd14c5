import pytest

from perdure.activities.providers import endpoint
from perdure.activities.providers.config import API_VARIABLE
from perdure.sdk.testing.model_server import ModelServer
from support.models import point_at
from support.web import Site


@pytest.fixture
async def server(monkeypatch):
    with ModelServer() as server:
        point_at(server, monkeypatch)
        yield server
        await endpoint.close_clients()


@pytest.fixture
def site():
    yield (started := Site())
    started.close()


@pytest.fixture(params=["chat", "responses"])
def api(request, server, monkeypatch):
    monkeypatch.setenv(API_VARIABLE, request.param)
    return request.param
