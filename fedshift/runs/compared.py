"""comparison.json: a comparison's runs, and the settings that were asked for."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedshift.formats import Format
from fedshift.runs.folder import RunFolder, read_record
from fedshift.runs.records import Summary
from fedshift.runs.totals import by_rows
from fedshift.settings import Settings
from fedshift.settings.groups import Data, names

COMPARISON = "comparison.json"
OWN = "set."  # before a key of --set, where it stands among the settings
# Those that give a table each. Reading a column as text is a choice of model.
DATA_SETTINGS = names(Data) - {"data_dir", "text"}

Average = Literal["sites", "rows"]


class ComparedRun(BaseModel):
    name: str
    folder: str
    settings: Settings  # as asked for; the run's config.toml has the chosen values filled in
    dealt: bool = True  # by a scenario, rather than by the data's own sites
    diverged: str | None = None  # the message
    swept: list[str] = []  # the keys of `flat` that were given as lists
    selected_on: int | None = None  # the seed of the trials that choose its `candidate`
    code: str | None = None  # a digest of the user's own, if the run has any

    @property
    def candidate(self) -> dict[str, Any]:
        """The swept values, except those that change the data."""
        values = flat(self.settings)
        return {key: values[key] for key in self.swept if key not in DATA_SETTINGS}


class Comparison(BaseModel):
    format: int = Field(default_factory=lambda: Format.COMPARISON.version)
    # The settings format of its first call, whose defaults later calls keep.
    defaults: int = Field(default_factory=lambda: Format.SETTINGS.version)
    shared: Settings
    runs: list[ComparedRun]
    trials: list[ComparedRun] = []  # on validation rows, for --select
    earlier: list[ComparedRun] = []  # in the folder, but not asked for this time
    baseline: str | None = None  # the name or label of the rows that all others are paired with
    average: Average = "sites"


def read_comparison(folder: Path) -> Comparison:
    return read_record(folder / COMPARISON, Comparison, Format.COMPARISON)


def summary_of(folder: RunFolder, average: Average) -> Summary:
    """With its scores averaged as asked. Earlier summaries lack those by rows."""
    summary = folder.summary()
    return summary.model_copy(update=by_rows(folder.nodes().nodes) if average == "rows" else {})


def data_key(settings: Settings) -> tuple[object, ...]:
    return tuple(getattr(settings, name) for name in sorted(DATA_SETTINGS))


def flat(settings: Settings) -> dict[str, Any]:
    """Each setting, with the keys of --set among them."""
    return settings.model_dump(exclude={"set"}) | {OWN + k: v for k, v in settings.set.items()}


def varying(all_settings: list[Settings]) -> list[str]:
    """The keys of `flat` in which any two differ."""
    tables = [flat(settings) for settings in all_settings]
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({table.get(key) for table in tables}) > 1]
