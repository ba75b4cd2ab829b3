import secrets

import pytest


@pytest.fixture
def desk(desk):
    """The command line talks in the team's space, which these tests share: each keeps to a thread of its own."""
    desk.space = "team"
    return desk


@pytest.fixture
def thread():
    return f"thread-{secrets.token_hex(4)}"
