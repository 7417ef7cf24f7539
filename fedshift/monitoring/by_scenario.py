"""The periods that a drifting scenario dealt, as a finished run's model sees them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedshift.data.inputs import encode, encode_labels
from fedshift.data.sites import UNLABELLED, Site
from fedshift.data.times.periods import Grouping, periods_of
from fedshift.monitoring.by_run import guarded_of
from fedshift.monitoring.network import Findings
from fedshift.monitoring.reading import Read, Scored, Table
from fedshift.monitoring.record import Lessons
from fedshift.runs.card import read_card
from fedshift.runs.trained import TrainedModel
from fedshift.shift.cell import Cell
from fedshift.shift.likelihood import mix_of, total_variation
from fedshift.support.arrays import Ints


def by_scenario(run: Path, sites: Sequence[Site], late_labels: bool, device: str) -> Findings:
    card = read_card(run)
    schema, times = card.data_schema, np.concatenate([site.periods for site in sites])
    labels = np.full(len(times), UNLABELLED)
    if late_labels:
        labels = np.concatenate([encode_labels(site.test, schema) for site in sites])
    none = np.zeros(len(times), bool)  # were audited, or trained on

    def scored(site: Site, rows: Ints) -> Scored:
        model = TrainedModel.load(run, site.name, device, card)
        seen, guarded = model.cell(site.test, encode(site.test, schema, device)), guarded_of(model)
        cell = Cell(seen.logits, seen.bins, site.periods, margins=seen.margins)
        return Scored(
            site.name, rows, cell, none[rows], lambda _: guarded, model.cautions, model.left_out
        )

    by_site = np.split(np.arange(len(times)), np.cumsum([len(site.test) for site in sites]))
    table = Table(schema.classes, Grouping(times, *periods_of(times, "1"), []), labels, none)
    start = Lessons(network=card.network, backtest=card.backtest)
    return Read(table, map(scored, sites, by_site), start, [], list(card.cautions())).findings()


def errors(
    run: Path, sites: Sequence[Site], findings: Findings
) -> Iterator[tuple[str, int, float]]:
    """Each site's and period's, from the true mix of its rows."""
    schema = read_card(run).data_schema
    nowcasts = {(each.site, each.period.start): each.nowcast for each in findings.sites}
    for site in sites:
        assert site.periods is not None
        labels = encode_labels(site.test, schema)
        for period in np.unique(site.periods):
            nowcast = nowcasts[site.name, period]
            assert nowcast is not None
            truth = mix_of(labels[site.periods == period], len(schema.classes) + 1)
            yield site.name, int(period), total_variation(np.append(nowcast.share, 0), truth)
