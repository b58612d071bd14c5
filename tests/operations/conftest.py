import pytest

from support.shop import Shop


@pytest.fixture
def shop():
    return Shop()
