"""The server's folder. It alone says who is enrolled: the SuperLink keeps nothing on disk."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path

import tomli_w
from pydantic import BaseModel

from fedshift.deployment import signing
from fedshift.deployment.bundle import Address, Bundle, read_small
from fedshift.deployment.processes import exclusive, is_held
from fedshift.errors import InputError, RunError
from fedshift.formats import Format, upgraded
from fedshift.runs.folder import read_record
from fedshift.settings import read_toml, suggestion
from fedshift.support.files import write_atomically
from fedshift_server.deployment import keys

CONFIG = "server.toml"
MOST_SITES = 1000
LONGEST_NAME = 50
PATIENCE_SECONDS = 120


class Registry(BaseModel):
    """registry.json"""

    format: int = Format.SERVER.version
    sites: dict[str, str] = {}  # each site's public key
    runs: list[str] = []  # run folders, the latest last
    owed: dict[str, str] = {}  # by site, the last run whose end it missed


class Live(BaseModel):
    """What a running server has admitted. A run reads `nodes` every round."""

    format: int = Format.SERVER.version
    port: int  # the SuperLink's, on loopback
    nodes: dict[int, str]  # site names by Flower's node id


class ServerFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        if not (path / CONFIG).is_file():
            raise InputError(
                f"{path} is not a server folder. Name one with --dir, or make one with "
                "`fedshift server init`."
            )
        config = upgraded(Format.SERVER, {"format": 1} | read_toml(path / CONFIG), path / CONFIG)
        self.address = Address.parse(str(config.get("address", "")))
        self.tls = self.path / "tls"
        self.work = self.path / "work"
        self.live_file = self.work / "enrolled.json"
        self.stock_key = self.work / "stock.key"  # of the last flower-supernode to be refused
        self.server_lock = self.work / "server.lock"
        self.run_lock = self.work / "run.lock"
        self.delivery_lock = self.work / "delivery.lock"
        self.server_log = self.path / "server.log"
        self._registry_file = self.path / "registry.json"

    @classmethod
    def create(cls, path: Path, address: Address) -> "ServerFolder":
        if address.ip and address.ip.is_unspecified:
            raise InputError(f"Sites cannot dial {address.host}. Give this host's name or address.")
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} is already in use. Choose a new or empty --dir.")
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
        keys.create_authority(path / "tls")
        keys.renew(path / "tls", address)
        write_atomically(path / "registry.json", Registry().model_dump_json())
        config = {"format": Format.SERVER.version, "address": str(address)}
        write_atomically(path / CONFIG, tomli_w.dumps(config))
        return cls(path)

    def registry(self) -> Registry:
        if not self._registry_file.is_file():
            raise InputError(f"{self._registry_file} is missing. Restore it from a backup.")
        return read_record(self._registry_file, Registry, Format.SERVER)

    def enroll(self, name: str, bundle: Path, public_key: Path | None = None) -> str:
        """Write the site's bundle, with a new key unless it made one. Returns the fingerprint."""
        if not (0 < len(name) <= LONGEST_NAME and name.isprintable() and name == name.strip()):
            raise InputError(
                f"A site's name has 1 to {LONGEST_NAME} printable characters, with no space at "
                "either end."
            )
        if public_key:
            key, public = None, _read_public_key(public_key)
        else:
            private = signing.new_key()
            key, public = signing.private_text(private), signing.public_bytes(private.public_key())
        fingerprint = signing.fingerprint(public)
        with self._editing() as registry:
            for other, others_key in registry.sites.items():
                if other.casefold() == name.casefold():
                    raise InputError(f"{other} is enrolled. To replace its key, revoke it first.")
                if others_key == public.decode():
                    raise InputError(
                        f"{public_key} is the key of {other}. Each site needs its own."
                    )
            if len(registry.sites) >= MOST_SITES:
                raise InputError(f"A server takes at most {MOST_SITES} sites. Revoke one first.")
            if bundle.exists():
                raise InputError(f"{bundle} exists. Delete it, or choose another --out.")
            registry.sites[name] = public.decode()
            Bundle(
                name=name,
                address=str(self.address),
                authority=self.authority(),
                key=key,
                fingerprint=None if key else fingerprint,
            ).write(bundle)
        self.live(lambda live: name in live.nodes.values())
        return fingerprint

    def authority(self) -> str:
        return (self.tls / keys.AUTHORITY).read_text()

    def renew(self) -> datetime:
        """Returns the new certificate's end. A running server takes it up by itself."""
        with self._alone():
            keys.renew(self.tls, self.address)
        return keys.expiry(self.tls)

    def revoke(self, name: str) -> None:
        with self._editing() as registry:
            if registry.sites.pop(name, None) is None:
                hint = suggestion(name, registry.sites) or " `fedshift server status` lists them."
                raise InputError(f"No site called {name} is enrolled.{hint}")
            registry.owed.pop(name, None)
        self.live(lambda live: name not in live.nodes.values())

    def note_run(self, run: Path) -> None:
        with self._editing() as registry:
            registry.runs = [*(path for path in registry.runs if path != str(run)), str(run)]

    def note_end(self, run: Path, answered: Iterable[str], absent: Iterable[str]) -> None:
        """An answer to a later run settles what a site was owed."""
        with self._editing() as registry:
            for name in answered:
                registry.owed.pop(name, None)
            registry.owed |= {name: str(run) for name in absent if name in registry.sites}

    def note_delivery(self, run: Path, names: Iterable[str]) -> None:
        with self._editing() as registry:
            for name in names:
                if registry.owed.get(name) == str(run):
                    del registry.owed[name]

    def live(self, condition: Callable[[Live], bool] = lambda live: True) -> Live | None:
        """Wait until a running server is ready and meets `condition`. None if it is stopped."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while is_held(self.server_lock):
            if self.live_file.exists():
                live = read_record(self.live_file, Live, Format.SERVER)
                if condition(live):
                    return live
            if time.monotonic() > deadline:
                raise RunError("The server does not respond. Restart `fedshift server start`.")
        return None

    def _alone(self) -> AbstractContextManager[None]:
        busy = f"Another command is changing {self.path}. Try again."
        return exclusive(self.work / "registry.lock", busy, PATIENCE_SECONDS)

    @contextmanager
    def _editing(self) -> Iterator[Registry]:
        with self._alone():
            registry = self.registry()
            yield registry
            write_atomically(self._registry_file, registry.model_dump_json(indent=2) + "\n")


def _read_public_key(path: Path) -> bytes:
    """In the one spelling that Flower knows a key by."""
    text = read_small(path, "the public key")
    try:
        return signing.public_bytes(signing.read_public(text))
    except ValueError:
        what = "is damaged, or is not a site's public key."
        if b"PRIVATE KEY" in text:
            what = "is a private key. If it has left its site, that site should make a new one."
        raise InputError(
            f"{path} {what} Ask for the .pub file that `fedshift client keygen` writes."
        ) from None
