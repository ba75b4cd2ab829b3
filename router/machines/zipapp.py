"""Packs the daemon and `websockets` into one file that any Python 3.11+ can run."""

import functools
import io
import zipfile
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

_MAIN = """\
import sys

if sys.version_info < (3, 11):
    sys.exit("The Nightdesk daemon needs Python 3.11 or newer.")

from nightdesk.daemon.main import main

sys.exit(main(sys.argv[1:]))
"""


@functools.cache
def build() -> bytes:
    """Return the file. Every process of one version gives the same bytes: entries are sorted and carry no dates."""
    entries = {"__main__.py": _MAIN.encode(), "nightdesk/__init__.py": b""}
    top = Path(str(files("nightdesk.daemon")))
    for file in top.rglob("*"):
        if file.is_file() and file.parent.name != "__pycache__":
            entries[f"nightdesk/daemon/{file.relative_to(top).as_posix()}"] = file.read_bytes()
    for path in distribution("websockets").files or []:
        if (path.parts[0] == "websockets" and path.suffix == ".py") or path.name == "LICENSE":
            entries[path.as_posix()] = Path(path.locate()).read_bytes()
    packed = io.BytesIO()
    packed.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(packed, "w") as archive:
        for name in sorted(entries):
            archive.writestr(zipfile.ZipInfo(name), entries[name], zipfile.ZIP_DEFLATED)
    return packed.getvalue()
