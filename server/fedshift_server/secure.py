"""The server's side of --secure: it passes sealed shares on, and unmasks nothing but totals."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from flwr.app import Message, RecordDict
from pydantic import TypeAdapter

from fedshift import protocol, secure_protocol
from fedshift.aggregation.fixed_point import Words
from fedshift.aggregation.group import FEWEST_SITES, Group, group_of
from fedshift.aggregation.masking import BOX_BYTES, SHARE_BYTES, delivered, unmask
from fedshift.errors import FedshiftError, RunError
from fedshift.protocol import Voucher
from fedshift.secure_protocol import DEAL, REVEAL, Step
from fedshift.support.arrays import Sums, Weights
from fedshift_server.federation import OFFLINE, Federation, Member, Question, sentence

Reply = TypeVar("Reply")
Faults = dict[Member, FedshiftError]
NONCE_BYTES = 16


class TooFew(RunError):
    """The sum stays masked for good."""


@dataclass
class _Sum:
    """One sum under way. Members go by their places in the group."""

    members: Sequence[Member]
    step: Step
    deals: dict[int, bytes] = field(default_factory=dict)

    @cached_property
    def boxes(self) -> dict[int, bytes]:
        return delivered(self.group, self.deals)

    @classmethod
    def among(cls, members: Sequence[Member]) -> "_Sum":
        vouchers = [member.voucher for member in members if member.voucher]
        roster = b"".join(bytes.fromhex(voucher.key) for voucher in vouchers)
        signed = TypeAdapter(list[Voucher]).dump_json(vouchers) if vouchers[0].identity else b""
        group = group_of(secrets.token_bytes(NONCE_BYTES), roster)
        return cls(members, Step(group, vouchers=signed.decode()))

    @property
    def group(self) -> Group:
        return self.step.group

    def read_deal(self, place: int, content: RecordDict) -> bytes:
        return _bytes_of(content, "deal", BOX_BYTES * len(self.group.circle(place)))


@dataclass
class SecureFederation(Federation):
    _last_members: Sequence[Member] = ()
    _dealt_ahead: _Sum | None = None

    def total(
        self,
        question: Question,
        read: Callable[[Member, RecordDict], Weights],
        replies: Sequence[Message] | None = None,
        required: bool = True,
    ) -> tuple[Sums, list[Member]]:
        """There is no reply to `read`: each site checks its own before it masks it."""
        if question.message_type == protocol.JOIN:  # names and keys, before there is a group
            return super().total(question, read, replies, required)
        faults: Faults = {
            m: RunError(OFFLINE) for m in question.members if m not in question.online
        }
        try:
            this = self._deal(question, faults)
            vector, shapes = self._gather(this, question, faults)
        except TooFew as error:
            self.drop(question, faults, required)
            return self._give_up(question, error, faults, required)
        self.drop(question, faults, required)
        try:
            self._reveal(this, question, vector)
        except TooFew as error:
            return self._give_up(question, error, faults, required)
        senders = [this.members[place] for place in sorted(this.step.summed)]
        packing = secure_protocol.packing(question.message_type, shapes)
        return packing.unpack(vector, len(senders)), senders

    def _deal(self, question: Question, faults: Faults) -> _Sum:
        """Nothing has been masked yet, so those that stay may start again as a smaller group."""
        ahead, self._dealt_ahead = self._dealt_ahead, None
        while len(members := [m for m in question.members if m not in faults]) >= FEWEST_SITES:
            if ahead and ahead.members == members:
                return ahead
            this = _Sum.among(members)
            configs = dict.fromkeys(range(len(members)), this.step.config())
            this.deals = self._ask(this, DEAL, question.topic, configs, this.read_deal, faults)
            if len(this.deals) == len(members):
                return this
        raise TooFew(f"{len(members)} took part, and it takes {FEWEST_SITES}")

    def _gather(self, this: _Sum, question: Question, faults: Faults) -> tuple[Words, str]:
        """The total of the masked vectors, and the shapes that they hold."""
        kind, shapes = question.message_type, question.shapes
        digest = secure_protocol.question_digest(kind, question.configs[this.members[0]])
        this.step = replace(this.step, question=digest)
        told = replace(this.step, shapes=secure_protocol.shapes_text(shapes) if shapes else "")
        shared = told.config()
        configs = {
            place: {**question.configs[this.members[place]], **shared, "boxes": boxes}
            for place, boxes in this.boxes.items()
        }
        totals: dict[str, Words] = {}

        def read(_: int, content: RecordDict) -> str:
            vector, packed = secure_protocol.masked_of(content)
            size = secure_protocol.packing(kind, packed).size
            if told.shapes not in ("", packed) or len(vector) != size:
                raise ValueError("its sums have the wrong names or shapes")
            totals[packed] = totals[packed] + vector if packed in totals else vector
            return packed

        packed = self._ask(this, kind, question.topic, configs, read, faults, question)
        usual = max(totals, key=Counter(packed.values()).__getitem__, default="")
        odd = RunError("Under --secure, all nodes must contribute the same names and shapes.")
        faults |= {this.members[place]: odd for place in packed if packed[place] != usual}
        summed = frozenset(place for place in packed if packed[place] == usual)
        this.step = replace(this.step, summed=summed)
        _check_enough(this, summed)
        return np.array(totals[usual]), usual

    def _reveal(self, this: _Sum, question: Question, vector: Words) -> None:
        """The next sum is likely to be over the same sites if the last one was."""
        group, step = this.group, this.step
        likely = this.members == self._last_members and len(step.summed) == group.size
        ahead = _Sum.among(this.members) if likely else None
        self._last_members = this.members
        shared = replace(step, next_nonce=ahead.group.nonce if ahead else b"").config()

        def read(place: int, content: RecordDict) -> bytes:
            if ahead:
                ahead.deals[place] = ahead.read_deal(place, content)
            return _bytes_of(content, "shares", SHARE_BYTES * len(group.circle(place)))

        configs = {place: {**shared, "boxes": this.boxes[place]} for place in sorted(step.summed)}
        silent: Faults = {}
        revealed = self._ask(this, REVEAL, question.topic, configs, read, silent)
        for member, fault in silent.items():
            self.warn(f"{member.name} did not help to unmask {question.topic}: {sentence(fault)}")
        _check_enough(this, frozenset(revealed))
        unmask(vector, group, this.deals, step.summed, revealed)
        self._dealt_ahead = ahead if ahead and len(ahead.deals) == group.size else None

    def _ask(
        self,
        this: _Sum,
        message_type: str,
        topic: str,
        configs: Mapping[int, Mapping[str, Any]],
        read: Callable[[int, RecordDict], Reply],
        faults: Faults,
        about: Question | None = None,
    ) -> dict[int, Reply]:
        places = {this.members[place]: place for place in configs}
        by_member = {member: configs[place] for member, place in places.items()}
        asked = self.question(message_type, topic, by_member, about.records if about else None)
        replies = self.exchange(list(asked.messages.values()))
        accepted, missing = self.sort(asked, replies, lambda who, what: read(places[who[0]], what))
        faults |= missing
        return {places[who[0]]: reply for who, reply in accepted}

    def _give_up(
        self, question: Question, error: TooFew, faults: Faults, required: bool
    ) -> tuple[Sums, list[Member]]:
        text = f"Too few sites for a secure sum in {question.topic}: {error}. Nothing was revealed."
        if required:
            reason = "".join(f" {m.name}: {sentence(f)}" for m, f in list(faults.items())[:1])
            raise RunError(text + reason) from None
        self.warn(text)
        return {}, []


def _check_enough(this: _Sum, present: frozenset[int]) -> None:
    group = this.group
    if not all(group.can_open(present, place) for place in this.deals):
        needed = group.fewest if len(present) < group.fewest else "more of some site's neighbours"
        raise TooFew(f"{len(present)} of {group.size} stayed, and it takes {needed}")


def _bytes_of(content: RecordDict, name: str, length: int) -> bytes:
    value = protocol.config_of(content)[name]
    if not isinstance(value, bytes) or len(value) != length:
        raise ValueError("its shares are malformed")
    return value
