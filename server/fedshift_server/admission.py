"""Joining: nodes introduce themselves, agree on one schema, and may also come late."""

import time
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from flwr.app import RecordDict

from fedshift import protocol, queries
from fedshift.aggregation.sums import Shapes, add
from fedshift.data.schema.agreed import Schema
from fedshift.data.schema.agreement import agree, check_fits, notes
from fedshift.data.schema.description import Disclosure, by_name
from fedshift.data.schema.misfits import misfits
from fedshift.errors import InputError, RunError
from fedshift.privacy.dp.public_schema import PublicSchema
from fedshift.privacy.dp.rough_schema import check_form
from fedshift.privacy.small_counts import FEWEST_ROWS
from fedshift.protocol import Body, Introduction
from fedshift.queries.join import Notice
from fedshift.settings import Settings
from fedshift.support.arrays import Sums, Weights
from fedshift.support.files import printable
from fedshift.support.spelling import listed
from fedshift_server.federation import LONGEST_REASON, MOST_TRIES, POLL_SECONDS, Federation, Member
from fedshift_server.privacy.policy import Privacy
from fedshift_server.privacy.survey import Introduced
from fedshift_server.roster import Roster


@dataclass
class Admission:
    federation: Federation
    roster: Roster
    privacy: Privacy
    schema: Schema | None = None
    _shapes: dict[Member, Shapes] = field(default_factory=dict)  # of the sums still to come
    _tries: Counter[int] = field(default_factory=Counter)
    _refusals: dict[str, str] = field(default_factory=dict)  # what each site was last told

    def open(self, settings: Settings) -> Schema:
        """Wait for the nodes, and agree on the schema unless a resumed run has it."""
        resumed, caveats = self.schema is not None, self.roster.noise_caveats
        self.public = PublicSchema.read(None if resumed else settings.public_schema)
        self.survey = self.privacy.survey(self.federation, self.public, resumed, caveats)
        deadline = time.monotonic() + settings.round_timeout
        introduced: Introduced = {}
        total: Sums = {}
        while True:
            online = set(self.federation.grid.get_node_ids())
            late, names = time.monotonic() > deadline, self.roster.names(online)
            # Real sites answer side by side, so one question for all is quickest.
            if late or online >= names.keys():
                newcomers, sums = self._introductions({member.node_id for member in introduced})
                introduced |= newcomers
                add(total, sums)
                if late or self.roster.begins_with(len(introduced)):
                    break
            time.sleep(POLL_SECONDS)
        self._check_quorum(len(introduced))
        if self.schema is None:
            self.schema, introduced = self._agree(introduced, total, names.keys())
        self._seat(introduced)
        told = {member.name for member in introduced} | {*self._refusals}
        for name in sorted(self.roster.expected() - told):
            self.federation.warn(f"{name} has not joined. It can still join while the run goes on.")
        return self.schema

    def admit_latecomers(self) -> None:
        seated = {member.node_id for member in self.federation.members.values()}
        self._seat(self._introductions(seated)[0])

    def _check_quorum(self, joined: int) -> None:
        if joined and joined >= self.federation.quorum * (self.roster.size or 0) - 1e-9:
            return
        few = f"Only {joined} of {self.roster.size or 'the'} sites joined, fewer than the quorum."
        for name, reason in self._refusals.items():
            raise InputError(f"{few} Lower --quorum, or have {name} mend its data: {reason}")
        if self.federation.dropped:
            raise RunError(f"{few} Mend what the warnings name, or lower --quorum.")
        raise RunError(f"{few} Start the others, or lower --quorum.")

    def _agree(
        self, introduced: Introduced, total: Sums, ids: Set[int]
    ) -> tuple[Schema, Introduced]:
        """With those that fit it. Misfits go first: a second masked sum would expose theirs."""
        self.privacy.check_sites(sum(map(self._labelled, introduced.values())))
        find = self.survey.misfits if self.survey else misfits
        faults = self.roster.misfits(_named(introduced), find)
        self._refuse(
            {member: faults[member.name] for member in introduced if member.name in faults}
        )
        fit = {member: told for member, told in introduced.items() if member.name not in faults}
        self._check_quorum(len(fit))
        if self.survey:
            return self.survey.schema(fit), fit
        if masking := [member for member in fit if self._shapes[member]]:
            shapes = {name: shape for m in masking for name, shape in self._shapes[m].items()}
            question = self.federation.query(queries.STATISTICS, Body(), masking)
            total, senders = self.federation.total(replace(question, shapes=shapes), lambda *_: {})
            fit = {m: told for m, told in fit.items() if m in senders or m not in masking}
        elif faults:  # the total holds their sums, so the others send theirs again
            fit, total = self._introductions(ids - {member.node_id for member in fit})
            self._check_quorum(len(fit))
        return self._schema(_named(fit), total), fit

    def _schema(self, told: Mapping[str, Disclosure], total: Sums) -> Schema:
        disclosures, rare = self.roster.without_rare_columns(told)
        if (unnamed := total.get("class/", 0)) >= FEWEST_ROWS and not self.public.classes:
            self.federation.warn(
                f"At least {unnamed:,.0f} training rows are of classes that their site has too few "
                "rows of to name. A class that no site named is left out. To keep all, list them "
                "in --public-schema."
            )
        schema = self.public.with_categories(agree(disclosures, total, self.public.classes))
        if rare:
            self.federation.warn(f"Left out the columns that most sites lack: {listed(rare)}.")
        for note in notes(disclosures, total, schema):
            self.federation.warn(note)
        return schema

    def _labelled(self, told: Disclosure) -> bool:
        """A site that adds noise may name no class, and does not say whether it has any."""
        return bool(told.classes or self.survey)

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
            question = self.federation.question(queries.NOTICE.kind, queries.NOTICE.topic, configs)
            self.federation.sort(question, None, lambda *_: None)

    def _introductions(self, seated: Set[int | None]) -> tuple[Introduced, Sums]:
        online = list(self.federation.grid.get_node_ids())
        names = self.roster.names(online)
        strangers = [
            Member(names[node_id], node_id)
            for node_id in online
            if node_id in names and node_id not in seated and self._tries[node_id] < MOST_TRIES
        ]
        if not strangers:
            return {}, {}
        strangers.sort(key=lambda member: member.name)  # the order of a sum shows in its last digit
        self._tries.update(member.node_id for member in strangers if member.node_id is not None)
        question = self.federation.query(queries.JOIN, Body(), strangers)
        told: Introduced = {}

        def read(member: Member, content: RecordDict) -> Weights:
            said = protocol.body_of(content, Introduction)
            self.roster.welcome(member, said)
            told[member], member.voucher = said.disclosure, said.voucher
            self._shapes[member] = said.shapes
            if self.schema or self.survey or said.shapes:
                return {}
            return by_name(told[member], protocol.sums_of(content))

        total, senders = self.federation.total(question, read, required=self.federation.strict)
        faults = {m: fault for m in senders if (fault := self._fault(m, told[m]))}
        self._refuse(faults)
        return {member: told[member] for member in senders if member not in faults}, total

    def _fault(self, member: Member, told: Disclosure) -> InputError | None:
        """What keeps a site out once the schema stands."""
        if self.schema is None:
            return None
        try:
            (check_form if self.survey else check_fits)(told, self.schema)
            before = self.federation.members.get(member.name)
            if before and told.digest and before.digest != told.digest:
                raise InputError(
                    f"The data of {member.name} changed since this run began. Put the earlier "
                    "files back."
                )
        except InputError as error:
            if self.federation.strict:
                raise
            return error
        return None

    def _seat(self, introduced: Introduced) -> None:
        for newcomer, told in introduced.items():
            self._refusals.pop(newcomer.name, None)
            member = self.federation.members.setdefault(newcomer.name, newcomer)
            member.node_id, member.digest = newcomer.node_id, told.digest
            member.labelled, member.timed = self._labelled(told), told.timed
            member.has_test_rows, member.voucher = told.has_test_rows, newcomer.voucher
        self.roster.update(self.federation.members.values())


def _named(introduced: Introduced) -> dict[str, Disclosure]:
    return {member.name: told for member, told in introduced.items()}
