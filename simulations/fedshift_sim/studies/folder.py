"""A study's folder. study.json holds its settings and finished draws, which a second call skips."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel

from fedshift.formats import Format
from fedshift.report.page import Section, write_page
from fedshift.report.table import Table, write_tables
from fedshift.runs.folder import RunFolder, read_record
from fedshift.settings import dashed
from fedshift.support.files import csv_text, write_atomically
from fedshift_sim.continuing import check_same, claimed
from fedshift_sim.studies.settings import StudySettings

STUDY = "study.json"
# No draw's result depends on these, so they may change between calls.
FREE_SETTINGS = {"data_dir", "device", "threads", "seed", "seeds"}

Row = dict[str, Any]


class StudyRecord(BaseModel):
    format: int = Format.STUDY.version
    settings: dict[str, Any]
    finished: dict[str, list[Row]] = {}


@dataclass(frozen=True)
class StudyFolder:
    out: Path
    record: StudyRecord

    def once(self, name: str, compute: Callable[[], list[Row]]) -> list[Row]:
        if name not in self.record.finished:
            click.echo(f"Running {name}", err=True)
            self.record.finished[name] = compute()
            RunFolder(self.out).write_record(STUDY, self.record)
        return self.record.finished[name]

    def publish(self, title: str, rows: Sequence[Row], sections: Sequence[Section]) -> None:
        """Write results.csv, the sections' tables and report.html, and show the first table."""
        tables = [part for section in sections for part in section.parts if isinstance(part, Table)]
        lines = [list(rows[0]), *(list(row.values()) for row in rows)]
        write_atomically(self.out / "results.csv", csv_text(lines))
        write_tables(self.out, tables)
        used = [[dashed(key), str(value)] for key, value in self.record.settings.items()]
        appendix = Section("Settings", [Table(["Setting", "Value"], used, text_columns=2)], True)
        dataset = Path(self.record.settings["dataset"]).name
        write_page(self.out, f"{title} on {dataset}", [*sections, appendix])
        tables[0].show()
        click.echo(f"\nReport: {self.out / 'report.html'}")


@contextmanager
def open_study(settings: StudySettings, out: Path) -> Iterator[StudyFolder]:
    now = settings.model_dump(exclude=FREE_SETTINGS)
    with claimed(out / STUDY):
        record = StudyRecord(settings=now)
        if (out / STUDY).is_file():
            record = read_record(out / STUDY, StudyRecord, Format.STUDY)
        check_same(record.settings, now, f"The study in {out}")
        yield StudyFolder(out, record)
