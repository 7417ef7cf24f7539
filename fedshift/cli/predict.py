"""`fedshift predict`: prevalence and adapted predictions for new rows, from a run folder alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedshift.cli import shared
from fedshift.cli.shared import FILE, PATH, PERIODS
from fedshift.support.files import write_atomically
from fedshift.support.spelling import site_key

if TYPE_CHECKING:
    from fedshift.data.new_rows import NewRows
    from fedshift.data.schema.agreed import Schema
    from fedshift.runs.groups import Group


@click.command()
@click.argument("run", type=PATH)
@click.argument("file", type=PATH)
@click.option("--out", type=FILE, help="Write a prediction for each row to this CSV file.")
@click.option("--site", help="The site whose rows these are; in a file of many, the one to use.")
@click.option("--every", metavar="PERIOD", help=f"Give a prevalence for each period: {PERIODS}.")
@click.option("--time", help="The column of dates for --every.  [default: the run's]")
@click.option("--plot", type=FILE, help="Draw the prevalence in this .png, .svg or .pdf file.")
@shared.device_option
@shared.encoding_option
@shared.encoder_option
@click.option("--overwrite", is_flag=True, help="Replace the files in --out and --plot.")
def predict(
    run: Path,
    file: Path,
    out: Path | None,
    site: str | None,
    every: str | None,
    time: str | None,
    plot: Path | None,
    device: str,
    encoding: str | None,
    encoder: str | None,
    overwrite: bool,
) -> None:
    """Print each class's share of the rows in FILE, with a 95% interval, as CSV.

    RUN is the folder of a finished run. FILE holds new rows in the form that the run was trained
    on: a table, an .npz file or a folder of images. It needs no labels. A table with the run's
    site column is handled site by site.

    \b
    Examples:
      fedshift predict runs/last-year this-month.csv --site north --out predictions.csv
      fedshift predict runs/last-year this-year.csv --every month --plot months.png
    """
    if out:
        shared.check_output("--out", out, [".csv"], [file], overwrite)
    if plot:
        shared.check_output("--plot", plot, [".png", ".svg", ".pdf"], [file], overwrite)

    from fedshift.data.new_rows import read_new_rows
    from fedshift.data.times.periods import known_period
    from fedshift.runs.card import read_card, time_column
    from fedshift.runs.predictions import predictions_csv

    card = read_card(run, encoder, encoding)
    every = every and known_period(every)
    classes, time = card.data_schema.classes, time_column(card, every, time)
    new = read_new_rows(file, card.data_schema, card.layout(time=time), every)
    if card.data_schema.encoder:
        _encode(new, card.data_schema, site, device)
    # Only now, so that PyTorch's memory does not come on top of the reader's.
    from fedshift.runs.groups import predict_groups

    result = predict_groups(run, card, new, site, device)
    shared.warn(result.warnings)
    if out:
        write_atomically(out, predictions_csv(result.rows, classes, result.plain, result.adapted))
    if plot:
        from fedshift.report.figures.prevalence import prevalence_plot
        from fedshift.report.page import rendered

        kind = plot.suffix.lower()[1:]
        write_atomically(plot, rendered(prevalence_plot(result.groups, classes), [kind])[kind])
    shared.print_csv(_table(result.groups, classes))


def _encode(new: "NewRows", schema: "Schema", site: str | None, device: str) -> None:
    """Ahead of predicting, to show progress. Of a table with several sites, only `site` is used."""
    from fedshift.data.inputs import embedding_of

    own = [at for name, at in (new.sites or {}).items() if site_key(name) == site_key(site or "")]
    with shared.progress_bar() as progress:
        task = progress.add_task("Encoding", total=1)
        for share in embedding_of(schema).work([*map(new.rows.subset, own)] or [new.rows], device):
            progress.update(task, completed=share)


def _table(groups: Sequence["Group"], classes: Sequence[str]) -> list[list[object]]:
    lines: list[list[object]] = []
    for group in groups:
        where: dict[str, object] = {} if group.site is None else {"site": group.site}
        if group.period is not None:
            where |= {"period": group.period.name, "rows": group.rows}
        for name, *figures in zip(classes, group.prevalence, group.low, group.high, strict=True):
            lines.append([*where.values(), name, *map("{:.6f}".format, figures), group.warnings])
    return [[*where, "class", "prevalence", "low", "high", "warnings"], *lines]
