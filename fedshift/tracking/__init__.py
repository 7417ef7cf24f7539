"""`--track`: a copy of a run's figures, for TensorBoard or MLflow."""

import pkgutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, Protocol

from pydantic import BaseModel

from fedshift.errors import InputError
from fedshift.runs.folder import RunFolder
from fedshift.runs.records import Event, Listener
from fedshift.settings import Settings
from fedshift.support.offline import switch_off_telemetry

Figures = Mapping[int, Mapping[str, float]]  # by round
Ending = Literal["FINISHED", "FAILED", "KILLED"]

SECONDS_BETWEEN_COPIES = 2.0


class Tracker(Protocol):
    """Made from a run's folder and its name, which is unique and survives a resume."""

    rounds: int  # the last that it holds

    def log(self, figures: Figures) -> None: ...

    def close(self, ending: Ending) -> None: ...


def check_installed(settings: Settings) -> None:
    if (name := settings.track) != "none" and not find_spec(name):
        raise InputError(f"--track {name} needs an extra: pip install 'fedshift[{name}]'.")


@contextmanager
def tracked(
    folder: RunFolder, run: str, listener: Listener | None, warn: Callable[[str], None]
) -> Iterator[Listener | None]:
    """`listener`, and the tracker of the folder's settings. A tracker that fails stops no run."""
    if (name := folder.settings().track) == "none":
        yield listener
        return
    copier = _Copier(name, folder, run, warn)

    def listen(event: Event) -> None:
        if event.kind == "round" and time.monotonic() >= copier.due:
            copier.copy()
        if listener:
            listener(event)

    try:
        yield listen
    except BaseException as error:
        copier.copy("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    copier.copy("FINISHED")


class _Copier:
    """It copies from metrics.jsonl, so that a resumed run has each round once."""

    def __init__(self, name: str, folder: RunFolder, run: str, warn: Callable[[str], None]) -> None:
        self.name, self.folder, self.run, self.warn = name, folder, run, warn
        self.tracker: Tracker | None = None
        self.due, self.broken = 0.0, False

    def copy(self, ending: Ending | None = None) -> None:
        if self.broken:
            return
        try:
            self._copy(ending)
        except Exception as error:
            self.broken = True
            self.warn(f"Tracking with {self.name} has stopped: {error}")
        self.due = time.monotonic() + SECONDS_BETWEEN_COPIES

    def _copy(self, ending: Ending | None) -> None:
        if not (records := self.folder.rounds()):
            return
        if self.tracker is None:
            switch_off_telemetry()
            kind = pkgutil.resolve_name(f"{__name__}.{self.name}:Tracker")
            self.tracker = kind(self.folder, self.run)
        held, last = self.tracker.rounds, records[-1].round  # a round that was given up has no line
        self.tracker.log({each.round: _figures(each) for each in records if each.round > held})
        self.tracker.rounds = max(held, last)
        if ending == "FINISHED":
            final = _figures(self.folder.summary())
            self.tracker.log({last: {f"final/{key}": v for key, v in final.items()}})
        if ending:
            self.tracker.close(ending)


def _figures(record: BaseModel) -> dict[str, float]:
    values = record.model_dump(exclude={"format", "round", "seed"})
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
