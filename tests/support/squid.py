"""A company's proxy: Debian's squid on loopback. With a certificate authority of the company's own."""

import datetime
import ipaddress
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.programs import free_port, missing
from tests.support.service import eventually

USER, PASSWORD = "night desk", "p@ss:w/rd"  # which an address has to escape

_CONFIG = """\
http_port 127.0.0.1:{port}
visible_hostname proxy.corp.test
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
pid_filename none
cache deny all
cache_mem 0
cache_log {folder}/cache.log
logformat short %>Hs %rm %ru
access_log stdio:{folder}/access.log short
netdb_filename none
pinger_enable off
shutdown_lifetime 0 seconds
max_filedescriptors 1024
auth_param basic program {folder}/check
acl known proxy_auth REQUIRED
acl ours dstdomain -n {names}
http_access deny !ours
{login}
http_access allow all
"""
_CHECK = """\
#!/bin/sh
while read -r line; do if [ "$line" = '{line}' ]; then echo OK; else echo ERR; fi; done
"""


class Squid:
    """It alone knows the names in `hosts`, so whatever reaches one of them went through it. It serves no other name.

    `hosts` is a list of names for 127.0.0.1, or maps names to addresses. `prefix` starts it in a network namespace,
    as in ["ip", "netns", "exec", NAME]. With `login`, it answers 407 to whoever lacks the credentials in `url`.
    """

    def __init__(self, hosts, *, login=True, prefix=()):
        if not (program := shutil.which("squid", path=f"{os.environ['PATH']}:/usr/sbin")):
            missing("squid is not installed: apt install squid, or brew install squid")
        hosts = hosts if isinstance(hosts, dict) else dict.fromkeys(hosts, "127.0.0.1")
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="nightdesk-squid-")), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{f'{quote(USER)}:{quote(PASSWORD, safe=str())}@' * login}{self.address}"
        values = {"port": self.port, "folder": self.folder, "names": " ".join(hosts)}
        (self.folder / "squid.conf").write_text(_CONFIG.format(**values, login="http_access deny !known" * login))
        (self.folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        (self.folder / "check").write_text(_CHECK.format(line=f"{quote(USER)} {PASSWORD}"))
        (self.folder / "check").chmod(0o755)
        self.folder.chmod(0o777)  # started by root, it becomes another user
        command = [*prefix, program, "-N", "-n", f"nd{self.port}", "-f", self.folder / "squid.conf"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
        eventually(lambda: "Accepting HTTP" in self._read("cache.log") or self.process.poll() is not None)
        assert self.process.poll() is None, self._read("cache.log")

    def environment(self):
        """As a company sets it, in both cases, with nothing exempt."""
        named = {"http_proxy": self.url, "https_proxy": self.url, "all_proxy": "", "no_proxy": ""}
        return named | {name.upper(): value for name, value in named.items()}

    def requests(self):
        """Lines such as "200 CONNECT forge.corp.test:443". A tunnel is listed only once it has closed."""
        return self._read("access.log").splitlines()

    def _read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        shutil.rmtree(self.folder)


class Authority:
    """`file` is what SSL_CERT_FILE would name. `context` serves `names`, with the key and certificate in `chain`."""

    def __init__(self, folder, names):
        own, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        root = _signed("Company CA", own, own, x509.BasicConstraints(True, None), usage)
        leaf = _signed("server", key, own, x509.SubjectAlternativeName(list(map(_alternative, names))))
        private = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        self.file, self.chain = folder / "company-ca.pem", folder / "server.pem"
        self.file.write_bytes(root)
        self.chain.write_bytes(key.private_bytes(*private) + leaf)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(self.chain)


def _alternative(name):
    return x509.IPAddress(ipaddress.ip_address(name)) if name[0].isdigit() else x509.DNSName(name)


def _signed(subject, key, issuer, *extensions):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("Company CA", subject))
    builder = x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number(), now - day, now + day)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=not isinstance(extension, x509.SubjectAlternativeName))
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    builder = builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), False)
    return builder.sign(issuer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
