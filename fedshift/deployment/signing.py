"""A site's P-384 key: making it, signing with it, and the fingerprint that people compare.

A public key travels as PEM, the form in which Flower and the server's registry hold it.
"""

import hashlib
import re
from contextlib import suppress

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedshift.errors import InputError

FINGERPRINT_DIGITS = 40
# The same key signs times for Flower, and no signature may serve as one of those.
PURPOSE = b"fedshift site\0"
ALGORITHM = ec.ECDSA(hashes.SHA384())


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def private_text(key: ec.EllipticCurvePrivateKey) -> str:
    plain = serialization.NoEncryption()
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, plain).decode()


def read_private(text: bytes) -> ec.EllipticCurvePrivateKey:
    """Raises ValueError for anything but what `private_text` writes."""
    with suppress(TypeError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(text, password=None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise ValueError("not a site's private key")


def public_bytes(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def read_public(public: bytes) -> ec.EllipticCurvePublicKey:
    """Raises ValueError for anything but a P-384 public key."""
    with suppress(UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(public)
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1):
            return key
    raise ValueError("not a site's public key")


def sign(key: ec.EllipticCurvePrivateKey, data: bytes) -> bytes:
    return key.sign(PURPOSE + data, ALGORITHM)


def verify(public: bytes, signature: bytes, data: bytes) -> bool:
    """False also if `public` is no key."""
    try:
        read_public(public).verify(signature, PURPOSE + data, ALGORITHM)
    except (InvalidSignature, ValueError):
        return False
    return True


def fingerprint(public: bytes) -> str:
    """The start of the key's SHA-256, as DER, in groups that can be read out over the phone."""
    der = read_public(public).public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return _grouped(hashlib.sha256(der).hexdigest()[:FINGERPRINT_DIGITS])


def authority_fingerprint(certificate: str) -> str:
    """What a site and the coordinator compare, to know that a bundle is the one that was sent."""
    key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    return fingerprint(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))


def parse_fingerprint(text: str) -> str:
    """As `fingerprint` spells it, from any case and any grouping."""
    digits = re.sub(r"[\s:-]", "", text).lower()
    if not re.fullmatch(rf"[0-9a-f]{{{FINGERPRINT_DIGITS}}}", digits):
        raise InputError(
            f"{text!r} is not a fingerprint, which has {FINGERPRINT_DIGITS} hexadecimal digits. "
            "Each site sees its own when it starts."
        )
    return _grouped(digits)


def _grouped(digits: str) -> str:
    return "-".join(digits[start : start + 5] for start in range(0, len(digits), 5))
