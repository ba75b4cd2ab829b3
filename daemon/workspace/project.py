"""A project's own settings, from its `.nightdesk.toml` or else its `devcontainer.json`."""

import json
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nightdesk.daemon.isolation import PROXY_PORT, Folders, RefusedError
from nightdesk.daemon.protocol.project_files import DEVCONTAINERS, MAX_BYTES, SETTINGS, settings_paths
from nightdesk.daemon.system import write_durably
from nightdesk.daemon.toml_file import TomlFile, unseen
from nightdesk.daemon.workspace.devcontainer import Devcontainer

IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,510}")
KNOWN_SERVICES = {"postgres": 5432, "redis": 6379}  # environment.sh can start these
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_RESERVED = ("HOME", "PWD", "UID", "EUID", "PPID", "SHELLOPTS", "BASHOPTS")  # the sandbox's own, or the shell's


@dataclass(frozen=True)
class Service:
    name: str
    port: int
    command: str = ""  # empty for one of KNOWN_SERVICES


@dataclass(frozen=True)
class Project:
    file: str = ""  # empty if it has no settings
    text: str = ""
    image: str | None = None
    setup: str | None = None
    exports: str = ""  # shell text that sets its variables
    services: tuple[Service, ...] = ()
    note: str = ""  # for the Worker: what of the file does not apply

    @classmethod
    def read(cls, source: Path, writable: tuple[Path, ...]) -> "Project":
        """Read the settings, ignoring a file that jobs can write: its `setup` would be a command that no policy saw."""
        named = (str(path.relative_to(source)) for path in source.glob(".devcontainer/*/devcontainer.json"))
        present = [name for name in (SETTINGS, *DEVCONTAINERS, *named) if os.path.lexists(source / name)]
        if not (name := "".join(settings_paths(present))):
            return cls()
        file = source / name
        real = Path(os.path.realpath(file))
        if any(path.is_relative_to(top) for path in (file, real) for top in writable):
            return cls()
        try:
            if not file.is_file():
                raise ValueError("it must be a regular file")
            with file.open("rb") as opened:
                return cls.parse(name, opened.read(MAX_BYTES + 1))
        except (OSError, ValueError) as error:
            if name == SETTINGS:
                raise RefusedError(f"The workspace's {name} can't be used: {error}.") from None
            return cls.unusable(name, error)  # it was written for other programs, so it must not hold up the work

    @classmethod
    def parse(cls, file: str, content: bytes, folder: str = "/workspace") -> "Project":
        """Parse the settings of the project that jobs find at `folder`, or raise `ValueError`."""
        if len(content) > MAX_BYTES:
            raise ValueError(f"it must have at most {MAX_BYTES // 1024} KiB")
        try:
            found = _from_toml(TomlFile(content), folder) if file == SETTINGS else _from_json(content, folder)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        scripts = (found.setup or "", found.exports, *(service.command for service in found.services))
        if re.search("[\0\ud800-\udfff]", "".join(scripts)):
            raise ValueError("it has a NUL or a lone surrogate")
        return replace(found, file=file, text=content.decode())

    @classmethod
    def unusable(cls, file: str, cause: object) -> "Project":
        return cls(file, note=f"{file} can't be used, so nothing of it applies: {cause}.")

    @classmethod
    def of(cls, root: Path, folder: str = "/workspace") -> "Project":
        """Return the workspace's settings as they were when it was copied, with the image that the session uses."""
        try:
            saved = json.loads(_record(root).read_text())
        except FileNotFoundError:
            return cls()
        if setup := saved.pop("setup", None):  # as the last release saved it
            return cls(SETTINGS, setup, saved["image"], setup)
        found = cls.parse(saved["file"], saved["text"].encode(), folder) if saved.get("text") else cls()
        return replace(found, **saved)

    def save(self, root: Path) -> None:
        saved = {"file": self.file, "text": self.text, "image": self.image, "note": self.note}
        write_durably(_record(root), json.dumps(saved))


def _record(root: Path) -> Path:
    """Return where the settings are saved: beside the workspace's copy, where no sandbox sees them."""
    return Folders.under(root).base.with_name("project.json")


