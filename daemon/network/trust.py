"""Certificate authorities: those that the daemon trusts, and those that its sandboxes do."""

import contextlib
import functools
import os
import re
import ssl
import tempfile
import threading
from pathlib import Path

from nightdesk.daemon.system import in_thread

BUNDLES = [
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem"),
]
# Many tools bring authorities of their own, and each has its own way to be told of more.
VARIABLES = [
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"),
    *("CARGO_HTTP_CAINFO", "DENO_CERT", "AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS"),
]
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_loading = threading.Lock()  # it is slow, and a job's first connections come together


@functools.cache
def machines_authorities() -> str:
    """Return the system's certificates and those in SSL_CERT_FILE and SSL_CERT_DIR, but no key stored with them."""
    folders = filter(None, os.environ.get("SSL_CERT_DIR", "").split(":"))
    files = [*BUNDLES, ssl.get_default_verify_paths().openssl_cafile, os.environ.get("SSL_CERT_FILE", "")]
    files += [str(path) for folder in folders for path in Path(folder).glob("*.[0-9]")]
    found: list[str] = []
    for file in files:
        with contextlib.suppress(OSError):
            found += _CERTIFICATE.findall(Path(file).read_text("ascii", "ignore"))
    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(found))


async def client_context() -> ssl.SSLContext:
    def once() -> ssl.SSLContext:
        with _loading:
            return _verifier()

    return await in_thread(once)


@functools.cache
def _verifier() -> ssl.SSLContext:
    """Return a client's TLS context without the strict checks of newer Pythons, which many company authorities fail."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(["http/1.1"])
    if authorities := machines_authorities():
        context.load_verify_locations(cadata=authorities)
    return context


@functools.lru_cache(64)
def server_context(certificate: str) -> ssl.SSLContext:
    """Return the TLS context in which the proxy presents this certificate. `ssl` reads a key only from a file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context
