"""Makes a socket on a sandbox's own loopback, from outside it. Linux only."""

import errno
import fcntl
import os
import signal
import socket
from collections.abc import Callable

NS_GET_USERNS = 0xB701  # ioctl_ns(2)
PATIENCE_SECONDS = 20


def listen_beside(pid: int, port: int) -> socket.socket:
    """Listens in the network namespace of `pid`. A socket stays in the namespace where it was made."""
    with open(f"/proc/{pid}/ns/net", "rb") as network, open(fcntl.ioctl(network, NS_GET_USERNS), "rb") as owner:
        listener = _socket_within(owner.fileno(), network.fileno())
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def _socket_within(*namespaces: int) -> socket.socket:
    """Make a socket inside these namespaces. A fork does it: joining needs a single thread, and can't be undone."""
    import ctypes  # for want of os.setns before Python 3.12; here, so that a Python without it still runs jobs

    setns = ctypes.CDLL(None, use_errno=True).setns

    def join(namespace: int) -> None:
        if setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns")

    ours, theirs = socket.socketpair()
    with ours, theirs:
        if not (child := os.fork()):
            _send_socket(theirs, join, namespaces)
        theirs.close()
        try:
            ours.settimeout(PATIENCE_SECONDS)
            status, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if not descriptors:
        code = int.from_bytes(status) or errno.EIO
        raise OSError(code, f"can't join the sandbox's network namespace: {os.strerror(code)}")
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])


def _send_socket(parent: socket.socket, join: Callable[[int], None], namespaces: tuple[int, ...]) -> None:
    """Join the namespaces, send the parent a socket, and exit. Runs in the fork, so it must take no lock."""
    try:
        for namespace in namespaces:
            join(namespace)
        made = socket.socket()
        socket.send_fds(parent, [b"\0"], [made.fileno()])
    except OSError as error:
        parent.send(bytes([error.errno or errno.EIO]))
    finally:
        os._exit(0)
