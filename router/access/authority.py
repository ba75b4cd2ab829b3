"""The certificate authority that only sandboxes trust, so that their proxy can read HTTPS requests."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_USES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
_MORE_USES = ("key_cert_sign", "crl_sign", "encipher_only", "decipher_only")
_SKEW, _LIFE = timedelta(days=7), timedelta(days=365)


class Authority:
    """A certificate authority whose key is derived from `seed`, so all routers share it and nothing is stored."""

    def __init__(self, seed: bytes) -> None:
        self._key = ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())
        self._id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _name(f"Nightdesk sandbox authority {self._id.digest.hex()[:8]}")
        draft = (
            x509.CertificateBuilder(subject_name=self._name, serial_number=1)
            .not_valid_before(datetime(2020, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(2120, 1, 1, tzinfo=UTC))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage("key_cert_sign", "crl_sign"), critical=True)
        )
        self.certificate = self._signed(draft, self._key)

    def issue(self, host: str, now: float) -> str:
        """Return a PEM certificate for this host alone, then its key. It has all that strict clients ask for."""
        key, today = ec.generate_private_key(ec.SECP256R1()), datetime.fromtimestamp(now, UTC)
        draft = (
            x509.CertificateBuilder(subject_name=_name("Nightdesk sandbox proxy"))
            .serial_number(x509.random_serial_number())
            .not_valid_before(today - _SKEW)
            .not_valid_after(today + _LIFE)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage("digital_signature"), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([_subject(host)]), critical=False)
        )
        return self._signed(draft, key) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()

    def _signed(self, draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
        certificate = (
            draft.issuer_name(self._name)
            .public_key(key.public_key())
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._id), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(Encoding.PEM).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _usage(*uses: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{use: use in uses for use in (*_USES, *_MORE_USES)})
