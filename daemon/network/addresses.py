"""Looks up host names from this machine, and tells whether an address is the machine's own."""

import asyncio
import errno
import socket
import time
from ipaddress import ip_address

from nightdesk.daemon.isolation import Network
from nightdesk.daemon.network.targets import Address, Target, address_refusal, destination, private_kind
from nightdesk.daemon.system import in_thread

KEPT_SECONDS = 10  # for which a lookup's answer is used again
RELAYED_SECONDS = 3  # for a lookup that the company's proxy can do instead
SILENT_SECONDS = 300  # for which a name that got no answer is not asked for again
_LOCAL_ENDINGS = ("localhost", "localdomain", "local", "internal", "intranet", "private", "corp", "home", "lan", "arpa")
_SOME_PRIVATE = ip_address("100::")  # in a range for discarding, so only an exception by name covers it
_silent: dict[str, float] = {}
_lookups: dict[Target, asyncio.Task[list[Address]]] = {}


async def look_up(target: Target) -> list[Address]:
    """Return the target's addresses, or raise `socket.gaierror`.

    Callers share a lookup. npm opens hundreds of connections at once, and a name server drops such a burst.
    """

    def forget(lookup: asyncio.Task[list[Address]]) -> None:
        if lookup.cancelled() or lookup.exception():
            del _lookups[target]
        else:
            lookup.get_loop().call_later(KEPT_SECONDS, _lookups.pop, target)

    if target not in _lookups:
        _lookups[target] = asyncio.create_task(in_thread(lambda: _resolve(target.host, target.port)))
        _lookups[target].add_done_callback(forget)
    return await asyncio.shield(_lookups[target])


async def look_up_relayed(target: Target) -> list[Address]:
    """Return the addresses to check for a target that the company's proxy will connect to.

    That proxy may pick any of them, so the private ones stand for all. The list is empty if only the proxy can resolve
    the name.
    """
    if time.monotonic() < _silent.get(target.host, 0):
        return []
    try:
        found = await asyncio.wait_for(look_up(target), RELAYED_SECONDS)
    except TimeoutError:
        if len(_silent) > 1000:
            _silent.clear()
        _silent[target.host] = time.monotonic() + SILENT_SECONDS
        return []
    except socket.gaierror:
        return []
    return [address for address in found if private_kind(address) or is_own(address)] or found


def looks_private(target: Target) -> bool:
    """Return whether the name is one word, has an ending kept for local use, or could be read as an address."""
    ending = target.host.rpartition(".")[2]
    return ending == target.host or ending in _LOCAL_ENDINGS or ending[0].isdigit()


def unresolved_refusal(network: Network, target: Target, *, public: bool) -> str | None:
    """Return why a name that only the company's proxy can resolve is refused, or None."""
    refusal = address_refusal(network, target, _SOME_PRIVATE, public=public) if looks_private(target) else None
    return refusal and refusal.replace(str(private_kind(_SOME_PRIVATE)), "a local name")


def is_address(host: str) -> bool:
    try:
        return bool(ip_address(host))
    except ValueError:
        return False


def without_lookup(target: Target) -> list[Address]:
    """Return the target's addresses if its host is `localhost` or an address in any spelling, or else nothing."""
    try:
        return _resolve(target.host, target.port, 0 if target.host == "localhost" else socket.AI_NUMERICHOST)
    except socket.gaierror:
        return []


def _resolve(host: str, port: int, flags: int = 0) -> list[Address]:
    """Return the host's addresses with IPv4 first, because a broken IPv6 route is common and fails slowly."""
    found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM, flags=flags)
    return sorted((ip_address(entry[4][0]) for entry in found), key=lambda address: address.version)


def is_own(address: Address) -> bool:
    """Return whether a public address is on one of this machine's interfaces. No packet is sent."""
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
            raise  # the check could not be made, so the connection must fail
        return False
