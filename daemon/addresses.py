"""What a name leads to, as seen from this machine."""

import errno
import socket
from ipaddress import ip_address

from .network import Address, Target, destination, private_kind
from .system import in_thread


async def look_up(target: Target) -> list[Address]:
    """Raises `socket.gaierror`."""
    return await in_thread(lambda: _resolve(target.host, target.port))


def without_lookup(target: Target) -> list[Address]:
    """Its addresses, if it is an address in any spelling, or `localhost`."""
    try:
        return _resolve(target.host, target.port, 0 if target.host == "localhost" else socket.AI_NUMERICHOST)
    except socket.gaierror:
        return []


def _resolve(host: str, port: int, flags: int = 0) -> list[Address]:
    """IPv4 comes first, because a broken IPv6 route is common and fails slowly."""
    found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM, flags=flags)
    return sorted((ip_address(entry[4][0]) for entry in found), key=lambda address: address.version)


def is_own(address: Address) -> bool:
    """Whether a public address is on one of this machine's interfaces. It asks the kernel, and sends nothing."""
    if private_kind(address):
        return False
    address = destination(address)
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            if address.version == 4:  # or the source would be its subnet's primary address
                probe.bind((str(address), 0))
            probe.connect((str(address), 9))  # binding is no proof where ip_nonlocal_bind is set
            return ip_address(probe.getsockname()[0]) == address
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRINUSE):
            raise  # no answer, so no connection
        return False
