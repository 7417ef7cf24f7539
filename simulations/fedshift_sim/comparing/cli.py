"""`fedshift compare`."""

from pathlib import Path
from typing import Any

import click

from fedshift.cli.options import DEPLOYMENT_ONLY, given_values, settings_options
from fedshift.methods import BASELINE, DEFAULT, registry
from fedshift_sim.interrupts import resumable


@click.command()
@click.option(
    "--methods",
    metavar="A,B",
    help=f"Any of {', '.join(registry())}, your own module:Name, and the variants of the "
    f"settings file.  [default: {BASELINE},{DEFAULT}]",
)
@click.option("--seeds", type=int, help="Seeds of each row, counting up from --seed.  [default: 1]")
@click.option(
    "--select",
    type=click.Choice(["validation", "none"], case_sensitive=False),
    help="Report each method at the listed values that do best on held-out training rows.",
)
@click.option(
    "--baseline", metavar="NAME", help="Pair every row with this method or variant, on each score."
)
@click.option(
    "--average",
    type=click.Choice(["sites", "rows"], case_sensitive=False),
    help="What counts alike in a score: each site, or each test row.  [default: sites]",
)
@click.option(
    "--out", type=click.Path(path_type=Path), help="The folder; name it again to go on with it."
)
@settings_options(without=("method", *DEPLOYMENT_ONLY), lists=True)
def compare(config: Path | None, out: Path | None, **flags: Any) -> None:
    """Run methods × settings × seeds on the same partitions, and write tables and a report.

    A setting may be a list, as in --lr 0.01,0.05 or --nodes 5,100. Run again with the same --out,
    it skips finished runs and resumes interrupted ones.
    """
    stored = given_values(config, {})
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    if "study" in stored:
        from fedshift.runs.folder import fresh_path
        from fedshift_sim.studies import run_study

        run_study(stored | given, out or fresh_path("study"))
        return

    with resumable("repeat the command with --out"):
        from fedshift_sim.comparing.progress import Terminal
        from fedshift_sim.comparing.running import run_comparison

        run_comparison(stored, given, out, Terminal(), own_process=True)
