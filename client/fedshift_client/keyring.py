"""A real site's secret for a run's secure sums, its journal of them, and whom it trusts."""

import secrets
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from pydantic import TypeAdapter

from fedshift.deployment.bundle import PRIVATE
from fedshift.deployment.signing import fingerprint, verify
from fedshift.errors import Refusal
from fedshift.formats import Format
from fedshift.protocol import Voucher
from fedshift.secure_protocol import Step
from fedshift_client.identity import Identity
from fedshift_client.secure import Masker

JOURNAL = "secure.sqlite"


@dataclass(frozen=True)
class DiskJournal:
    """It outlasts a restart, after which the server might ask for the other share."""

    path: Path

    def setdefault(self, key: str, value: str) -> str:
        with closing(sqlite3.connect(self.path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS journal (key PRIMARY KEY, value)")
            database.execute("INSERT OR IGNORE INTO journal VALUES (?, ?)", (key, value))
            found = database.execute("SELECT value FROM journal WHERE key = ?", (key,)).fetchone()
        return str(found[0])


def site_masker(folder: Path, run: str, identity: Identity, min_sites: int) -> Masker:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / JOURNAL).touch(PRIVATE)
    journal = DiskJournal(folder / JOURNAL)
    journal.setdefault("format", str(Format.JOURNAL.version))
    secret = bytes.fromhex(journal.setdefault("secret", secrets.token_hex(32)))

    def sign(voucher: Voucher) -> Voucher:
        signature = identity.sign(voucher.signed_text(run)).hex()
        return Voucher(key=voucher.key, identity=identity.public.hex(), signature=signature)

    pins = identity.pins and identity.pins | {fingerprint(identity.public)}
    return Masker(secret, journal, min_sites, sign, partial(_check_peers, run, pins))


def _check_peers(run: str, pins: frozenset[str], step: Step) -> None:
    keys, prints = _vouched(run, step.vouchers or "[]")
    if keys != step.group.keys or len(prints) < len(keys):
        raise Refusal("The keys of this sum are not each signed by a site of its own.")
    if strangers := sorted(prints - pins) if pins else []:
        raise Refusal(f"It shares sums only with pinned sites (--pin), not with {strangers[0]}.")


@lru_cache(maxsize=8)
def _vouched(run: str, text: str) -> tuple[list[bytes], frozenset[str]]:
    """The keys whose signatures hold, and the fingerprints of those who signed them."""
    keys, prints = [], set()
    for voucher in TypeAdapter(list[Voucher]).validate_json(text):
        identity = bytes.fromhex(voucher.identity)
        if verify(identity, bytes.fromhex(voucher.signature), voucher.signed_text(run)):
            keys.append(bytes.fromhex(voucher.key))
            prints.add(fingerprint(identity))
    return keys, frozenset(prints)
