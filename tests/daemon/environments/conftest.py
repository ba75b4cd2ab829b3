import pytest


@pytest.fixture
def kind():
    return "bubblewrap"


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source" / ".nightdesk.toml"
