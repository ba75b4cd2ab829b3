"""The bubblewrap sandbox: Linux namespaces around read-only system folders."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nightdesk.daemon.isolation import (
    SYSTEM_PATH,
    Exposure,
    Folders,
    RefusedError,
    copied_folders,
    environment,
    supervisor_command,
)
from nightdesk.daemon.network import trust
from nightdesk.daemon.sandboxes import cgroups, processes, proxy_socket
from nightdesk.daemon.sandboxes.docker import volume
from nightdesk.daemon.sandboxes.limits import usage
from nightdesk.daemon.system import remove_tree
from nightdesk.daemon.workspace import working_copy

NAMESPACES = [
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
    *("--unshare-cgroup-try", "--as-pid-1", "--cap-drop", "ALL"),
    *("--uid", "1000", "--gid", "1000", "--hostname", "sandbox"),
    *("--proc", "/proc", "--dev", "/dev"),
]
SYSTEM = ["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"]
# What programs need in order to run, and nothing that could hold a credential.
ETC = [
    *("alternatives", "ld.so.cache", "localtime", "os-release", "protocols", "services", "mime.types"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "fonts", "java", "java-*", "maven/m2.conf"),
    "chromium.d/README",  # Debian's launcher fails if that folder is empty
]
CA_VARIABLES = ["SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"]  # REQUESTS_CA_BUNDLE would override pip --cert
OWN = Path("/run/session")
OTHERWISE = "or set NIGHTDESK_SANDBOX__KIND=host to run commands without a sandbox."


class Bubblewrap:
    kind = "bubblewrap"
    isolated = True

    def __init__(self, exposure: Exposure) -> None:
        self._exposure = exposure
        self._program = shutil.which("bwrap")

    def problem(self) -> str | None:
        if sys.platform != "linux":
            return f"No sandbox is available: bubblewrap needs Linux, so run Nightdesk there, {OTHERWISE}"
        if not self._program:
            return f"No sandbox is available: install bubblewrap (apt install bubblewrap), {OTHERWISE}"
        if cause := folder_problem(self._exposure):
            return cause
        command = [self._program, *NAMESPACES, *self._system(), "/bin/sh", "-c", "true"]
        try:
            subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
        except subprocess.CalledProcessError as error:
            cause = " ".join(error.stderr.decode(errors="replace").split())
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = type(error).__name__
        else:
            return None
        return (
            f"bubblewrap is installed but can't start a sandbox ({cause}): let it create user namespaces "
            f"(on Ubuntu 24.04, with an AppArmor profile for bwrap), {OTHERWISE}"
        )

    def inside(self, root: Path) -> Folders:
        def unless_taken(usual: Path) -> Path:
            """Return `usual`, or another path if it overlaps a shown folder, where a job could swap it for a link."""
            taken = any(_overlap(shown, usual) for shown in (*self._exposure.mounts, *self._exposure.folders))
            return OWN / usual.name if taken else usual

        workspace, home = unless_taken(Path("/workspace")), unless_taken(Path("/home/worker"))
        return Folders(workspace, home, OWN / "spool", OWN / "control", OWN / "base")

    def place(self, root: Path) -> None:
        volume.move_out(root)
        working_copy.give(root, os.geteuid(), os.getegid())  # an earlier sandbox may have been a container

    def start(self, root: Path, prefix: str) -> str:
        if not self._program:
            raise RefusedError(self.problem())
        outside, inside = Folders.under(root), self.inside(root)
        # Mounts may lie under /tmp, so each sandbox gets a new one that no job has touched.
        for stale in root.glob("tmp-*"):
            remove_tree(stale)
        (tmp := root / f"tmp-{prefix}").mkdir()
        arguments = [*NAMESPACES, *self._system(), *_identity(outside.control, inside.home)]
        arguments += ["--bind", str(tmp), "/tmp", "--symlink", "/tmp", "/var/tmp"]
        arguments += self._shown(self._program)
        for name in ("workspace", "home", "spool", "control", "base"):
            option = "--ro-bind" if name in ("control", "base") else "--bind"
            arguments += [option, str(getattr(outside, name)), str(getattr(inside, name))]
        command = [self._program, *arguments, "--remount-ro", "/", *supervisor_command(inside, prefix)]
        return str(processes.launch(command, environment(inside, self._exposure) | self._trust()))

    def listen(self, root: Path, handle: str, port: int) -> socket.socket | None:
        # The handle is bwrap itself, which stays outside. Its one child is the sandbox's process 1.
        children = Path(f"/proc/{handle}/task/{handle}/children").read_text().split()
        if not children or bytes(Folders.under(root).control) not in Path(f"/proc/{handle}/cmdline").read_bytes():
            raise ProcessLookupError("the sandbox has ended")
        return proxy_socket.listen_beside(int(children[0]), port)

    def end(self, handle: str, prefix: str, *, swept: bool = False) -> None:
        processes.end_group(int(handle), prefix)
        cgroups.remove(prefix)

    def copy(self, source: Path, root: Path, script: str) -> None:
        command, shown = (
            [str(self._program), *NAMESPACES, "--die-with-parent", *self._system()],
            copied_folders(source, root),
        )
        for folder, place, writable in shown:
            command += ["--bind" if writable else "--ro-bind", str(folder), place]
        command += ["/bin/sh", "-c", script, "sh", *(place for _, place, _ in shown)]
        done = subprocess.run(command, env={"PATH": SYSTEM_PATH}, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace")[-500:])

    def size(self, root: Path) -> int:
        return usage.of_folder(root)

    def remove(self, root: Path) -> None:
        volume.remove(root)

    def _trust(self) -> dict[str, str]:
        """Return variables that point pip, uv and Node at this machine's certificate authorities, not their own."""
        bundle = next((path for path in trust.BUNDLES if Path(path).is_file()), None)
        return dict.fromkeys(CA_VARIABLES, bundle) if bundle and self._exposure.network.enabled else {}

    def _system(self) -> list[str]:
        arguments = []
        for path in (Path("/", name) for name in SYSTEM):
            if path.is_symlink():
                arguments += ["--symlink", str(path.readlink()), str(path)]
            elif path.exists():
                arguments += self._read_only(path)
        for path in (path for pattern in ETC for path in Path("/etc").glob(pattern) if path.exists()):
            arguments += self._read_only(path)
        return arguments

    def _shown(self, program: str) -> list[str]:
        """Return arguments that mount the shown folders, outermost first, and cover the hidden paths in them."""
        mounts, hidden = self._exposure.mounts, self._exposure.hidden
        folders = [folder for folder in self._exposure.folders if not any(map(folder.is_relative_to, hidden))]
        secrets = [path for path in _outermost(hidden) if any(map(path.is_relative_to, folders))]
        for secret in secrets:
            with contextlib.suppress(OSError):  # a missing one needs a cover too, or a job could supply it
                secret.mkdir(mode=0o700, parents=True)
        secrets = [secret for secret in secrets if secret.exists()]

        def writable(path: Path) -> bool:
            return any(map(path.is_relative_to, folders)) and not any(map(path.is_relative_to, mounts))

        # A mount point can't be renamed. If the folders above one could, the next sandbox would be
        # built on whatever a job had put in their place.
        pinned = {parent for path in (*secrets, *mounts, *folders) for parent in path.parents if writable(parent)}
        arguments = []
        for path in sorted({*mounts, *folders, *pinned}):
            arguments += ["--bind", str(path), str(path)] if path in {*folders, *pinned} else self._read_only(path)
        for secret in secrets:
            arguments += _cover(secret, secret) + (["--remount-ro", str(secret)] if secret.is_dir() else [])
        # Mount points are pinned only within a mount namespace, so jobs must not be able to make another.
        if any(writable(path.parent) for path in (*secrets, *mounts, *folders)) and _can_disable_userns(program):
            arguments.append("--disable-userns")
        return arguments

    def _read_only(self, path: Path) -> list[str]:
        """Return arguments that mount `path` read-only, covering the hidden paths and the original workspace."""
        source = path.resolve()
        arguments = ["--ro-bind", str(source), str(path)]
        secrets = filter(None, (*self._exposure.hidden, self._exposure.workspace))
        for secret in _outermost([secret for secret in secrets if source in secret.parents and secret.exists()]):
            arguments += _cover(secret, path / secret.relative_to(source))
        return arguments


