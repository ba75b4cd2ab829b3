"""Makes every library in the process use the same proxy, and trust the same certificate authorities.

Each reads the environment in a way of its own, so the variables are rewritten in the one form that all of them take.
"""

import os
import re
import ssl
from urllib.request import getproxies_environment

from nightdesk.shared.errors import UserError


def prepare() -> None:
    _authorities()
    found = getproxies_environment()
    for scheme in ("http", "https"):
        if proxy := found.get(scheme) or found.get("all"):
            _export(f"{scheme}_proxy", proxy if "://" in proxy else f"http://{proxy}")
    if "all" in found:
        _export("all_proxy", "")
    if "no" in found:
        _export("no_proxy", _exempt(found["no"]))


def _authorities() -> None:
    """Without SSL_CERT_FILE, httpx and litellm would use a list of their own, which lacks a company's authority."""
    if named := os.environ.get("SSL_CERT_FILE"):
        if not os.path.isfile(named):
            raise UserError(f"SSL_CERT_FILE names {named}, which is no file. Unset it to use the system's authorities")
    elif not os.environ.get("SSL_CERT_DIR") and os.path.isfile(system := ssl.get_default_verify_paths().openssl_cafile):
        os.environ["SSL_CERT_FILE"] = system


def _exempt(text: str) -> str:
    """httpx fails on an IPv6 range or on brackets, and few take `*.example.com`."""
    entries = [entry for entry in re.split(r"[,\s]+", text) if entry and not re.search(":.*/", entry)]
    plain = (re.sub(r"^\*(?=\.)|^\[|\](:\d+)?$", "", entry) for entry in entries)
    return "*" if "*" in entries else ",".join(dict.fromkeys(plain))


def _export(name: str, value: str) -> None:
    os.environ[name] = os.environ[name.upper()] = value
