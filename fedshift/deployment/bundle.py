"""The one file that a coordinator hands to a site: where to connect, whom to trust, which key."""

import ipaddress
import re
import tomllib
from pathlib import Path
from typing import NamedTuple, Self

import tomli_w
from pydantic import BaseModel, Field, model_validator

from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.support.files import write_atomically

PRIVATE = 0o600
DEFAULT_PORT = 9092
LARGEST_FILE = 65_536
HOST_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
ADDRESS = re.compile(
    rf"(?:\[(?P<ipv6>[0-9a-f:]+)\]|(?P<name>{HOST_LABEL}(?:\.{HOST_LABEL})*))(?::(?P<port>\d{{1,5}}))?"
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = ADDRESS.fullmatch(text.strip().lower())
        if match:
            address = cls(match["ipv6"] or match["name"], int(match["port"] or DEFAULT_PORT))
            if 0 < address.port < 2**16 and (address.ip or match["name"]):
                return address
        raise InputError(
            f"{text!r} is not an address. Write HOST or HOST:PORT, as in fl.example.org:9092, "
            "with an IPv6 address in square brackets."
        )

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Bundle(BaseModel):
    format: int = Format.BUNDLE.version
    name: str
    address: str
    authority: str  # the only certificate authority that the site trusts, as PEM
    key: str | None = Field(None, repr=False)  # a private key that the coordinator made, as OpenSSH
    fingerprint: str | None = None  # in its place: that of a key which the site made

    @model_validator(mode="after")
    def _names_a_key(self) -> Self:
        if self.key is None and self.fingerprint is None:
            raise ValueError("no key")
        return self

    def write(self, path: Path) -> None:
        values = self.model_dump(exclude_none=True)
        write_atomically(path, tomli_w.dumps(values, multiline_strings=True), PRIVATE)

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        """No message quotes the file, since it may hold a private key."""
        try:
            values = tomllib.loads(read_small(path, "the bundle").decode("utf-8-sig"))
            return cls.model_validate(upgraded(Format.BUNDLE, {"format": 1} | values, path))
        except InputError:
            raise
        except ValueError:
            raise damaged(path) from None


def read_small(path: Path, what: str, cure: str = "") -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(LARGEST_FILE)
    except OSError as error:
        raise InputError(f"Cannot read {what} {path}: {error.strerror}.{cure}") from None


def damaged(bundle: Path) -> InputError:
    return InputError(
        f"{bundle} is damaged, or is not a bundle. Ask the coordinator for the file that "
        "`fedshift server enroll` wrote."
    )