def folder_problem(exposure: Exposure) -> str | None:
    """Return why an allowed folder can't be shown in a sandbox, or None."""
    for folder in exposure.folders:
        if any(_overlap(folder, own) for own in (OWN, Path("/proc"), Path("/dev"))):
            return f"{folder} can't be an allowed folder, because a sandbox has its own: name a narrower one."
    return None


def _cover(secret: Path, place: Path) -> list[str]:
    """Return arguments that cover a folder with an empty one, or a file with a device that can't be opened."""
    return ["--tmpfs", str(place)] if secret.is_dir() else ["--ro-bind", "/dev/null", str(place)]


def _outermost(paths: Sequence[Path]) -> list[Path]:
    return sorted({path for path in paths if not any(other in path.parents for other in paths)})


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


@functools.cache
def _can_disable_userns(program: str) -> bool:
    manual = subprocess.run([program, "--help"], env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    return b"--disable-userns" in manual.stdout


def _identity(folder: Path, home: Path) -> list[str]:
    """Write and mount stand-ins for the files in /etc that would name the machine's users and hosts."""
    files = {
        "passwd": f"worker:x:1000:1000::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        "group": "worker:x:1000:\nnogroup:x:65534:\n",
        "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    }
    arguments = []
    for name, text in files.items():
        (folder / name).write_text(text)
        arguments += ["--ro-bind", str(folder / name), f"/etc/{name}"]
    return arguments
