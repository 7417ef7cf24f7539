"""The federation's certificate authority, the server's certificates, and the operator's secret."""

import secrets
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedshift.deployment.bundle import PRIVATE, Address
from fedshift.deployment.processes import LOOPBACK
from fedshift.deployment.signing import new_key
from fedshift.errors import InputError
from fedshift.support.files import write_atomically

AUTHORITY, AUTHORITY_KEY = "authority.crt", "authority.key"
CERTIFICATE, CERTIFICATE_KEY = "server.crt", "server.key"  # nginx's, which sites see
LINK_CERTIFICATE, LINK_KEY = "link.crt", "link.key"  # the SuperLink's, which cannot reload one
SECRET = "operator.secret"
SECRET_HEADER = "fedshift-operator"
LONG_LIFE = timedelta(days=3650)
LIFETIME = timedelta(days=90)
RENEWED_WITH = timedelta(days=30)  # left
CLOCK_MARGIN = timedelta(days=1)


def create_authority(folder: Path) -> None:
    _write_key(new_key(), folder / AUTHORITY_KEY)


def renew(folder: Path, address: Address) -> None:
    """A new key and certificate for the public address.

    The authority is extended too. It keeps its key, which is what sites trust.
    """
    signer = _authority_key(folder / AUTHORITY_KEY)
    only_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    authority = (
        _certificate("fedshift authority", signer, LONG_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(only_certificates, critical=True)
        .sign(signer, hashes.SHA384())
    )
    write_atomically(folder / AUTHORITY, authority.public_bytes(Encoding.PEM))
    name = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
    _issue(folder, CERTIFICATE, CERTIFICATE_KEY, [name], LIFETIME)


def prepare_link(folder: Path) -> None:
    """For the loopback hop, until the server stops."""
    _issue(folder, LINK_CERTIFICATE, LINK_KEY, [], LONG_LIFE)
    write_atomically(folder / SECRET, secrets.token_hex(32), PRIVATE)


def expiry(folder: Path) -> datetime:
    return x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes()).not_valid_after_utc


def is_due(folder: Path) -> bool:
    return expiry(folder) - datetime.now(UTC) < RENEWED_WITH


def _issue(
    folder: Path, file: str, key_file: str, names: list[x509.GeneralName], lifetime: timedelta
) -> None:
    signer, key = _authority_key(folder / AUTHORITY_KEY), new_key()
    names = [*names, x509.DNSName("localhost"), x509.IPAddress(ip_address(LOOPBACK))]
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        _certificate("fedshift server", key, lifetime)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(dict.fromkeys(names)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signer, hashes.SHA384())
    )
    _write_key(key, folder / key_file)  # first: a running server reloads on a new certificate
    write_atomically(folder / file, certificate.public_bytes(Encoding.PEM))


def _authority_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (FileNotFoundError, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is missing or damaged. Restore it, or make a new server folder.")
    return key


def _certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=fedshift authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_MARGIN,
        not_valid_after=now + lifetime,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _write_key(key: ec.EllipticCurvePrivateKey, path: Path) -> None:
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(path, private, PRIVATE)
