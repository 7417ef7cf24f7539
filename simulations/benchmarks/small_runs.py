"""Small runs from command to report, by this tree and by another checkout, in turns.

    python simulations/benchmarks/small_runs.py ../fedshift-release --rodents rodents.csv

The rodents are the table of docs/results.md. The other checkout may lack --time, so it gets the
same rows as a folder for each plot.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pandas as pd
from measure import FOLDERS, TREE, level_the_field, measure, paired_ratio

from fedshift.report.table import Table

COMPARE = ["compare", "--methods=fedavg,fedprox,scaffold,iw-erm", "--seeds=3"]
RODENTS = ["simulate", "--label=species", "--id=record_id"]
TEST_FROM = "1998-01-01"
EARLIER_BUDGET = ["--rounds=30", "--local-steps=10"]

Jobs = dict[str, tuple[list[str], list[str]]]  # the other tree's command, and this one's


def seconds(tree: Path, arguments: list[str]) -> float:
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [tree, *(tree / f for f in FOLDERS[1:])]))
    }
    # Python and Ray look in the working folder first, which must therefore hold no checkout.
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        command = [sys.executable, "-m", "fedshift", *arguments, "--out", "out"]
        return measure(command, environment=environment, memory=False).seconds


def rodent_jobs(file: Path, folder: Path) -> Jobs:
    table = pd.read_csv(file, dtype=str)
    parts = (table.pop("date") >= TEST_FROM).map({False: "train", True: "test"})
    for (plot, part), rows in table.groupby([table.pop("plot"), parts]):
        (folder / plot).mkdir(exist_ok=True)
        rows.to_csv(folder / plot / f"{part}.csv", index=False)
    other = [*RODENTS, f"--dataset={folder}"]
    this = [*RODENTS, f"--dataset={file}", "--site=plot", "--time=date", f"--test-from={TEST_FROM}"]
    return {
        "Rodents, each with its defaults": (other, this),
        "Rodents, 30 rounds of 10 steps": (other, this + EARLIER_BUDGET),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the root of another checkout")
    parser.add_argument("--rodents", type=Path, help="also time this table")
    parser.add_argument("--compare", action="store_true", help="also time twelve digits runs")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    other = arguments.other.resolve()
    if not (other / "fedshift/__main__.py").is_file():
        parser.error(f"{arguments.other} is no checkout of fedshift")
    level_the_field(other)
    with tempfile.TemporaryDirectory() as folder:
        jobs: Jobs = {"Digits": (["simulate"], ["simulate"])}
        jobs |= rodent_jobs(arguments.rodents.resolve(), Path(folder)) if arguments.rodents else {}
        jobs |= {"Twelve digits runs": (COMPARE, COMPARE)} if arguments.compare else {}
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
        for _ in range(arguments.repeats):
            theirs: dict[str, float] = {}  # two jobs may share the other tree's command
            for name, (before, now) in jobs.items():
                if str(before) not in theirs:
                    theirs[str(before)] = seconds(other, before)
                times[name].append((theirs[str(before)], seconds(TREE, now)))
                print("{}: {:.1f} s, now {:.1f} s".format(name, *times[name][-1]), file=sys.stderr)
    rows = []
    for name, pairs in times.items():
        earlier, later = zip(*pairs, strict=True)
        medians = (f"{statistics.median(each):.1f}" for each in (earlier, later))
        rows.append([name, *medians, f"{paired_ratio(later, earlier):.2f}"])
    header = ["Job", "Other tree", "This tree", "Median ratio"]
    print(Table(header, rows, "Seconds from command to report").markdown())


if __name__ == "__main__":
    main()
