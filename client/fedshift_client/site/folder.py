"""A site's --dir: a folder for each run, a pointer to the latest answer, and each run's log."""

import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from fedshift.runs.folder import EVENTS, MODEL_CARD, RunFolder
from fedshift.runs.records import Event, EventKind
from fedshift.support.files import file_stem, printable, writing
from fedshift.support.stamps import now, stamped
from fedshift_client.privacy import JOURNAL

LATEST = "latest"
WORK = ".work"
EARLIER = "earlier"
NO_ANSWER = (EARLIER, JOURNAL, "state")


def run_folder(site_folder: Path, run: str) -> Path:
    """The coordinator names the run, and must not name one of the site's own files with it."""
    stem = file_stem(run)
    ours = stem.casefold() == LATEST or stem.endswith((".log", ".json", ".jsonl", ".toml"))
    return site_folder / (f"{stem}-run" if ours else stem)


def point_to(run: Path) -> None:
    """Make `latest` lead to `run`, in one step. It is relative, so the folder can be moved."""
    link = run.parent / f".{LATEST}.partial"
    link.unlink(missing_ok=True)
    link.symlink_to(run.name, target_is_directory=True)
    link.replace(run.parent / LATEST)


def keep_answer(run: Path) -> Path | None:
    """Copy the run's answer, if it has one, to the next folder under `earlier`."""
    if not (run / MODEL_CARD).exists():
        return None
    copy = next(path for number in count(1) if not (path := run / EARLIER / str(number)).exists())
    with writing(copy):
        shutil.copytree(run, copy, ignore=lambda at, _: NO_ANSWER if Path(at) == run else ())
    return copy


@dataclass(frozen=True)
class RunLog:
    """A site's log of one run: on standard error, and in the run's events.jsonl."""

    path: Path
    run: str

    def write(self, kind: EventKind, text: str) -> None:
        lead = {"warning": "Warning: ", "caution": "Warning: ", "failed": "Left out: "}
        print(stamped(lead.get(kind, "") + text, self.run), file=sys.stderr, flush=True)
        with suppress(OSError):  # the line above may be telling of a full disk
            self.path.mkdir(parents=True, exist_ok=True)
            event = Event(kind=kind, text=printable(text), time=now(), run=self.run)
            RunFolder(self.path).append(EVENTS, event)
