"""Makes every library in the process use the same proxy, and trust the same certificate authorities.

Each reads the environment in a way of its own, so the variables are rewritten in the one form that all of them take.
"""

import os
import re
import ssl
from contextlib import suppress
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from nightdesk.shared.base.errors import UserError

_PAST = r"://.*[/?#].*@"  # a password that runs on past what is read as the host


def prepare() -> None:
    _authorities()
    found = getproxies_environment()
    exempt = _exempt(found.get("no", ""))
    for scheme in ("http", "https"):
        if proxy := found.get(scheme) or found.get("all"):
            name = f"{scheme if scheme in found else 'all'}_proxy"
            _export(f"{scheme}_proxy", "" if exempt == "*" else _proxy(name, proxy))
    if "all" in found:
        _export("all_proxy", "")
    if "no" in found:
        _export("no_proxy", exempt)


def _proxy(name: str, text: str) -> str:
    """Return the proxy's checked address. An error does not repeat the address, which may hold a password."""
    address = text.strip() if "://" in text else f"http://{text.strip()}"
    schemes = ("http", "https", *(("socks5", "socks5h") if find_spec("socksio") else ()))  # as httpx takes them
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and not re.search(_PAST, address):
            return address
    raise UserError(
        f"{name} (or {name.upper()}) must be an HTTP proxy, as in http://user:password@proxy.corp.example:3128. "
        "In a password, write / as %2F, ? as %3F and # as %23"
    )


def _authorities() -> None:
    """Check SSL_CERT_FILE, or set it to the system's. Without it, httpx and litellm miss a company's authority."""
    if named := os.environ.get("SSL_CERT_FILE"):
        if not os.path.isfile(named):
            raise UserError(f"SSL_CERT_FILE names {named}, which is no file. Unset it to use the system's authorities")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(named)
        except OSError as error:
            pem = "it must be in PEM form. For a binary one: openssl x509 -inform der -in FILE"
            cause = pem if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"SSL_CERT_FILE names {named}, which can't be read: {cause}") from None
        os.environ["SSL_CERT_FILE"] = os.path.abspath(named)  # git runs in other folders
    elif not os.environ.get("SSL_CERT_DIR") and os.path.isfile(system := ssl.get_default_verify_paths().openssl_cafile):
        os.environ["SSL_CERT_FILE"] = system


def _exempt(text: str) -> str:
    """Simplify no_proxy: httpx fails on IPv6 ranges, brackets and ports that are no number; few take `*.name`."""
    entries = [entry for entry in re.split(r"[,;\s]+", text) if entry and not re.search(":.*/", entry)]
    plain = (re.sub(r"^\*(?=\.)|^\[|\](:\d+)?$|:\*$", "", entry) for entry in entries)
    return "*" if "*" in entries else ",".join(dict.fromkeys(plain))


def _export(name: str, value: str) -> None:
    os.environ[name] = os.environ[name.upper()] = value
