"""A channel is a folder, a line in the registry and a section of the settings. None may come without the others."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from nightdesk.router.channels import base
from nightdesk.shared.settings.channel_registry import CHANNELS
from nightdesk.shared.settings.main import Settings

HELPERS = {"forge", "text"}  # folders of code that several channels share


def test_the_registry_lists_exactly_the_channels_folders():
    folders = {module.parent.name for module in Path(base.__file__).parent.glob("*/*.py")}
    assert folders - HELPERS == set(CHANNELS), "each needs a ChannelSpec in shared/settings/channel_registry.py"


@pytest.mark.parametrize("spec", CHANNELS.values(), ids=list(CHANNELS))
def test_a_channel_has_all_of_its_parts(spec):
    section, module = spec.section or spec.name, base.channel_module(spec.name)
    assert section in Settings.model_fields, f"Settings needs the field {section}"
    assert not spec.is_set(Settings())
    assert callable(getattr(module, "open_channel", None)), "channel.py needs open_channel(hub)"
    can_parse = hasattr(module, "parse") or hasattr(module, "parse_between")
    assert can_parse or spec.name == "webhook", "channel.py needs parse(payload, event)"
    assert all(question.key.startswith(f"{section}.") for question in spec.questions)
    assert not re.compile(spec.token_pattern).groups, "a bug report would keep what a group matches"
    assert bool(spec.pull_ref) == (spec.kind == "forge")


def test_the_registry_is_read_without_any_library():
    code = "import sys; before = set(sys.modules); import nightdesk.shared.settings.channel_registry; "
    code += "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["nightdesk"]
