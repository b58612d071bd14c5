import pytest

from support.web import Site


@pytest.fixture
def site():
    yield (started := Site())
    started.close()
