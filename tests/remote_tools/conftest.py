import pytest

from perdure.activities import redaction
from support.mcp_desk import HttpDesk
from support.web import Site


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """Secrets are remembered for the life of a process, and would be masked in other tests' results."""
    monkeypatch.setattr(redaction, "_known", set())


@pytest.fixture
def site():
    yield (started := Site())
    started.close()


@pytest.fixture
def other_site():
    yield (started := Site())
    started.close()


@pytest.fixture
async def kept():
    """Pass a tool through this to have it closed when the test ends."""
    functions = []
    yield lambda function: functions.append(function) or function
    for function in functions:
        await function.close()


@pytest.fixture(params=[False, True], ids=["stateless", "sessions"])
async def desk(request):
    yield (started := await HttpDesk(sessions=request.param).start())
    await started.stop()
