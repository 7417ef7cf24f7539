"""A node's side of --secure: what it checks before it masks its sums, and before it reveals."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Protocol

from flwr.app import ConfigRecord, RecordDict

from fedshift import secure_protocol
from fedshift.aggregation.group import FEWEST_SITES, group_of
from fedshift.aggregation.masking import Party
from fedshift.errors import RunError
from fedshift.protocol import Config, Voucher
from fedshift.secure_protocol import Step
from fedshift.support.arrays import Weights


class Journal(Protocol):
    def setdefault(self, key: str, value: str, /) -> str:
        """The first value that was ever given for this key."""


@dataclass
class Masker:
    """A simulated node has a dictionary for a journal, and neither signs nor checks keys."""

    secret: bytes
    journal: Journal
    min_sites: int = FEWEST_SITES
    sign: Callable[[Voucher], Voucher] = lambda voucher: voucher
    check_peers: Callable[[Step], None] = lambda step: None

    @cached_property
    def party(self) -> Party:
        return Party(self.secret)

    def voucher(self) -> Voucher:
        return self.sign(Voucher(key=self.party.public.hex()))

    def deal(self, config: Config) -> RecordDict:
        return _reply(deal=self.party.deal(self._step(config).group))

    def mask(self, message_type: str, config: Config, sums: Weights) -> RecordDict:
        step = self._step(config)
        own = {name: array.shape for name, array in sums.items()}
        shapes = step.shapes or secure_protocol.shapes_text(own)
        vector = secure_protocol.packing(message_type, shapes).pack(sums, step.group.size)
        refusal = "It was asked to use a mask twice."
        self._once(step, "masked", secrets.token_hex(8), refusal)
        self._once(step, "asked", secure_protocol.question_digest(message_type, config), refusal)
        masked = self.party.mask(step.group, config["boxes"], vector)
        return secure_protocol.masked_content(masked, shapes)

    def reveal(self, config: Config) -> RecordDict:
        step = self._step(config)
        group = step.group
        self._check_size(step.summed)
        shares = self.party.reveal(group, config["boxes"], step.summed)
        sites = sha256(b"".join(sorted(group.keys[place] for place in step.summed))).hexdigest()
        refusal = "It was asked for both shares of a peer."
        self._once(step, "asked", step.question, refusal)
        self._once(step, "revealed", sites, refusal)
        if self.journal.setdefault(f"opened {step.question}", sites) != sites:
            raise RunError(
                "This sum was unmasked before, over other sites, and the difference would expose "
                "a site. Resume with the same sites as then, or start a new run."
            )
        if not step.next_nonce:
            return _reply(shares=shares)
        return _reply(shares=shares, deal=self.party.deal(group_of(step.next_nonce, group.roster)))

    def _step(self, config: Config) -> Step:
        if not secure_protocol.is_step(config):
            raise RunError("It was asked for an unmasked answer in a secure run.")
        step = Step.read(config)
        self._check_size(step.group.keys)
        self.check_peers(step)
        return step

    def _check_size(self, sites: Collection[object]) -> None:
        if len(sites) < self.min_sites:
            raise RunError(
                f"It joins no sum of fewer than {self.min_sites} sites (--min-sites), and this "
                f"one has {len(sites)}."
            )

    def _once(self, step: Step, what: str, value: str, refusal: str) -> None:
        if self.journal.setdefault(f"{what} {step.group.id.hex()}", value) != value:
            raise RunError(refusal)


def simulated_masker(run: str, name: str) -> Masker:
    """Any worker may answer for a node, so its secret follows from names, and is none."""
    return Masker(sha256(f"{run}/{name}".encode()).digest(), dict[str, str]())


def _reply(**values: bytes) -> RecordDict:
    return RecordDict({"config": ConfigRecord(dict(values))})
