"""Small runs from command to report, by this tree and by another checkout, in turns.

    python simulations/benchmarks/small_runs.py ../fedshift-release --rodents rodents.csv

The rodents are the table of docs/results.md. The other checkout may lack --time, so it gets the
same rows as a folder for each plot.
"""

import argparse
import os
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pandas as pd
from measure import FOLDERS, TREE, level_the_field, measure
from turns import in_turns, medians

COMPARE = ["compare", "--methods=fedavg,fedprox,scaffold,iw-erm", "--seeds=3"]
RODENTS = ["simulate", "--label=species", "--id=record_id"]
TEST_FROM = "1998-01-01"
OURS, OTHER = "This tree", "Other tree"


def seconds(tree: Path, arguments: list[str]) -> float:
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [tree, *(tree / f for f in FOLDERS[1:])]))
    }
    # Python and Ray look in the working folder first, which must therefore hold no checkout.
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        command = [sys.executable, "-m", "fedshift", *arguments, "--out", "out"]
        return round(measure(command, environment=environment, memory=False).seconds, 2)


def rodent_commands(file: Path, folder: Path) -> tuple[list[str], list[str]]:
    """The other tree's, and this one's. Each has its own defaults."""
    table = pd.read_csv(file, dtype=str)
    parts = (table.pop("date") >= TEST_FROM).map({False: "train", True: "test"})
    for (plot, part), rows in table.groupby([table.pop("plot"), parts]):
        (folder / plot).mkdir(exist_ok=True)
        rows.to_csv(folder / plot / f"{part}.csv", index=False)
    other = [*RODENTS, f"--dataset={folder}"]
    this = [*RODENTS, f"--dataset={file}", "--site=plot", "--time=date", f"--test-from={TEST_FROM}"]
    return other, this


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the root of another checkout")
    parser.add_argument("--rodents", type=Path, help="also time this table")
    parser.add_argument("--compare", action="store_true", help="also time twelve digits runs")
    parser.add_argument("--repeats", type=int, default=3, help="most turns")
    parser.add_argument("--minutes", type=float, default=4, help="after which no turn may end")
    arguments = parser.parse_args()
    other = arguments.other.resolve()
    if not (other / "fedshift/__main__.py").is_file():
        parser.error(f"{arguments.other} is no checkout of fedshift")
    level_the_field(other)
    import matplotlib.font_manager  # noqa: F401 - or the first report would build its cache

    with tempfile.TemporaryDirectory() as folder:
        jobs = {"Digits": (["simulate"], ["simulate"])}
        if arguments.rodents:
            jobs["Rodents"] = rodent_commands(arguments.rodents.resolve(), Path(folder))
        if arguments.compare:
            jobs["Twelve digits runs"] = COMPARE, COMPARE
        rows = {
            name: {OURS: partial(seconds, TREE, ours), OTHER: partial(seconds, other, theirs)}
            for name, (theirs, ours) in jobs.items()
        }
        turns = in_turns(rows, arguments.repeats, arguments.minutes)
    print(medians("Seconds from command to report", turns, OURS, float, 1).markdown())


if __name__ == "__main__":
    main()
