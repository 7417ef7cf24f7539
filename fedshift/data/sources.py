"""From `--dataset` to sites."""

from fedshift.data.named import NAMES, load_named
from fedshift.data.scenarios import deal
from fedshift.data.sites import Site
from fedshift.errors import InputError
from fedshift.settings import Settings

VALIDATION_SHARE = 1 / 6


def load_sites(settings: Settings) -> list[Site]:
    """Every site of a simulation, in order of name."""
    if settings.dataset not in NAMES:
        raise InputError(f"There is no data set called {settings.dataset}.")
    train, test = load_named(settings.dataset, settings.data_dir)
    if settings.validation:
        train, test = train.split(VALIDATION_SHARE, settings.seed, "validation")
    return deal(train, test, settings)
