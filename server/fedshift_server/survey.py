"""Agreeing on the schema under --epsilon, from noised sums and from what is public."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import sqrt

from fedshift import protocol
from fedshift.aggregation.budget import Budget
from fedshift.data import rough_schema, survey
from fedshift.data.description import Disclosure
from fedshift.data.public_schema import Bounds, PublicSchema
from fedshift.data.schema import Schema
from fedshift.data.tables.encoding import ColumnEncoding
from fedshift.encoders.encoder import pinned
from fedshift.errors import InputError
from fedshift.protocol import SurveyRequest
from fedshift.settings import DATASETS, Settings
from fedshift.support.arrays import Floats
from fedshift.support.spelling import key, listed
from fedshift_server.federation import Federation, Member
from fedshift_server.queries import checked_sums

Introduced = Mapping[Member, Disclosure]
TEXT_LENGTHS = Bounds(min=0, max=9)  # as logarithms


class Survey:
    def __init__(self, federation: Federation, settings: Settings, resumed: bool = False) -> None:
        assert settings.epsilon is not None
        self.federation, self.budget = federation, Budget(settings.epsilon, settings.delta)
        # Both are read before any site spends, in case they have a mistake.
        self.public = PublicSchema.read(None if resumed else settings.public_schema)
        self._encoder = None if resumed or not settings.encoder else pinned(settings.encoder)
        if settings.text:  # so that no noise can drop the column
            columns = {settings.text: TEXT_LENGTHS} | self.public.columns
            self.public = self.public.model_copy(update={"columns": columns})
        self._simulated = federation.timeout is None
        self._known_classes = self.public.classes or (
            self._simulated and settings.dataset in DATASETS
        )

    def misfits(self, introduced: Introduced) -> dict[Member, InputError]:
        """The sites that lack the shape, or a column, that most have."""
        sites, faults = introduced.values(), {}
        (shape, _), *_ = Counter(site.shape for site in sites).most_common()
        having = Counter(key(column.name) for site in sites for column in site.columns)
        columns = [ColumnEncoding(name=name) for name in having if 2 * having[name] > len(sites)]
        usual = Schema(classes=(), shape=shape, columns=() if shape else tuple(columns))
        for member, told in introduced.items():
            try:
                rough_schema.check_form(told, usual, "This site")
            except InputError as error:
                faults[member] = error
        return faults

    def schema(self, introduced: Introduced) -> Schema:
        members, warn = sorted(introduced, key=lambda member: member.name), self.federation.warn
        told = {member.name: introduced[member] for member in members}
        schema, words = rough_schema.outline(told, self.public, bool(self._encoder))
        if words or not self._encoder:  # an image's features need no statistics
            schema = self._measured(members, schema, words)
        if not self._known_classes:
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
        if self._simulated:
            warn(
                "A simulation draws its noise from --seed, and reports each site's exact results. "
                "It shows what privacy costs, but its run folder is not private."
            )
        return schema

    def _measured(
        self, members: Sequence[Member], outline: Schema, words: rough_schema.Words
    ) -> Schema:
        request = SurveyRequest(purpose="ranges", outline=outline)
        total, noise = self._ask(members, request, (survey.range_count(outline), survey.BINS))
        schema = rough_schema.with_ranges(outline, words, total, noise, self.public)
        if numeric := len(survey.standards(schema)[0]):
            request = SurveyRequest(purpose="moments", outline=schema)
            return rough_schema.with_moments(schema, *self._ask(members, request, (3, numeric)))
        return schema

    def _ask(
        self, members: Sequence[Member], request: SurveyRequest, shape: tuple[int, int]
    ) -> tuple[Floats, float]:
        """The total, and the deviation of its noise."""
        purpose, federation = request.purpose, self.federation
        configs = dict.fromkeys(members, protocol.body_config(request))
        shapes: dict[str, tuple[int, ...]] = {purpose: shape}
        question = federation.question(protocol.SURVEY, f"the {purpose}", configs, {}, shapes)
        total, senders = federation.total(
            question, lambda _, content: {purpose: checked_sums(content, shapes)[purpose]}
        )
        return total[purpose], self.budget.noise(purpose) * sqrt(len(senders))
