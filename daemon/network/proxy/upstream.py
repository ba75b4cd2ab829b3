"""How the proxy reaches a host: directly, or through the company proxy that the daemon's environment names."""

import asyncio
import base64
import contextlib
import errno
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

from nightdesk.daemon.network import trust
from nightdesk.daemon.network.addresses import look_up
from nightdesk.daemon.network.proxy.messages import Request, read_response
from nightdesk.daemon.network.proxy.wire import Wire
from nightdesk.daemon.network.targets import Address, ProxyError, Target

CONNECT_SECONDS = 30
ADDRESS_SECONDS = 10


class RelayError(ProxyError):
    """The company's proxy is set wrongly, or has refused."""


@dataclass(frozen=True)
class Relay:
    """A company's proxy."""

    place: Target
    secure: bool
    credentials: str = field(repr=False)  # in base64, or empty

    def signed(self, request: Request) -> Request:
        return request.having("Proxy-Authorization", f"Basic {self.credentials}") if self.credentials else request

    def refusal(self, target: Target, status: int) -> ProxyError:
        advice = ". Check the user and password in the daemon's proxy variables" if status == 407 else ""
        return RelayError(502, f"can't reach {target}: the company's proxy answered {status}{advice}")


def relay_for(target: Target, *, tunnel: bool) -> Relay | None:
    """Return the company's proxy for this target, or None. The variables are read as curl reads them."""
    named = getproxies_environment()
    scheme = next((each for each in ("https" if tunnel else "http", "all") if each in named), None)
    if not scheme or any(_exempts(entry, target) for entry in named.get("no", "").lower().replace(",", " ").split()):
        return None
    try:
        url = urlsplit(named[scheme].strip() if "://" in named[scheme] else f"http://{named[scheme].strip()}")
        place = Target.parse(url.netloc.rpartition("@")[2], {"http": 80, "https": 443}[url.scheme])
    except (ValueError, KeyError):
        raise RelayError(502, f"the daemon's {scheme}_proxy is not an http:// or https:// address") from None
    pair = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
    return Relay(place, url.scheme == "https", base64.b64encode(os.fsencode(pair)).decode())


def _exempts(entry: str, target: Target) -> bool:
    entry = entry.removesuffix(f":{target.port}") if entry.count(":") == 1 or "]:" in entry else entry
    with contextlib.suppress(ValueError):
        return ip_address(target.host) in ip_network(entry.strip("[]"), strict=False)
    return entry == "*" or f".{target.host}".endswith("." + entry.lstrip("*").strip("."))


async def reach(
    target: Target, addresses: list[Address], relay: Relay | None, on_progress: Callable[[], None], *, tunnel: bool
) -> Wire:
    """Connect to one of the checked addresses, or else to the relay and, if `tunnel`, through it to the target."""
    whom, failure = (f"the company's proxy for {target}", RelayError) if relay else (str(target), ProxyError)
    with contextlib.ExitStack() as on_failure:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                place = relay.place if relay else target
                wire = Wire(await _connect(await look_up(place) if relay else addresses, place.port), on_progress)
                on_failure.callback(wire.close)
                if relay and relay.secure:
                    await secure(wire, relay.place)
                if relay and tunnel:
                    request = Request("HTTP/1.1", (("Host", str(target)),), "CONNECT", target, str(target))
                    await wire.send(relay.signed(request).head())
                    if (status := (await read_response(wire)).status) // 100 != 2:
                        raise relay.refusal(target, status)
        except socket.gaierror:
            raise failure(502, f"can't reach {whom}: the name was not found") from None
        except OSError as error:
            raise failure(502, f"can't reach {whom}: {os.strerror(error.errno or errno.ETIMEDOUT)}") from None
        except (EOFError, ValueError):
            raise failure(502, f"can't reach {whom}: it did not answer in HTTP") from None
        on_failure.pop_all()
    return wire


async def secure(wire: Wire, target: Target) -> None:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await wire.start_tls(await trust.client_context(), target.host)
    except ssl.SSLCertVerificationError as error:
        advice = "For a private authority, set SSL_CERT_FILE for the daemon"
        cause = error.verify_message.rstrip(".")
        raise ProxyError(502, f"the certificate of {target} is refused: {cause}. {advice}") from None
    except OSError as error:
        cause = getattr(error, "reason", None) or str(error) or "timed out"
        raise ProxyError(502, f"can't speak TLS with {target}: {cause}") from None


async def _connect(addresses: list[Address], port: int) -> socket.socket:
    failure: OSError = socket.gaierror()
    for address in addresses:
        with contextlib.ExitStack() as on_failure:
            try:
                family = socket.AF_INET if address.version == 4 else socket.AF_INET6
                connection = on_failure.enter_context(socket.socket(family))
                connection.setblocking(False)
                async with asyncio.timeout(ADDRESS_SECONDS):
                    await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
            except OSError as error:
                failure = error
            else:
                on_failure.pop_all()
                return connection
    raise failure
