"""A comparison's folder: a run folder for each planned run, kept from one call to the next."""

from pathlib import Path

from fedshift.runs.compared import COMPARISON, OWN, ComparedRun, Comparison, flat, read_comparison
from fedshift.runs.folder import RunFolder
from fedshift.runs.resuming import resumed_settings
from fedshift.settings import Settings
from fedshift.settings.groups import Hardware, Output, names
from fedshift.support.files import file_stem, slug
from fedshift_sim.continuing import check_same

# They say where and how fast a run goes, so they may change between calls.
MACHINE_SETTINGS = {"data_dir", *names(Hardware, Output)}


def folder_name(run: ComparedRun) -> str:
    values = flat(run.settings)
    words = [run.name, *(f"{key.removeprefix(OWN)} {values[key]}" for key in run.swept)]
    size = f"-nodes{run.settings.nodes}" if run.dealt else ""
    return f"{file_stem(slug(' '.join(words)))}{size}-seed{run.settings.seed}"


def begun_in(out: Path | None) -> Comparison | None:
    return read_comparison(out) if out and (out / COMPARISON).is_file() else None


def unfinished(comparison: Comparison, out: Path | None) -> list[ComparedRun]:
    """The runs and trials that `prepare` will leave to be run. Nothing is written."""
    asked = comparison.model_copy(deep=True)
    kept = _carry_over(asked, out) if out else set()
    done = {name for name in kept if out and RunFolder(out / name).finished}
    return [run for run in asked.trials + asked.runs if run.folder not in done]


def prepare(comparison: Comparison, out: Path) -> None:
    """Make the run folders, each ready for `Engine.run`, or keep those of an earlier call."""
    kept = _carry_over(comparison, out)
    if not (out / COMPARISON).exists():
        RunFolder(out).write_record(COMPARISON, comparison)
    for run in comparison.trials + comparison.runs:
        folder = RunFolder(out / run.folder)
        if run.folder not in kept:
            folder.create(run.settings, overwrite=True)
        elif not folder.finished:
            machine = run.settings.model_dump(include=MACHINE_SETTINGS)
            with folder.locked():
                folder.write_settings(resumed_settings(folder).model_copy(update=machine))
    # Last, or a kill could leave an old run under the digest of new code.
    RunFolder(out).write_record(COMPARISON, comparison)


def _carry_over(comparison: Comparison, out: Path) -> set[str]:
    """Take over the earlier runs that got anywhere with the same code. Returns their folders."""
    if not (before := begun_in(out)):
        return set()
    worked = {
        run.folder: run
        for run in before.runs + before.trials + before.earlier
        if (folder := RunFolder(out / run.folder)).started
        and (folder.finished or run.diverged or folder.rounds())
    }
    runs = comparison.runs + comparison.trials
    if worked:
        swept = {key for run in (*worked.values(), *runs) for key in run.swept}
        ignored = {"seed", *(key.partition(".")[0] for key in swept)}
        _check_same(before.shared, comparison.shared, f"The runs in {out}", ignored)
    # A run keeps its folder when a value becomes one of a list, which would name it otherwise.
    same = {_identity(run): run for run in worked.values()}
    stale = set()
    for run in runs:
        if old := same.get(_identity(run)) or worked.get(run.folder):
            _check_same(old.settings, run.settings, f"The run {out / old.folder}", ignored=set())
            run.folder = old.folder
            if run.code == old.code:
                run.diverged = old.diverged
            else:
                stale.add(run.folder)
    asked = {run.folder for run in runs}
    comparison.earlier = [run for name, run in worked.items() if name not in asked]
    return worked.keys() - stale


def _identity(run: ComparedRun) -> tuple[object, ...]:
    values = {key: v for key, v in flat(run.settings).items() if key not in MACHINE_SETTINGS}
    return run.name, run.folder.partition("/")[0], *sorted(values.items())


def _check_same(old: Settings, new: Settings, subject: str, ignored: set[str]) -> None:
    before, now = (each.model_dump(exclude=MACHINE_SETTINGS | ignored) for each in (old, new))
    check_same(before, now, subject)