def _from_json(content: bytes, folder: str) -> Project:
    file = Devcontainer(content.decode("utf-8-sig"), folder)
    if (image := file.image()) and not IMAGE.fullmatch(image):
        raise ValueError(f"{image[:80]!r} is not the name of an image")
    variables = file.variables()
    left_out = file.left_out() + [f"the variable {name}" for name, _ in variables if not _can_set(name)]
    note = f"Left out of devcontainer.json: {', '.join(left_out)[:600]}." if left_out else ""
    exports = "".join(_export(name, word) for name, word in variables if _can_set(name))
    return Project(image=image, setup=file.setup(), exports=exports, note=note.encode(errors="replace").decode())


def _from_toml(file: TomlFile, folder: str) -> Project:
    values = file.values
    for key, value in values.items():
        if key in ("image", "setup"):
            _check_text(file, key, value)
        elif key not in ("variables", "services"):
            raise file.fault(key, f"{key[:80]!r} is not a setting; there are only image, setup, variables and services")
    if "image" in values and not IMAGE.fullmatch(values["image"]):
        raise file.fault("image", f"{values['image'][:80]!r} is not the name of an image")
    exports, services = _exports(file, folder), _services(file)
    return Project(image=values.get("image"), setup=values.get("setup"), exports=exports, services=services)


def _check_text(file: TomlFile, key: str, value: object) -> None:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise file.fault(key, f"{key} must be a string that is not empty and has no NUL")
    # Within the shell's own quotes, any character may be meant. A backspace never is: it was typed as \b.
    bare = value if "\b" in value else re.sub(r""""[^"]*"|'[^']*'|#.*""", "", value)
    if cause := unseen(bare):
        raise file.fault(key, f"{key}: {cause}")


def _exports(file: TomlFile, folder: str) -> str:
    if not isinstance(variables := file.values.get("variables", {}), dict):
        raise file.fault("variables", "variables must be a table")

    def piece(found: re.Match[str]) -> str:
        if not (name := found[1] or found[2]):
            return shlex.quote(found[0].replace("$$", "$"))
        return shlex.quote(folder) if name == "PWD" else f'"${name}"'

    exports = ""
    for name, value in variables.items():
        if name in ("image", "setup", "services"):
            raise file.fault(name, f"{name} must stand above [variables]")
        if not _can_set(name):
            raise file.fault(name, f"{name[:80]!r} is not a variable that a project can set")
        if not isinstance(value, str):
            raise file.fault(name, f"{name} must be a string, in quotes")
        exports += _export(name, re.sub(rf"\$({_NAME})|\$\{{({_NAME})\}}|\$\$?|[^$]+", piece, value))
    return exports


def _can_set(name: str) -> bool:
    return bool(re.fullmatch(_NAME, name)) and name not in _RESERVED


def _export(name: str, word: str | None) -> str:
    if name == "PATH":  # the sandbox's own programs stay within reach
        return f'export PATH={word}:"$PATH"; ' if word else ""
    return f"unset {name}; " if word is None else f"export {name}={word}; "


def _services(file: TomlFile) -> tuple[Service, ...]:
    listed = file.values.get("services", {})
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        listed = {name: {} for name in listed}
    if not (isinstance(listed, dict) and all(isinstance(each, dict) for each in listed.values())):
        raise file.fault(
            "services", 'services must be a list such as ["postgres"], or tables such as [services.search]'
        )
    services = tuple(_service(file, name, values) for name, values in listed.items())
    if len({service.port for service in services}) < len(services):
        raise file.fault("services", "two services have the same port")
    return services


def _service(file: TomlFile, name: str, values: dict[str, Any]) -> Service:
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,39}", name):
        raise file.fault("services", f"a service's name must be small letters and digits, not {name[:80]!r}")
    if unknown := sorted(values.keys() - {"command", "port"}):
        raise file.fault(unknown[0], f"{unknown[0][:80]!r} is not a setting of a service; it has only command and port")
    if "command" in values:
        _check_text(file, "command", values["command"])
    elif name not in KNOWN_SERVICES:
        known = " and ".join(KNOWN_SERVICES)
        raise file.fault("services", f"only {known} are built in, so [services.{name}] needs a command and a port")
    port = values.get("port", KNOWN_SERVICES.get(name))
    if type(port) is not int or not 1024 <= port < PROXY_PORT:
        raise file.fault("services", f"the service {name} needs a port from 1024 to {PROXY_PORT - 1}")
    return Service(name, port, values.get("command", ""))
