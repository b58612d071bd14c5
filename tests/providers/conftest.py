import pytest

from perdure.activities.providers import endpoint
from perdure.activities.providers.target import API_VARIABLE, IDLE_VARIABLE
from perdure.core.providers import PROFILES
from perdure.sdk.testing.server import ModelServer


@pytest.fixture
async def server(monkeypatch):
    """One scripted server, as the address of every provider, so that nothing can reach a real one."""
    # A port that comes round again must not inherit what an earlier test's server taught.
    endpoint._learned.cache_clear()
    with ModelServer() as server:
        for variable in (API_VARIABLE, IDLE_VARIABLE):
            monkeypatch.delenv(variable, raising=False)
        for profile in PROFILES.values():
            for variable in (*profile.key_variables, *profile.url_variables):
                monkeypatch.delenv(variable, raising=False)
            monkeypatch.setenv(profile.url_variables[0], server.url)
            monkeypatch.setenv(profile.key_variables[0], f"key-for-{profile.name}-only")
        yield server
        await endpoint.close_clients()


@pytest.fixture(params=["chat", "responses"])
def api(request, server, monkeypatch):
    monkeypatch.setenv(API_VARIABLE, request.param)
    return request.param
