import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.long
def test_no_import_sets_a_variable_that_makes_every_test_start_its_service_cold():
    code = """
import importlib, pkgutil
from tests.support import launch
before = launch.environment()
for name in ("cli", "router", "shared", "watchdog", "worker"):
    for module in pkgutil.walk_packages(importlib.import_module(f"nightdesk.{name}").__path__, f"nightdesk.{name}."):
        if not module.name.endswith(("__main__", ".env")):
            importlib.import_module(module.name)
print([name for name, _ in launch.environment().items() - before.items() if not launch.READ_LATE.fullmatch(name)])
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"
