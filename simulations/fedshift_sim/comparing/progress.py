"""What a comparison prints while it runs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from fedshift.report.console import watch
from fedshift.report.table import Table
from fedshift.runs.records import Event
from fedshift.support.files import printable


class Silent:
    def say(self, text: str, error: bool = False) -> None:
        pass

    def tables(self, tables: Sequence[Table]) -> None:
        pass

    def one_run(self) -> AbstractContextManager[Callable[[Event], None] | None]:
        return nullcontext()

    def several_runs(self) -> AbstractContextManager[Callable[[Path, Event | None], None]]:
        """A listener for each run's events, and for None at its end."""
        return nullcontext(lambda folder, event: None)


class Terminal(Silent):
    def say(self, text: str, error: bool = False) -> None:
        print(text, file=sys.stderr if error else sys.stdout, flush=True)  # rich redirects these

    def tables(self, tables: Sequence[Table]) -> None:
        for table in tables:
            table.show()

    def one_run(self) -> AbstractContextManager[Callable[[Event], None] | None]:
        return watch()

    @contextmanager
    def several_runs(self) -> Iterator[Callable[[Path, Event | None], None]]:
        name, console = TextColumn("{task.description}", markup=False), Console()
        bars = Progress(BarColumn(20), MofNCompleteColumn(), name, console=console, transient=True)
        tasks: dict[Path, TaskID] = {}
        tenths_told = {0}  # runs side by side share their encoding, so one line serves all

        def show(folder: Path, event: Event | None) -> None:
            if folder not in tasks:
                tasks[folder] = bars.add_task(folder.name, total=None)
            if event is None:
                bars.remove_task(tasks.pop(folder))
            elif event.record:
                done, total = event.record.round, event.rounds
                bars.update(tasks[folder], description=folder.name, completed=done, total=total)
            elif event.share is not None:
                text, tenths = printable(event.text), int(10 * event.share)
                bars.update(tasks[folder], description=text, completed=100 * event.share, total=100)
                if not console.is_terminal and tenths not in tenths_told:
                    tenths_told.add(tenths)
                    self.say(text)
            elif event.kind in ("warning", "caution"):
                self.say(f"Warning: {folder.name}: {printable(event.text)}", error=True)

        with bars if console.is_terminal else nullcontext():
            yield show
