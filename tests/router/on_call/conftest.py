import pytest

from tests.router.on_call.night import Night


@pytest.fixture
def night(world):
    return Night(world)
