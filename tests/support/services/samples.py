"""Real payloads that lie outside the project. Tests that read them skip where they are absent."""

import os
from pathlib import Path

import pytest

from tests.support.paths import ROOT

FOLDER = Path(os.environ.get("SAMPLES") or ROOT.parent / "shared" / "samples")


def samples(pattern):
    if not FOLDER.is_dir():
        pytest.skip("There are no sample payloads here. Set SAMPLES to their folder")
    found = sorted(path for path in FOLDER.glob(pattern) if path.is_file())
    assert found, pattern
    return found
