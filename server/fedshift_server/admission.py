"""Joining: nodes introduce themselves, agree on one schema, and may also come late."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from flwr.app import RecordDict

from fedshift import protocol
from fedshift.aggregation.fixed_point import Shapes
from fedshift.aggregation.sums import add
from fedshift.data.agreement import agree, check_fits, notes
from fedshift.data.description import Disclosure, by_name
from fedshift.data.misfits import misfits, without_rare_columns
from fedshift.data.rough_schema import check_form
from fedshift.data.schema import Schema
from fedshift.errors import InputError, RunError
from fedshift.protocol import Introduction, Notice
from fedshift.support.arrays import Sums, Weights
from fedshift.support.files import printable
from fedshift.support.spelling import listed
from fedshift_server.federation import LONGEST_REASON, POLL_SECONDS, Federation, Member
from fedshift_server.survey import Survey

Enrolled = Callable[[], dict[int, str]]
MOST_TRIES = 3


@dataclass
class Admission:
    """`enrolled` names a deployment's nodes by Flower id. Simulated nodes name themselves."""

    federation: Federation
    enrolled: Enrolled | None
    secure: bool = False
    survey: Survey | None = None  # under --epsilon
    schema: Schema | None = None
    _shapes: dict[Member, Shapes] = field(default_factory=dict)  # of the sums still to come
    _tries: Counter[int] = field(default_factory=Counter)
    _size: int | None = None
    _refusals: dict[str, str] = field(default_factory=dict)  # what each site was last told

    def open(self, patience: float) -> Schema:
        """Wait for the nodes, for at most `patience` seconds, and agree on the schema."""
        deadline = time.monotonic() + patience
        introduced: dict[Member, Disclosure] = {}
        total: Sums = {}
        while True:
            online = set(self.federation.grid.get_node_ids())
            late = time.monotonic() > deadline
            # Real sites answer side by side, so one question for all is quickest.
            if self.enrolled is None or late or online >= self.enrolled().keys():
                newcomers, sums = self._introductions({member.node_id for member in introduced})
                introduced |= newcomers
                add(total, sums)
                self._size = len(self.enrolled()) if self.enrolled else self._size
                if self.enrolled or late or len(introduced) == self._size:
                    break
            time.sleep(POLL_SECONDS)
        self._check_quorum(len(introduced))
        if self.survey and self.schema is None:
            self._refuse(faults := self.survey.misfits(introduced) if self.enrolled else {})
            introduced = {
                member: told for member, told in introduced.items() if member not in faults
            }
            self._check_quorum(len(introduced))
            self.schema = self.survey.schema(introduced)
        if self.secure and self.schema is None:
            introduced, total = self._statistics(introduced)
            self._agree(introduced, total)
        while self.schema is None:
            try:
                self._agree(introduced, total)
            except InputError:
                if self.enrolled is None or not (unfit := self._refuse_misfits(introduced)):
                    raise
                self._check_quorum(len(introduced) - len(unfit))
                # The total holds the misfits' sums, so the others send theirs again.
                fit = {member.node_id for member in introduced if member not in unfit}
                introduced, total = self._introductions({*self.enrolled()} - fit)
                self._check_quorum(len(introduced))
        self._seat(introduced)
        names = self.enrolled().values() if self.enrolled else ()
        for name in sorted(set(names) - {member.name for member in introduced} - {*self._refusals}):
            self.federation.warn(f"{name} has not joined. It can still join while the run goes on.")
        return self.schema

    def admit_latecomers(self) -> None:
        if self.enrolled is not None:
            seated = {member.node_id for member in self.federation.members.values()}
            self._seat(self._introductions(seated)[0])

    def _check_quorum(self, joined: int) -> None:
        if joined and joined >= self.federation.quorum * (self._size or 0) - 1e-9:
            return
        few = f"Only {joined} of {self._size or 'the'} nodes joined, fewer than the quorum."
        for name, reason in self._refusals.items():
            raise InputError(f"{few} Lower --quorum, or have {name} mend its data: {reason}")
        if self.federation.dropped:
            raise RunError(f"{few} Mend what the warnings name, or lower --quorum.")
        raise RunError(f"{few} Start the others, or lower --quorum.")

    def _statistics(
        self, introduced: dict[Member, Disclosure]
    ) -> tuple[dict[Member, Disclosure], Sums]:
        """One secure sum. Misfits go first: a second sum without them would expose theirs."""
        unfit = self._refuse_misfits(introduced) if self.enrolled else set()
        fit = {member: told for member, told in introduced.items() if member not in unfit}
        self._check_quorum(len(fit))
        if not (labelled := [member for member, told in fit.items() if told.classes]):
            return fit, {}
        shapes = {name: shape for m in labelled for name, shape in self._shapes[m].items()}
        question = self.federation.question(
            protocol.STATISTICS, "joining", {member: {} for member in labelled}, {}, shapes
        )
        total, senders = self.federation.total(question, lambda member, content: {})
        silent = set(labelled) - set(senders)
        return {member: told for member, told in fit.items() if member not in silent}, total

    def _agree(self, introduced: Mapping[Member, Disclosure], total: Sums) -> None:
        told = {member.name: disclosure for member, disclosure in introduced.items()}
        disclosures, rare = without_rare_columns(told) if self.enrolled else (told, [])
        self.schema = agree(disclosures, total)
        if rare:
            self.federation.warn(f"Left out the columns that most sites lack: {listed(rare)}.")
        for note in notes(disclosures, total, self.schema):
            self.federation.warn(note)

    def _refuse_misfits(self, introduced: Mapping[Member, Disclosure]) -> set[Member]:
        faults = misfits({member.name: told for member, told in introduced.items()})
        self._refuse({m: faults[m.name] for m in introduced if m.name in faults})
        return {member for member in introduced if member.name in faults}

    def _refuse(self, faults: Mapping[Member, InputError]) -> None:
        """Tell both sides, once. Such a site is asked again each round, until it has mended."""
        configs = {}
        for member, fault in faults.items():
            self._tries.pop(member.node_id or 0, None)
            if (text := printable(str(fault)[:LONGEST_REASON])) != self._refusals.get(member.name):
                self._refusals[member.name] = text
                self.federation.dropped[member.name] += 1
                self.federation.warn(f"Left out {member.name} in joining: {text}")
                configs[member] = protocol.body_config(Notice(text=text))
        if configs:
            question = self.federation.question(protocol.NOTICE, "a notice", configs)
            self.federation.exchange(list(question.messages.values()))

    def _introductions(self, seated: Set[int | None]) -> tuple[dict[Member, Disclosure], Sums]:
        names = self.enrolled() if self.enrolled else None
        strangers = [
            Member(f"node {node_id}" if names is None else names[node_id], node_id)
            for node_id in self.federation.grid.get_node_ids()
            if node_id not in seated
            and (names is None or node_id in names)
            and self._tries[node_id] < MOST_TRIES
        ]
        if not strangers:
            return {}, {}
        strangers.sort(key=lambda member: member.name)  # the order of a sum shows in its last digit
        self._tries.update(member.node_id for member in strangers if member.node_id is not None)
        question = self.federation.question(protocol.JOIN, "joining", {m: {} for m in strangers})
        told: dict[Member, Disclosure] = {}

        def read(member: Member, content: RecordDict) -> Weights:
            told[member] = self._disclosure(member, protocol.body_of(content, Introduction))
            if self.schema or self.secure or self.survey:
                return {}
            return by_name(told[member], protocol.sums_of(content))

        total, senders = self.federation.total(question, read, required=names is None)
        faults = {m: fault for m in senders if (fault := self._fault(m, told[m]))}
        self._refuse(faults)
        return {member: told[member] for member in senders if member not in faults}, total

    def _disclosure(self, member: Member, introduction: Introduction) -> Disclosure:
        if self.enrolled is None:
            member.name, self._size = introduction.name, introduction.federation_size
        if self.secure and introduction.voucher is None:
            raise ValueError("it sent no key for secure sums")
        member.voucher, self._shapes[member] = introduction.voucher, introduction.shapes
        return introduction.disclosure

    def _fault(self, member: Member, told: Disclosure) -> InputError | None:
        """What keeps a site out once the schema stands. A simulated one stops the run."""
        try:
            if self.schema is not None and self.survey:
                check_form(told, self.schema, "This site")
            elif self.schema is not None:
                check_fits(told, self.schema)
                before = self.federation.members.get(member.name)
                if before is not None and before.digest != told.digest:
                    raise InputError(
                        f"The data of {member.name} changed since this run began. Put the earlier "
                        "files back."
                    )
        except InputError as error:
            if self.enrolled is None:
                raise
            return error
        return None

    def _seat(self, introduced: dict[Member, Disclosure]) -> None:
        """Also notes which sites were revoked: they are asked nothing more."""
        for newcomer, told in introduced.items():
            self._refusals.pop(newcomer.name, None)
            member = self.federation.members.setdefault(newcomer.name, newcomer)
            member.node_id, member.digest = newcomer.node_id, told.digest
            member.labelled, member.timed = bool(told.classes or self.survey), told.timed
            member.has_test_rows, member.voucher = told.has_test_rows, newcomer.voucher
        if self.enrolled is None:
            return
        enrolled = self.enrolled()
        for member in self.federation.members.values():
            member.revoked = member.name not in enrolled.values()
            if member.node_id not in enrolled:
                member.node_id = None
        if not self.federation.labelled():
            raise RunError("Every site of this run that has labels has been revoked.")
