"""Running a planned comparison, on lanes or on one engine. Either is started once."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedshift.data.checks.fingerprint import fingerprints
from fedshift.errors import DivergedError, FedshiftError, InputError, RunError
from fedshift.report.comparison.files import write_comparison_report
from fedshift.runs.compared import COMPARISON, ComparedRun, Comparison
from fedshift.runs.folder import RunFolder, fresh_path
from fedshift.runs.records import Event
from fedshift.runs.resuming import check_data
from fedshift.runs.selection import selected
from fedshift.settings import DATASETS
from fedshift.tracking import check_installed
from fedshift_sim.comparing.folder import begun_in, prepare, unfinished
from fedshift_sim.comparing.lanes import Lanes, packed
from fedshift_sim.comparing.plan import plan
from fedshift_sim.comparing.progress import Silent
from fedshift_sim.comparing.spreading import lanes_for, lanes_pay
from fedshift_sim.comparing.warming import warm_up
from fedshift_sim.continuing import claimed
from fedshift_sim.engine import Engine
from fedshift_sim.interrupts import InterruptedRun
from fedshift_sim.machine import may_fork

Outcomes = Iterator[tuple[ComparedRun, FedshiftError | None]]


def run_comparison(
    stored: Mapping[str, Any],
    flags: Mapping[str, Any],
    out: Path | None,
    display: Silent,
    own_process: bool = False,
) -> Path:
    """Run what has not finished, write the tables, and return the folder."""
    before = begun_in(out)
    planned = plan(stored, flags, before.defaults if before else None)
    for run in planned.runs:
        check_installed(run.settings)
    with Engine(planned.shared) as engine:
        if out and before:
            _check_data(before, planned, out, engine)
        lanes = _lanes(planned, out, engine, own_process)
        out = out or fresh_path("compare")
        with claimed(out / COMPARISON):
            runner = _Runner(out, engine, lanes, display)
            try:
                if planned.trials:
                    tuning = planned.model_copy(update={"runs": []})
                    runner.finish(tuning, tuning.trials, "trials on validation rows")
                final = planned.model_copy(update={"runs": selected(out, planned)})
                runner.finish(final, final.runs, "runs")
            except KeyboardInterrupt:
                raise InterruptedRun(out) from None
            finally:
                if lanes:
                    lanes.close()
            display.tables(write_comparison_report(out, page=planned.shared.report))
    display.say(f"\nTables and report: {out}" if planned.shared.report else f"\nTables: {out}")
    if runner.failures:
        raise RunError(
            f"{len(runner.failures)} of the runs in {out} failed, and are tried again when you "
            f"repeat the comparison. The first: {runner.failures[0]}"
        )
    return out


def _check_data(before: Comparison, planned: Comparison, out: Path, engine: Engine) -> None:
    """No run may join those that finished on the user's files, once these are edited."""
    asked = {(run.settings.dataset, run.settings.partition) for run in planned.runs}
    done = {
        (run.settings.dataset, run.settings.partition): run
        for run in before.earlier + before.runs + before.trials
        if RunFolder(out / run.folder).finished
    }
    for dataset, partition in asked & done.keys():
        if dataset in DATASETS and not Path(partition or "").is_file():
            continue
        run, source = done[dataset, partition], partition if dataset in DATASETS else dataset
        settings = run.settings.model_copy(update={"data_dir": planned.shared.data_dir})
        try:
            now = fingerprints(engine.sites(settings))
            check_data(RunFolder(out / run.folder), now, str(source))
        except InputError as error:
            raise InputError(f"{error} For other data, choose another --out.") from None


def _lanes(
    planned: Comparison, out: Path | None, engine: Engine, own_process: bool
) -> Lanes | None:
    """This loads the data, so bad data is refused before any folder is made."""
    waiting = [run.settings for run in unfinished(planned, out)]
    count, machine = lanes_for(planned.shared, len(waiting))
    objects = packed(waiting) if count > 1 else None
    datasets = {settings.dataset: settings for settings in reversed(waiting)}.values()
    paying = [lanes_pay(count, planned.shared, engine.sites(settings)) for settings in datasets]
    forked = may_fork(machine, own_process) and not machine.ray_address
    return Lanes(count, machine, objects, forked) if objects and all(paying) else None


class _Runner:
    def __init__(self, out: Path, engine: Engine, lanes: Lanes | None, display: Silent) -> None:
        self.out, self.engine, self.lanes, self.display = out, engine, lanes, display
        self.failures: list[FedshiftError] = []
        self._warm_nodes: int | None = None

    def finish(self, comparison: Comparison, runs: Sequence[ComparedRun], noun: str) -> None:
        """Store `comparison`, and run those of its `runs` that have not ended."""
        prepare(comparison, self.out)
        # Seed by seed, so that a row which cannot run shows early, and each has an early result.
        runs = sorted(runs, key=lambda run: (run.settings.nodes, run.settings.seed))
        waiting = [r for r in runs if not (r.diverged or RunFolder(self.out / r.folder).finished)]
        if done := len(runs) - len(waiting):
            self.display.say(f"{done} of {len(runs)} {noun} in {self.out} are done already.")
        titles = (f"[{number}/{len(runs)}]" for number in range(done + 1, len(runs) + 1))
        each = self._side_by_side if self.lanes else self._in_turn
        for run, error in each(waiting, titles):
            if isinstance(error, InputError):
                raise InputError(f"{run.name}: {error}")
            if error:
                self.display.say(str(error), error=True)
            if isinstance(error, DivergedError):
                run.diverged = str(error)
                RunFolder(self.out).write_record(COMPARISON, comparison)
            elif error:
                self.failures.append(error)

    def _in_turn(self, runs: Sequence[ComparedRun], titles: Iterator[str]) -> Outcomes:
        for run in runs:
            if run.settings.nodes != self._warm_nodes:
                self._warm_nodes = run.settings.nodes
                self.display.say("Starting the workers")
                warm_up(self.engine, run.settings)
            self.display.say(f"\n{next(titles)} {self.out / run.folder}")
            try:
                with self.display.one_run() as listener:
                    self.engine.run(RunFolder(self.out / run.folder), listener)
            except FedshiftError as error:
                yield run, error

    def _side_by_side(self, runs: Sequence[ComparedRun], titles: Iterator[str]) -> Outcomes:
        assert self.lanes
        by_folder = {self.out / run.folder: run for run in runs}
        if runs:
            self.display.say(f"Running {min(len(runs), self.lanes.count)} at a time")
        with self.display.several_runs() as show:
            for folder, news in self.lanes.run(list(by_folder)):
                if isinstance(news, Event):
                    show(folder, news)
                else:
                    show(folder, None)
                    self.display.say(f"{next(titles)} {folder}")
                    yield by_folder[folder], news
