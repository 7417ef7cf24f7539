"""A real site's secret for a run's secure sums, its journal of them, and whom it trusts."""

import secrets
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fedshift.deployment import signing
from fedshift.deployment.bundle import PRIVATE
from fedshift.errors import Refusal
from fedshift.formats import Format
from fedshift.privacy.secure.group import FEWEST_SITES, Group
from fedshift.privacy.secure.masking import Party
from fedshift.protocol import Voucher
from fedshift_client.privacy import JOURNAL
from fedshift_client.privacy.masker import Masker
from fedshift_client.privacy.terms import Terms

KEY = "key"  # of the node config: the site's private key, as text


@dataclass(frozen=True)
class DiskJournal:
    """It outlasts a restart, after which the server might ask for the other share."""

    path: Path

    def get(self, key: str) -> str | None:
        with closing(sqlite3.connect(self.path)) as database:
            found = database.execute("SELECT value FROM journal WHERE key = ?", (key,)).fetchone()
        return str(found[0]) if found else None

    def setdefault(self, key: str, value: str) -> str:
        with closing(sqlite3.connect(self.path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS journal (key PRIMARY KEY, value)")
            database.execute("INSERT OR IGNORE INTO journal VALUES (?, ?)", (key, value))
        return str(self.get(key))


def site_masker(folder: Path, run: str, config: Mapping[str, Any], terms: Terms) -> Masker:
    if KEY not in config:
        raise Refusal("It has no key for secure sums. Use `fedshift client start`.")
    key = signing.read_private(config[KEY].encode())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / JOURNAL).touch(PRIVATE)
    journal, identity = DiskJournal(folder / JOURNAL), signing.public_bytes(key.public_key())
    journal.setdefault("format", str(Format.JOURNAL.version))
    secret = bytes.fromhex(journal.setdefault("secret", secrets.token_hex(32)))

    def sign(voucher: Voucher) -> Voucher:
        signature = signing.sign(key, _signed_text(voucher, run)).hex()
        pins = bool(terms.pins)
        return Voucher(key=voucher.key, identity=identity.hex(), signature=signature, pins=pins)

    def check_peers(group: Group, vouchers: str) -> None:
        """Anyone can make a key and sign with it, so vouchers are of use only with pins."""
        checked = f"pinned {sha256(group.roster + str(sorted(terms.pins)).encode()).hexdigest()}"
        if terms.pins and not journal.get(checked):
            _check_pins(group, vouchers, run, terms.pins | {signing.fingerprint(identity)})
            journal.setdefault(checked, "yes")

    return Masker(Party(secret, terms.min_sites or FEWEST_SITES), journal, sign, check_peers)


def _signed_text(voucher: Voucher, run: str) -> bytes:
    return f"fedshift secure sums {voucher.key} {run}".encode()


def _check_pins(group: Group, vouchers: str, run: str, pins: frozenset[str]) -> None:
    keys = {}  # by the fingerprint of the site that signed each
    for voucher in TypeAdapter(list[Voucher]).validate_json(vouchers):
        identity = bytes.fromhex(voucher.identity)
        if signing.verify(identity, bytes.fromhex(voucher.signature), _signed_text(voucher, run)):
            keys[signing.fingerprint(identity)] = bytes.fromhex(voucher.key)
    if list(keys.values()) != group.keys:
        raise Refusal("The keys of this sum are not each signed by a site of its own.")
    for stranger in sorted(keys.keys() - pins):
        raise Refusal(f"It shares sums only with pinned sites (--pin), not with {stranger}.")
