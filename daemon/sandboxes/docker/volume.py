"""Moves a session's folders into the engine's volume and back. Everything here blocks.

While they are there, the daemon's own workspace and home are empty. It keeps the control folder, the base and its
records. Each move is whole or has not happened, by the marker.
"""

import contextlib
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nightdesk.daemon.isolation import SYSTEM_PATH, Folders, RefusedError
from nightdesk.daemon.sandboxes.docker import address
from nightdesk.daemon.sandboxes.docker.relay.near_side import Relay
from nightdesk.daemon.sandboxes.sites import HERE, Site
from nightdesk.daemon.system import remove_tree, write_durably

_lock = threading.Lock()
_relays: dict[Path, Relay] = {}


def data_of(root: Path) -> Path:
    """Return the data folder, given DATA/sessions/SESSION."""
    return root.parent.parent


def relay(data: Path) -> Relay:
    with _lock:
        if data not in _relays:
            _relays[data] = Relay(data)
        return _relays[data]


def relay_containers() -> set[str | None]:
    return {each.container for each in list(_relays.values())}


def site_of(root: Path) -> Site:
    return relay(data_of(root)) if _marker(root).exists() else HERE


def move_in(root: Path) -> None:
    """Move the session's folders into the volume, unless they are there. Its sandbox must not be running."""
    far = relay(data_of(root))
    if _marker(root).exists():
        _require(far, root)
        return
    far.call(remove_tree, root)
    _transfer(root, HERE, far, [*_written(root), Folders.under(root).base])
    far.call(_make, Folders.under(root).control)
    write_durably(_marker(root), "")
    _empty(root)


def move_out(root: Path) -> None:
    """Bring the session's folders back, if they are in the volume. Its sandbox must not be running."""
    if not _marker(root).exists():
        return
    _require(far := relay(data_of(root)), root)
    _empty(root)
    _transfer(root, far, HERE, _written(root))
    _marker(root).unlink()
    far.call(remove_tree, root)


def remove(root: Path) -> None:
    """Delete a session's folders, wherever they are."""
    site_of(root).call(remove_tree, root)
    remove_tree(root)


def abandon(data: Path) -> None:
    """Remove the relay and the volume of a data folder that is about to be deleted, if it has any."""
    if (far := _relays.pop(data, None)) and far.container:
        with address.connect() as engine:
            engine.remove(far.container)
            engine.remove_volume(far.volume)


def _marker(root: Path) -> Path:
    return root / "in-volume"


def _written(root: Path) -> list[Path]:
    folders = Folders.under(root)
    return [folders.workspace, folders.home, folders.spool]


def _empty(root: Path) -> None:
    for folder in _written(root):
        remove_tree(folder)
        _make(folder)


def _require(far: Relay, root: Path) -> None:
    kept = f"This session's files are kept in the container engine's volume {far.volume}"
    try:
        is_there = far.call(_exists, Folders.under(root).workspace)
    except OSError as error:
        raise RefusedError(f"{kept}. {error}") from None
    if not is_there:
        raise RefusedError(f"{kept}, and this engine no longer has them. Go back to that one, or start a new session.")


def _transfer(root: Path, source: Site, target: Site, folders: list[Path]) -> None:
    sending, receiving = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        packing = pool.submit(_tar_at, source, root, sending, [str(folder.relative_to(root)) for folder in folders])
        _tar_at(target, root, receiving, [])
        packing.result()


def _tar_at(site: Site, root: Path, stream: socket.socket, names: list[str]) -> None:
    try:
        site.call(_tar, root, stream, names)
    except OSError as error:
        with contextlib.suppress(OSError):
            stream.shutdown(socket.SHUT_RDWR)  # or the other side would wait
        raise RefusedError(f"The session's files could not be moved to or from the engine's volume: {error}") from None


def _tar(root: Path, stream: socket.socket, names: list[str]) -> None:
    """Write an archive of these folders to the stream, or with none, unpack the stream's. Either tar takes this."""
    _make(root)
    task = ["-cf", "-", *names] if names else ["--no-same-owner", "--no-same-permissions", "-xf", "-"]
    command = ["tar", "-C", str(root), "--no-xattrs", *task]
    variables = {"PATH": SYSTEM_PATH, "COPYFILE_DISABLE": "1"}  # or macOS would add a file beside each
    with stream:
        ends = (subprocess.DEVNULL, stream.fileno()) if names else (stream.fileno(), subprocess.DEVNULL)
        done = subprocess.run(command, env=variables, stdin=ends[0], stdout=ends[1], stderr=subprocess.PIPE)
        while not (names or done.returncode) and stream.recv(2**16):  # the archive's padding
            pass
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip()[-1000:])


def _make(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)


def _exists(path: Path) -> bool:
    return path.exists()
