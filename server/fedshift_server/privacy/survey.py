"""Agreeing on the schema under --epsilon, from noised sums and from what is public."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt

from fedshift import queries
from fedshift.data.options import Reading
from fedshift.data.schema.agreed import Schema
from fedshift.data.schema.description import Disclosure
from fedshift.data.tables.encoding import ColumnEncoding
from fedshift.errors import InputError
from fedshift.privacy.dp import rough_schema, survey
from fedshift.privacy.dp.budget import Budget
from fedshift.privacy.dp.public_schema import Bounds, PublicSchema
from fedshift.privacy.dp.rough_schema import check_form
from fedshift.queries.query import Query
from fedshift.queries.survey import SurveyRequest
from fedshift.settings import DATASETS, Settings
from fedshift.support.arrays import Floats
from fedshift.support.spelling import key, listed
from fedshift_server.federation import Federation, Member

Introduced = dict[Member, Disclosure]
TEXT_LENGTHS = Bounds(min=0, max=9)  # as logarithms


@dataclass
class Survey:
    federation: Federation
    settings: Settings
    budget: Budget
    public: PublicSchema
    encoded: bool  # whether the run has an encoder
    caveats: Sequence[str]  # the roster's, of what noise does not protect

    def __post_init__(self) -> None:
        if text := self.settings.text:  # so that no noise can drop the column
            columns = {text: TEXT_LENGTHS} | self.public.columns
            self.public = self.public.model_copy(update={"columns": columns})

    def misfits(self, introduced: Mapping[str, Disclosure]) -> dict[str, InputError]:
        """The sites that lack the shape, or a column, that most have."""
        sites, faults = introduced.values(), {}
        (shape, _), *_ = Counter(site.shape for site in sites).most_common()
        having = Counter(key(column.name) for site in sites for column in site.columns)
        columns = [ColumnEncoding(name=name) for name in having if 2 * having[name] > len(sites)]
        usual = Schema(classes=(), shape=shape, columns=() if shape else tuple(columns))
        for name, told in introduced.items():
            try:
                check_form(told, usual)
            except InputError as error:
                faults[name] = error
        return faults

    def schema(self, introduced: Introduced) -> Schema:
        members, warn = sorted(introduced, key=lambda member: member.name), self.federation.warn
        told = {member.name: introduced[member] for member in members}
        known = self.public.classes or self.settings.dataset in DATASETS
        kept = Reading.of(self.settings).kept
        schema, words = rough_schema.outline(told, self.public, self.encoded, kept)
        if words or not self.encoded:  # an image's features need no statistics
            schema = self._measured(members, schema, words)
        if not known:
            noise, chance = self.budget.noise("names"), self.budget.stray_chance
            least = survey.threshold(noise, chance, len(words))
            least /= survey.CLASS_WEIGHT if any(words.values()) else 1
            warn(
                f"The sites named {len(schema.classes)} classes. Under --epsilon a class is left "
                f"out unless one site has about {least:.0f} rows of it. To keep all, name them in "
                "--public-schema."
            )
        if left_out := sorted(words.keys() - {column.name for column in schema.columns}):
            warn(
                f"Left out the columns {listed(left_out)}: no range or category of theirs stands "
                "out from the noise. To use them, describe them in --public-schema."
            )
        for caveat in self.caveats:
            warn(caveat)
        return schema.model_copy(update={"may_lack_classes": not known})

    def _measured(
        self, members: Sequence[Member], outline: Schema, words: rough_schema.Words
    ) -> Schema:
        total, noise = self._ask(queries.RANGES, members, outline)
        schema = rough_schema.with_ranges(outline, words, total, noise, self.public)
        if survey.standards(schema)[0]:
            return rough_schema.with_moments(schema, *self._ask(queries.MOMENTS, members, schema))
        return schema

    def _ask(
        self, query: Query[SurveyRequest], members: Sequence[Member], outline: Schema
    ) -> tuple[Floats, float]:
        """The total, and the deviation of its noise."""
        assert query.purpose is not None
        total, senders, _ = self.federation.put(query, SurveyRequest(outline=outline), members)
        noise = self.budget.noise(query.purpose, steps=queries.sharing(query.purpose))
        return total[query.purpose], noise * sqrt(len(senders))
