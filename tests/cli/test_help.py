"""The groups of commands in `nightdesk --help`."""

import re

from click.testing import CliRunner

from nightdesk.cli.main import nightdesk


def test_help_shows_every_command_in_exactly_one_of_six_groups():
    shown = CliRunner().invoke(nightdesk, ["--help"]).output
    options, *groups = re.findall(r"^(\S.*):\n((?:  .*\n)+)", shown, re.MULTILINE)
    assert options[0] == "Options"
    assert [title for title, _ in groups] == ["Talk", "Inspect", "Team", "Serve", "Set up", "Upkeep"]
    listed = [name for _, rows in groups for name in re.findall(r"^  (\w+)", rows, re.MULTILINE)]
    assert sorted(listed) == sorted(nightdesk.commands), "Put each command in one of GROUPS."
