import os

import pytest
from click.testing import CliRunner

from nightdesk.cli.main import nightdesk
from nightdesk.shared.base.errors import UserError
from tests.cli.upkeep.story import Story


@pytest.fixture
def story(tmp_path):
    story = Story(tmp_path / "data")
    yield story
    story.close()


@pytest.fixture
def command(monkeypatch):
    """The command line, in this process, which saves its imports. Returns what it printed, or its refusal."""
    for name in [name for name in os.environ if name.startswith("NIGHTDESK_")]:
        monkeypatch.delenv(name)
    os.umask(umask := os.umask(0))

    def run(*arguments, refused=False, env=None):
        result = CliRunner().invoke(nightdesk, list(map(str, arguments)), env=env)
        if result.exception and not (refused and isinstance(result.exception, UserError)):
            raise result.exception
        assert bool(result.exception) == refused, result.output
        return str(result.exception) if refused else result.output

    yield run
    os.umask(umask)
