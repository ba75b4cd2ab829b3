"""What a container sees of the machine."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nightdesk.daemon.isolation import Exposure, Folders

NULL = Path("/dev/null")
Mount = dict[str, Any]  # as the engine's API has it
Mounter = Callable[..., Mount]  # it takes what `bind` does


def bind(source: Path, target: Path, *, writable: bool = False) -> Mount:
    # The engine would leave whatever is mounted below a read-only folder writable.
    options = {"NonRecursive": not writable}
    paths = {"Source": str(source), "Target": str(target)}
    return {"Type": "bind", **paths, "ReadOnly": not writable, "BindOptions": options}


def own(outside: Folders, inside: Folders, user: tuple[int, int], mount: Mounter) -> list[Mount]:
    """Return mounts for the session's folders, and for accounts that give its user a name and home in any image."""
    uid, gid = user
    accounts = {
        "passwd": f"worker:x:{uid}:{gid}::{inside.home}:/bin/sh\nroot:x:0:0::/root:/bin/sh\n",
        "group": f"root:x:0:\nworker:x:{gid}:\n",
    }
    for name, text in accounts.items():
        (outside.control / name).write_text(text)
    return [
        *(mount(outside.control / name, Path("/etc", name)) for name in accounts),
        *(mount(getattr(outside, n), getattr(inside, n), writable=True) for n in ("workspace", "home", "spool")),
        *(mount(getattr(outside, n), getattr(inside, n)) for n in ("control", "base")),
    ]


def shown(exposure: Exposure, engine_sockets: list[Path], empty: Callable[[Path], Mount]) -> list[Mount]:
    """Return mounts for the shown folders, and covers for the hidden paths in them. The engine sorts them.

    `empty` mounts an empty folder. A tmpfs would not do, since Podman fills one with what it covers.
    """
    hidden = [*exposure.hidden, *engine_sockets]
    folders = [folder for folder in exposure.folders if not any(map(folder.is_relative_to, hidden))]
    covers = {secret: secret for secret in hidden if any(map(secret.is_relative_to, folders))}
    for secret in covers:
        with contextlib.suppress(OSError):  # a missing one needs a cover too, or a job could supply it
            secret.mkdir(mode=0o700, parents=True)
    for mount in exposure.mounts:
        for secret in filter(None, (*hidden, exposure.workspace)):
            if mount.resolve() in secret.parents:
                covers[mount / secret.relative_to(mount.resolve())] = secret
    covers = {place: secret for place, secret in covers.items() if secret.exists()}

    def writable(path: Path) -> bool:
        return any(map(path.is_relative_to, folders)) and not any(map(path.is_relative_to, exposure.mounts))

    # A mount point can't be renamed. If the folders above one could, a job could move a secret from its cover.
    pinned = [parent for path in (*covers, *exposure.mounts, *folders) for parent in path.parents if writable(parent)]
    mounts = {mount: bind(mount.resolve(), mount) for mount in exposure.mounts}
    mounts |= {folder: bind(folder, folder, writable=True) for folder in (*folders, *pinned)}
    mounts |= {place: empty(place) if secret.is_dir() else bind(NULL, place) for place, secret in covers.items()}
    return [mount for place, mount in mounts.items() if covers.keys().isdisjoint(place.parents)]
