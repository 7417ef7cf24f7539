"""comparison.json: a comparison's runs, and the settings that were asked for."""

from typing import Any

from pydantic import BaseModel, Field

from fedshift.formats import Format
from fedshift.settings import Settings

COMPARISON = "comparison.json"
OWN = "set."  # before a key of --set, where it stands among the settings
# With the seed, these fix every node's rows.
DATA_SETTINGS = (
    "dataset", "label", "id", "site", "time", "test_from", "scenario", "skew", "train_alpha",
    "test_alpha", "classes_per_node", "common_test", "partition", "validation", "nodes",
    "categorical", "numeric", "ignore", "keep_label", "header", "encoding", "thresholds",
)  # fmt: skip


class ComparedRun(BaseModel):
    name: str
    folder: str
    settings: Settings  # as asked for; the run's config.toml has the chosen values filled in
    dealt: bool = True  # by a scenario, rather than by the data's own sites
    diverged: str | None = None  # the message
    swept: list[str] = []  # the keys of `flat` that were given as lists
    selected_on: int | None = None  # the seed of the trials that choose its `candidate`

    @property
    def candidate(self) -> dict[str, Any]:
        """The swept values, except those that change the data."""
        values = flat(self.settings)
        return {key: values[key] for key in self.swept if key not in DATA_SETTINGS}


class Comparison(BaseModel):
    format: int = Field(default_factory=lambda: Format.COMPARISON.version)
    defaults: int = 1  # the settings format of its first call, whose defaults later calls keep
    shared: Settings
    runs: list[ComparedRun]
    trials: list[ComparedRun] = []  # on validation rows, for --select
    earlier: list[ComparedRun] = []  # in the folder, but not asked for this time


def data_key(settings: Settings) -> tuple[object, ...]:
    return tuple(getattr(settings, name) for name in DATA_SETTINGS)


def flat(settings: Settings) -> dict[str, Any]:
    """Each setting, with the keys of --set among them."""
    return settings.model_dump(exclude={"set"}) | {OWN + k: v for k, v in settings.set.items()}


def varying(all_settings: list[Settings]) -> list[str]:
    """The keys of `flat` in which any two differ."""
    tables = [flat(settings) for settings in all_settings]
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({table.get(key) for table in tables}) > 1]
