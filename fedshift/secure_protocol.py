"""The messages of a secure sum. `aggregation.masking` says what its three steps do.

A site deals when asked to by `query.deal`, masks its answer to the question itself, and reveals in
`query.reveal`. It may deal for the next sum as it reveals, which saves an exchange.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import NonNegativeInt, TypeAdapter

from fedshift import protocol
from fedshift.aggregation.fixed_point import Packing, Shapes, Words
from fedshift.aggregation.group import Group, group_of
from fedshift.protocol import Config

DEAL, REVEAL = "query.deal", "query.reveal"
STEPS = (DEAL, REVEAL)

_SHAPES = TypeAdapter(dict[str, tuple[NonNegativeInt, ...]])


@dataclass(frozen=True)
class Step:
    """What the server tells a site. Sites go by their places in the group."""

    group: Group
    summed: frozenset[int] = frozenset()
    question: str = ""  # a digest of what is summed
    vouchers: str = ""  # of real sites, as JSON
    shapes: str = ""  # as JSON; without them, a site packs what it has
    next_nonce: bytes = b""

    def config(self) -> dict[str, Any]:
        """Each site also gets its own `boxes`."""
        values = vars(self) | {"nonce": self.group.nonce, "group": self.group.roster}
        values["summed"] = _packed(self.summed, self.group)
        return {f"sum-{name}": value for name, value in values.items() if value}

    @classmethod
    def read(cls, config: Config) -> "Step":
        told = {k.removeprefix("sum-"): v for k, v in config.items() if k.startswith("sum-")}
        group = group_of(told.pop("nonce"), told.pop("group"))
        return cls(group, _places(told.pop("summed", b""), group.size), **told)


def is_step(config: Config) -> bool:
    return "sum-group" in config


def question_digest(message_type: str, config: Config) -> str:
    """The same for the same question, whoever is asked."""
    asked = [message_type, config.get("body"), config.get("instruction")]
    return sha256(json.dumps(asked).encode()).hexdigest()


def packing(message_type: str, shapes: str) -> Packing:
    return _packing(shapes, message_type == protocol.STATISTICS)


def shapes_text(shapes: Shapes) -> str:
    return json.dumps(dict(shapes), sort_keys=True)


def masked_content(vector: Words, shapes: str) -> RecordDict:
    record = protocol.to_record({"vector": vector})
    return RecordDict({"masked": record, "config": ConfigRecord({"shapes": shapes})})


def masked_of(content: RecordDict) -> tuple[Words, str]:
    vector = protocol.to_weights(content.array_records["masked"])["vector"]
    if vector.dtype != np.uint64 or vector.ndim != 1:
        raise ValueError("its masked sums are not a vector of words")
    return vector, protocol.config_of(content)["shapes"]


@lru_cache(maxsize=8)
def _packing(shapes: str, wide: bool) -> Packing:
    return Packing(_SHAPES.validate_json(shapes), wide)


def _packed(places: Collection[int], group: Group) -> bytes:
    present = np.zeros(group.size, bool)
    present[list(places)] = True
    return np.packbits(present).tobytes() if places else b""


@lru_cache(maxsize=8)
def _places(packed: bytes, size: int) -> frozenset[int]:
    present = np.unpackbits(np.frombuffer(packed, np.uint8))[:size]
    return frozenset(np.flatnonzero(present).tolist())
