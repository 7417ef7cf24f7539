"""What --epsilon costs: the default beside FedAvg, both private, for each ε.

docs/results.md says where to get rodents.csv.
"""

import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import click

from fedshift.runs.folder import RunFolder
from fedshift_sim import simulate

SCHEMA = Path(__file__).parents[1] / "experiments" / "rodents-schema.toml"
RODENTS = {
    "label": "species", "site": "plot", "id": "record_id", "time": "date",
    "test_from": "1998-01-01",
}  # fmt: skip
METHODS = {"default": {}, "FedAvg": {"method": "fedavg", "adapt": "prior"}}
FIGURES = ("accuracy", "adapted_accuracy", "prevalence_error", "interval_coverage")


def figures(settings: dict[str, Any], seeds: tuple[int, ...]) -> str:
    runs = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as out:
            result = simulate(out=Path(out) / "run", seed=seed, workers=0, report=False, **settings)
            runs.append(dict(result) | {"classes": len(RunFolder(result.folder).nodes().classes)})
    columns = {name: [run[name] for run in runs] for name in (*FIGURES, "classes")}
    return ", ".join(
        f"{name} {fmean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")
        for name, values in columns.items()
    )


@click.command(help=__doc__)
@click.option("--rodents", type=click.Path(exists=True), help="Use this table, not Fashion-MNIST.")
@click.option("--public", is_flag=True, help="Take the rodents' species as public.")
@click.option("--epsilon", "epsilons", multiple=True, default=(0.25, 1.0, 4.0), show_default=True)
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), show_default=True)
@click.option(
    "--method", "methods", multiple=True, type=click.Choice([*METHODS]), default=[*METHODS]
)
@click.option("--lr", type=float, help="In place of the default rate.")
@click.option("--validation", is_flag=True, help="Score on training rows set aside, for tuning.")
def main(
    rodents: str | None,
    public: bool,
    epsilons: tuple[float, ...],
    seeds: tuple[int, ...],
    methods: tuple[str, ...],
    lr: float | None,
    validation: bool,
) -> None:
    data: dict[str, Any] = {"dataset": "fashion-mnist", "scenario": "dirichlet", "nodes": 5}
    if rodents:
        data = RODENTS | {"dataset": rodents} | ({"public_schema": str(SCHEMA)} if public else {})
    data |= {"lr": lr, "validation": validation}
    for epsilon in epsilons:
        for name in methods:
            settings = data | METHODS[name] | {"epsilon": epsilon}
            click.echo(f"ε = {epsilon:g}, {name}: {figures(settings, seeds)}")


if __name__ == "__main__":
    main()
