"""Where a job may connect. Pure: nothing here looks up a name or opens a socket."""

import contextlib
import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from nightdesk.daemon.isolation import Network

Address = IPv4Address | IPv6Address

# Spelled out, because `is_global` differs between Python releases. The first match names the address.
RANGES = {
    "an unspecified address": "0.0.0.0/8 ::/128",
    "a loopback address": "127.0.0.0/8 ::1/128",
    "a private address": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7",
    "a link-local address": "169.254.0.0/16 fe80::/10",
    "a cloud's metadata address": "168.63.129.16/32",  # Azure's lies in a public range
    "a carrier-grade NAT address": "100.64.0.0/10",
    "a multicast address": "224.0.0.0/4 ff00::/8",
    "a reserved address": "192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 "
    "240.0.0.0/4 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20",
}
REFUSED = [(ip_network(block), kind) for kind, blocks in RANGES.items() for block in blocks.split()]
NAT64 = IPv6Network("64:ff9b::/96")
NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


@dataclass(frozen=True)
class Target:
    host: str  # a name in lower case without a final dot, or an address in its usual form
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int | None = None) -> "Target":
        """Parse HOST or HOST:PORT, or raise `ValueError`."""
        host, port = _split(authority)
        if not (port := port or default_port):
            raise ValueError("the port is missing")
        return cls(_host(host), port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def problem(network: Network) -> str | None:
    """Return a message about the first malformed entry in the network's settings, or None."""
    for entry in network.allow_hosts:
        try:
            _pattern(entry)
        except ValueError:
            return f"sandbox.allow_hosts can't hold {entry!r}: give example.com or *.example.com, with no port."
    for entry in network.allow_private:
        try:
            _exception(entry)
        except ValueError:
            return (
                f"sandbox.allow_private can't hold {entry!r}: give a host name, an address or a range such as "
                "10.1.0.0/16, with an optional :port (for IPv6, [fd00::1]:443)."
            )
    for entry in network.allow_tcp:
        try:
            Target.parse(entry)
        except ValueError:
            return f"A TCP destination can't be {entry!r}: give HOST:PORT, with a port from 1 to 65535."
    return None


def name_refusal(network: Network, target: Target) -> str | None:
    """Return why the host's name is refused, or None. Check before any lookup, since a lookup can leak data."""
    for pattern in map(_pattern, network.allow_hosts):
        if target.host == pattern or (pattern.startswith(".") and target.host.endswith(pattern)):
            return None
    return f"{target.host} is not listed in sandbox.allow_hosts" if network.allow_hosts else None


def address_refusal(
    network: Network, target: Target, address: Address, *, own: bool = False, public: bool = False
) -> str | None:
    """Return why an address of `target` is refused, or None. `own`: it is this machine's. `public`: the job is."""
    if not (kind := private_kind(address) or ("this machine's own address" if own else None)):
        return None
    if public:
        return f"{target} is {kind}, and sandbox.allow_private does not apply to public sessions"
    for place, port in map(_exception, network.allow_private):
        listed = place == target.host if isinstance(place, str) else _unmapped(address) in place
        if listed and port in (None, target.port):
            return None
    return f"{target} is {kind} and is not listed in sandbox.allow_private"


def private_kind(address: Address) -> str | None:
    """Return what kind of private address this is, in words, or None for a public address."""
    address = destination(address)
    return next((kind for block, kind in REFUSED if address in block), None)


def destination(address: Address) -> Address:
    """Return the IPv4 address that an IPv4-mapped, NAT64 or 6to4 address leads to, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in NAT64:
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or _unmapped(address)


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address


def _split(text: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?:\[([^\]]*:[^\]]*)\]|([^:\[\]]+))(?::([0-9]{1,5}))?", text)
    if not found or not 0 < int(found[3] or 1) < 65536:
        raise ValueError("expected a host and a port from 1 to 65535")
    return found[1] or found[2], int(found[3]) if found[3] else None


def _host(text: str) -> str:
    if ":" in text and "%" not in text:
        with contextlib.suppress(ValueError):
            return str(IPv6Address(text))
    if not (text.isascii() and NAME.fullmatch(name := text.lower().removesuffix("."))):
        raise ValueError("the host is neither a name nor an address")
    return name


def _listed_host(text: str) -> str:
    """Parse a host from a setting, where a name that ends in a number must be a valid address."""
    host = _host(text)
    return str(ip_address(host)) if host.rpartition(".")[2].isdigit() else host


def _pattern(entry: str) -> str:
    """Return the entry's host, or for a wildcard its ending with the dot."""
    return "." + _listed_host(entry[2:]) if entry.startswith("*.") else _listed_host(entry)


def _exception(entry: str) -> tuple[str | IPv4Network | IPv6Network, int | None]:
    with contextlib.suppress(ValueError):
        return ip_network(entry), None
    place, port = _split(entry)
    with contextlib.suppress(ValueError):
        return ip_network(place), port
    return _listed_host(place), port


class ProxyError(Exception):
    """An error that the proxy answers with itself. Its cause is one line."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status

    def response(self) -> bytes:
        """Return the HTTP response. The cause is in the reason phrase too: that is all a failed CONNECT shows."""
        text = re.sub("[^ -~]", "?", f"Nightdesk sandbox: {self}")
        head = f"HTTP/1.1 {self.status} {text}\r\nContent-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\n"
        return f"{head}Connection: close\r\n\r\n{text}\n".encode()
