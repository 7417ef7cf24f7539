"""Who a real site is to its peers, and which of them it has agreed to trust."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.deployment import signing
from fedshift_client.terms import Terms

KEY = "key"  # of the node config: the file that holds the private key


@dataclass(frozen=True)
class Identity:
    key: ec.EllipticCurvePrivateKey = field(repr=False)
    pins: frozenset[str] = frozenset()  # the fingerprints of peers

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> "Identity | None":
        """None for a node that was not started with a key, as in a simulation."""
        if KEY not in node_config:
            return None
        key = signing.read_private(Path(node_config[KEY]).read_bytes())
        return cls(key, Terms.of(node_config).pins)

    @property
    def public(self) -> bytes:
        return signing.public_bytes(self.key.public_key())

    def sign(self, data: bytes) -> bytes:
        return signing.sign(self.key, data)
