"""All that masks and noise change for the coordinator."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.serverapp import Grid

from fedshift.aggregation.census import Census
from fedshift.aggregation.sums import summed
from fedshift.data.encoders.encoder import pinned
from fedshift.data.schema.agreed import Schema
from fedshift.errors import InputError
from fedshift.privacy.defaults import signal
from fedshift.privacy.dp.budget import Budget
from fedshift.privacy.dp.public_schema import PublicSchema
from fedshift.privacy.secure.group import FEWEST_SITES
from fedshift.protocol import Outcome
from fedshift.runs.checkpoint import Progress, read_arrays
from fedshift.runs.defaults import check_plugins
from fedshift.runs.store import site_result_path, site_tallies_path
from fedshift.settings import Settings
from fedshift_server.counting import Counting, CountingOnce
from fedshift_server.federation import Federation, Total
from fedshift_server.privacy.secure import TWO_SITES, SecureFederation
from fedshift_server.privacy.survey import Survey

if TYPE_CHECKING:
    from fedshift.models.flat import FlatModel

FAINT = 20  # signal for each class
NO_FIGURES = (
    "This run has --epsilon, and new figures would spend more of it. So the sites sent nothing, "
    "and there is no figure for the network."
)


class Privacy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.masked = settings.masked
        self.budget = None if settings.epsilon is None else Budget(settings.epsilon, settings.delta)
        # Sites refuse a masked round again with other sites, and a noised one spends again.
        self.repeatable = not (self.budget or self.masked)

    def federation(
        self, grid: Grid, timeout: float | None, quorum: float, warn: Callable[[str], None]
    ) -> Federation:
        kind = SecureFederation if self.masked else Federation
        return kind(grid, timeout, quorum, warn, exact=not self.budget)

    def counting(self, federation: Federation, progress: Progress) -> Counting:
        if self.masked:
            return CountingOnce(federation, kept=progress.censuses)
        return Counting(federation)

    def survey(
        self, federation: Federation, public: PublicSchema, resumed: bool, caveats: Sequence[str]
    ) -> Survey | None:
        """What agrees on the schema in place of exact sums. Nothing has been spent yet."""
        if self.masked and self.settings.nodes_per_round < FEWEST_SITES:
            raise InputError("A secure sum needs at least two sites. Raise --nodes-per-round.")
        if self.budget is None:
            return None
        check_plugins(self.settings)
        encoded = bool(not resumed and self.settings.encoder and pinned(self.settings.encoder))
        return Survey(federation, self.settings, self.budget, public, encoded, caveats)

    def check_sites(self, sites: int) -> None:
        if self.masked and 0 < sites < FEWEST_SITES:
            raise InputError(f"This run has one site with labels. {TWO_SITES}")

    def check_model(self, model: "FlatModel", name: str, schema: Schema) -> None:
        if self.budget:
            from fedshift.privacy.dp.sgd import try_model

            try_model(model, name, schema.shape)

    def warnings(self, census: Census) -> Iterator[str]:
        settings, nodes = self.settings, census.nodes
        if self.masked and min(nodes, settings.nodes_per_round) == FEWEST_SITES:
            yield "Each sum is of two sites, so whoever knows one site's part knows the other's."
        if self.budget and signal(settings, nodes, census.counts.sum()) < FAINT * len(
            census.counts
        ):
            yield (
                f"These are few rows for ε = {settings.epsilon:g}, so expect the noise to drown "
                "much of what they teach. Use more rows, fewer sites or a higher --epsilon."
            )

    def results(self, total: Total, shared: Path | None) -> Total:
        """With noise, simulated nodes write theirs to the folder that they share."""
        if not (self.budget and shared):
            return total
        own = {m: (shared / site_result_path(m.name)).read_bytes() for m in total.senders}
        sums = summed(read_arrays(shared / site_tallies_path(member.name))[0] for member in own)
        return Total(sums, total.senders, {m: Outcome.model_validate_json(own[m]) for m in own})

    def spent(self) -> dict[str, Any]:
        """For a `Summary`. A finished run has asked each site for all its shares."""
        budget = self.budget
        return {"epsilon": budget.spent_by_a_whole_run, "delta": budget.delta} if budget else {}
