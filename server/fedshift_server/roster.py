"""Who takes part in a run: simulated nodes, or the sites that a server has enrolled."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fedshift.data.schema.agreement import Disclosures
from fedshift.data.schema.misfits import without_rare_columns
from fedshift.errors import InputError, RunError
from fedshift.protocol import Introduction
from fedshift.runs.records import Event
from fedshift.settings import Settings
from fedshift.shift.cautions import Caution, gathered
from fedshift.support import stamps
from fedshift_server.federation import Member
from fedshift_server.preparing import checks
from fedshift_server.privacy.policy import Privacy
from fedshift_server.rounds import Rounds

Misfits = dict[str, InputError]


@dataclass
class Roster:
    """Simulated nodes. They name themselves, all come, and any fault of theirs stops the run."""

    data: dict[str, str] = field(default_factory=dict)  # their fingerprints
    size: int | None = None  # once one of them has said
    real_sites: ClassVar[bool] = False  # for the run's records
    noise_caveats: ClassVar[Sequence[str]] = (
        "A simulation draws its noise from --seed, and reports each site's exact results. "
        "It shows what privacy costs, but its run folder is not private.",
    )

    def limits(self, settings: Settings) -> tuple[float | None, float]:
        """The timeout and the quorum."""
        return None, 1.0

    def folder(self, run_folder: Path) -> Path | None:
        """Where the nodes keep their files, if the coordinator shares that with them."""
        return run_folder.resolve()

    def names(self, online: Iterable[int]) -> Mapping[int, str]:
        """Of all that may take part, by Flower id."""
        return {node_id: f"node {node_id}" for node_id in online}

    def welcome(self, member: Member, introduction: Introduction) -> None:
        member.name, self.size = introduction.name, introduction.federation_size

    def begins_with(self, joined: int) -> bool:
        """Once all that are online have been asked."""
        return joined == self.size

    def expected(self) -> set[str]:
        """The names that are known before anyone joins."""
        return set()

    def misfits(self, told: Disclosures, find: Callable[[Disclosures], Misfits]) -> Misfits:
        """Those that are left out, so that the others can agree on a schema."""
        return {}

    def without_rare_columns(self, told: Disclosures) -> tuple[Disclosures, Sequence[str]]:
        return told, []

    def update(self, members: Collection[Member]) -> None:
        """Mark those that were revoked: they are asked nothing more."""

    def check(self, rounds: Rounds, run_folder: Path) -> None:
        """Before a new run trains."""
        checks.check_room(rounds, run_folder)

    def between_checkpoints(self, settings: Settings, privacy: Privacy) -> float:
        return settings.checkpoint_seconds

    def gathered(self, by_site: Mapping[str, Iterable[Caution]]) -> list[Caution]:
        return gathered(by_site, simulated=True)

    def stamped(self, event: Event, run: str) -> Event:
        return event


class Enrolled(Roster):
    """Real sites. Each has its own files, and a run goes on without one that fails."""

    real_sites, noise_caveats = True, ()

    def __init__(self, enrolled: Callable[[], Mapping[int, str]]) -> None:
        super().__init__()
        self._enrolled = enrolled

    def limits(self, settings: Settings) -> tuple[float | None, float]:
        return settings.round_timeout, settings.quorum

    def folder(self, run_folder: Path) -> None:
        return None

    def names(self, online: Iterable[int]) -> Mapping[int, str]:
        self.size = len(names := self._enrolled())
        return names

    def welcome(self, member: Member, introduction: Introduction) -> None:
        """A site goes by the name that it was enrolled with."""

    def begins_with(self, joined: int) -> bool:
        return True

    def expected(self) -> set[str]:
        return set(self._enrolled().values())

    def misfits(self, told: Disclosures, find: Callable[[Disclosures], Misfits]) -> Misfits:
        return find(told)

    def without_rare_columns(self, told: Disclosures) -> tuple[Disclosures, Sequence[str]]:
        return without_rare_columns(told)

    def update(self, members: Collection[Member]) -> None:
        enrolled = self._enrolled()
        for member in members:
            member.revoked = member.name not in enrolled.values()
            if member.node_id not in enrolled:
                member.node_id = None
        if any(m.labelled for m in members) and all(m.revoked for m in members if m.labelled):
            raise RunError("Every site of this run that has labels has been revoked.")

    def check(self, rounds: Rounds, run_folder: Path) -> None:
        if rounds.method.pools_rows:
            name = rounds.method.settings.method
            raise InputError(f"{name} needs all rows in one place. Use it in a simulation.")

    def between_checkpoints(self, settings: Settings, privacy: Privacy) -> float:
        """No resume may go back to a round that the sites would not repeat."""
        return settings.checkpoint_seconds if privacy.repeatable else 0

    def gathered(self, by_site: Mapping[str, Iterable[Caution]]) -> list[Caution]:
        return gathered(by_site, simulated=False)

    def stamped(self, event: Event, run: str) -> Event:
        return event.model_copy(update={"time": stamps.now(), "run": run})
