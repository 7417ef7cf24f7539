"""`fedshift monitor`: each period's prevalence from the user's table as it stands today."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fedshift.cli import shared
from fedshift.errors import InputError
from fedshift.settings import known_encoding
from fedshift.support.files import printable

MOST_TO_LABEL = 100_000


@click.command()
@click.argument("paths", metavar="[RUN] FILE", nargs=-1, type=shared.PATH)
@shared.every_option
@shared.monitor_folder_option
@click.option(
    "--audit", metavar="COLUMN", help="Marks the rows that were drawn at random to label."
)
@click.option(
    "--to-label",
    type=click.IntRange(1, MOST_TO_LABEL),
    metavar="N",
    help="Draw N rows of the latest period for an audit, into to-label.csv.",
)
@click.option("--by", metavar="COLUMN", help="Also estimate each subgroup.")
@click.option("--weight", metavar="COLUMN", help="Survey weights.  [default: the run's]")
@click.option("--scores", metavar="COLUMNS", help="In place of RUN: any model's probabilities.")
@click.option("--label", metavar="COLUMN", help="With --scores: the labels, where they are known.")
@click.option("--site", help="The column of sites, if RUN has none; or one site, as for predict.")
@click.option("--time", metavar="COLUMN", help="The dates or numbers.  [default: the run's]")
@click.option("--id", "id_column", metavar="COLUMN", help="With --scores: ids, which may repeat.")
@shared.encoding_option
@shared.encoder_option
@shared.device_option
def monitor(
    paths: tuple[Path, ...],
    every: str,
    out: Path,
    audit: str | None,
    to_label: int | None,
    by: str | None,
    weight: str | None,
    scores: str | None,
    label: str | None,
    site: str | None,
    time: str | None,
    id_column: str | None,
    encoding: str | None,
    encoder: str | None,
    device: str,
) -> None:
    """Give each class's share at each site in each period, and one page for all sites.

    RUN is the folder of a finished run. FILE is your table as it stands today, with labels where
    they are known. Nothing is remembered between calls.

    \b
    Examples:
      fedshift monitor runs/last-year visits.csv --every month --out monthly
      fedshift monitor visits.csv --scores p_flu --label flu --site clinic --time date
    """
    if len(paths) != (1 if scores else 2):
        raise InputError("Give a RUN and a FILE, or only a FILE with --scores.")
    if not scores and (label or id_column):
        raise InputError("A run knows its columns. Leave --label and --id out, or use --scores.")

    from fedshift.data.options import Layout
    from fedshift.data.times.periods import known_period
    from fedshift.monitoring import folder
    from fedshift.monitoring.audit import audit_csv, drawn
    from fedshift.monitoring.by_scores import by_scores
    from fedshift.monitoring.reading import Asked
    from fedshift.report.monitor import latest_lines, write_monitor_page

    file, asked = paths[-1], Asked(known_period(every), audit, by, weight)
    encoding = encoding and known_encoding(encoding)
    folder.check(out, file)
    if scores:
        layout = Layout(label=label, site=site, time=time, id=id_column, encoding=encoding)
        read = by_scores(file, scores, layout, asked, _with_progress)
    else:
        from fedshift.monitoring.by_run import by_run
        from fedshift.runs.card import read_card

        card = read_card(paths[0], encoder, encoding)
        asked, label = replace(asked, weight=weight or card.weight), card.label
        read = by_run(paths[0], card, file, asked, site, time, device, _with_progress)
    findings = read.findings(progress=_with_progress)
    rows = drawn(read, findings, to_label or 0)
    folder.write(out, findings, audit_csv(read.table, rows, audit) if to_label else None)
    write_monitor_page(out, findings, label, len(rows))
    shared.warn(findings.warnings)
    for line in latest_lines(findings):
        click.echo(printable(line))
    if to_label:
        click.echo(f"{out / folder.TO_LABEL} has {len(rows):,} rows to label.")
    click.echo(f"Open {out / 'report.html'}. The figures are in {out / folder.TABLE}.")


def _with_progress(items: Sequence[Any], doing: str) -> Iterable[Any]:
    with shared.progress_bar() as progress:
        yield from progress.track(items, description=doing)
