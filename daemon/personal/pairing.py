"""Setting up a personal machine: its own token, and its policy."""

import json
import secrets
import sys
from pathlib import Path

from nightdesk.daemon.personal import policy
from nightdesk.daemon.personal.policy import Policy, PolicyError
from nightdesk.daemon.system import write_durably

_PAIRING = "pairing.json"


def is_paired(data: Path) -> bool:
    return (data / _PAIRING).exists()


def saved_url(data: Path) -> str | None:
    """Return the service's addresses, with commas between them."""
    return str(json.loads((data / _PAIRING).read_text())["url"]) if is_paired(data) else None


def token(data: Path, url: str) -> str:
    """Return this machine's token. It is saved before it is sent, so a pairing with a lost answer can be repeated."""
    path = data / _PAIRING
    saved = json.loads(path.read_text()) if path.exists() else {"token": secrets.token_urlsafe(32)}
    data.chmod(0o700)
    write_durably(path, json.dumps(saved | {"url": url}))
    return str(saved["token"])


def load_policy(data: Path, folders: list[Path], commands: list[str]) -> Policy:
    _check_reach(data, folders)
    loaded = policy.load(data / "policy.toml", folders, commands)
    _check_reach(data, list(loaded.folders))
    return loaded


def folders_changed(data: Path, current: Policy) -> bool:
    """Whether sandboxes that are still alive were given other folders than the policy now names."""
    path = data / "folders.json"
    return path.exists() and json.loads(path.read_text()) != [str(folder) for folder in current.folders]


def remember_folders(data: Path, current: Policy) -> None:
    write_durably(data / "folders.json", json.dumps([str(folder) for folder in current.folders]))


def summary(data: Path, current: Policy, *, sandboxed: bool) -> str:
    lines = [
        f"Allowed folders: {', '.join(map(str, current.folders)) or 'none'}",
        f"Allowed commands: {', '.join(current.commands) or 'none'}",
        f"Anything else is {'put to you here' if current.asks else 'refused'}. This is set in {data}/policy.toml.",
    ]
    if not sandboxed:
        lines.append("There is no sandbox: commands run as you, and allowing a build tool allows any code.")
    return "\n".join(lines)


def _check_reach(data: Path, folders: list[Path]) -> None:
    """Refuse folders that would let the service rewrite the policy, or the program that enforces it."""
    own = {"data folder": data, "program": Path(__file__).resolve().parents[1], "Python": Path(sys.prefix).resolve()}
    for folder in folders:
        for what, path in own.items():
            if path.is_relative_to(folder) or (what != "Python" and folder.is_relative_to(path)):
                raise PolicyError(f"{folder} can't be allowed: it overlaps the daemon's own {what}, {path}.")
