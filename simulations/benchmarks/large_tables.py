"""Time and memory from command to report on a large table: 50 columns over 12 sites.

OTHER is the root of another checkout, which then runs on the same files.
"""

import json
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.csv
from measure import FEDSHIFT, FOLDERS, TREE, Measurement, gigabytes, level_the_field, measure

from fedshift.report.table import Table
from fedshift.support.seeds import generator

SITES = 12
CLASSES = np.array(["none", "mild", "moderate", "severe"])
NUMBER_COLUMNS, TEXT_COLUMNS, TRUTH_COLUMNS = 38, 8, 4
CATEGORIES = np.array([f"type {letter}" for letter in "ABCDEFGH"])
BLANK_SHARE = 0.03


def patients(count: int, site: str, part: str) -> pa.Table:
    """Rows with a class mix of their own. Each class looks the same at every site."""
    columns = NUMBER_COLUMNS + TEXT_COLUMNS + TRUTH_COLUMNS
    centres = generator(0, "centres").normal(0, 0.3, (columns, len(CLASSES)))
    rng = generator(0, site, part)
    labels = rng.choice(len(CLASSES), count, p=rng.dirichlet(np.full(len(CLASSES), 2.0)))
    cells = {"id": pa.array([f"{site}-{part}-{row:07}" for row in range(count)])}
    for position, centre in enumerate(centres):
        values = centre[labels] + rng.normal(size=count)
        if position < NUMBER_COLUMNS:
            column = (100 + 15 * values).round(2)
        elif position < NUMBER_COLUMNS + TEXT_COLUMNS:
            column = CATEGORIES[np.digitize(values, np.linspace(-1.5, 1.5, len(CATEGORIES) - 1))]
        else:
            column = values > 0
        cells[f"x{position}"] = pa.array(column, mask=rng.random(count) < BLANK_SHARE)
    return pa.table(cells | {"site": [site] * count, "diagnosis": CLASSES[labels]})


def write_data(folder: Path, rows: int, one_table: bool) -> list[str | Path]:
    """Write the files, and return the options that name them."""
    tables = {
        (site, part): patients(round(share * rows / SITES), site, part)
        for site in (f"hospital-{number:02}" for number in range(SITES))
        for part, share in (("train", 0.7), ("test", 0.3))
    }
    folder.mkdir(parents=True)
    if one_table:
        pyarrow.csv.write_csv(pa.concat_tables(tables.values()), folder / "all.csv")
        return ["--dataset", folder / "all.csv", "--site", "site"]
    for (site, part), table in tables.items():
        (folder / site).mkdir(exist_ok=True)
        pyarrow.csv.write_csv(table.drop_columns("site"), folder / site / f"{part}.csv")
    return ["--dataset", folder]


def run(tree: Path, data: list[str | Path]) -> tuple[Measurement, float]:
    """The cost and the accuracy of a checkout's default run."""
    paths = os.pathsep.join(map(str, [tree, *(tree / folder for folder in FOLDERS[1:])]))
    # Python and Ray look in the working folder first, which must therefore hold no checkout.
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        command = [*FEDSHIFT, "simulate", *data, "--label=diagnosis", "--id=id", "--out=run"]
        cost = measure(command, environment={"PYTHONPATH": paths})
        return cost, json.loads(Path("run/summary.json").read_text())["accuracy"]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("other", required=False, type=click.Path(True, file_okay=False, path_type=Path))
@click.option("--rows", multiple=True, default=(1_000_000,), help="Rows of all sites.")
@click.option("--one-table", is_flag=True, help="One file with a site column, not 24 files.")
def main(other: Path | None, rows: tuple[int, ...], one_table: bool) -> None:
    if other and not (other / "fedshift/__main__.py").is_file():
        raise click.UsageError(f"{other} is no checkout of fedshift.")
    trees = {"This tree": TREE} | ({"Other tree": other.resolve()} if other else {})
    level_the_field(*trees.values())
    results = []
    for count in rows:
        with tempfile.TemporaryDirectory() as scratch:
            data, seconds = write_data(Path(scratch, "data"), count, one_table), []
            for name, tree in trees.items():
                cost, accuracy = run(tree, data)
                seconds.append(cost.seconds)
                figures = [f"{cost.seconds:.0f}", gigabytes(cost.peak_bytes), f"{accuracy:.3f}"]
                results.append([f"{count:,}", name, *figures, f"{seconds[0] / cost.seconds:.2f}"])
                click.echo(", ".join(results[-1][:-1]), err=True)
    header = ["Rows", "Code", "Seconds", "Peak memory", "Accuracy", "This tree's time ÷ it"]
    click.echo(Table(header, results, f"50 columns over {SITES} sites").markdown())


if __name__ == "__main__":
    main()
