"""The channels' modules. Their libraries are large, so each is imported only when it is needed."""

import importlib
from types import ModuleType

# Each source, and its section of the settings.
SECTIONS = {name: name for name in ("slack", "telegram", "github", "gitlab", "email", "alerts", "generic")}
SECTIONS["calendar"] = "calendars"


def of(source: str) -> ModuleType:
    return importlib.import_module(f"nightdesk.router.channels.{source}.channel")
