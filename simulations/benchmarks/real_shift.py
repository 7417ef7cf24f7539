"""The default prevalence beside its rivals, by site and period, on real tables whose mix moved.

docs/results.md says what FOLDER holds, and defines the scores. Install quapy first. In the first
table, no label after a set's cut reaches any method.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pandas as pd
import quapy
from quapy.method import aggregative
from sklearn.linear_model import LogisticRegression

from fedshift import Result
from fedshift.data.inputs import encode, encode_labels
from fedshift.data.sources import load_sites
from fedshift.data.times.periods import periods_of
from fedshift.monitoring.api import as_source
from fedshift.monitoring.by_run import by_run
from fedshift.monitoring.reading import Asked
from fedshift.report.table import Table, score
from fedshift.runs.card import read_card
from fedshift.runs.folder import RunFolder
from fedshift.runs.trained import TrainedModel
from fedshift.shift.likelihood import mix_of, total_variation
from fedshift.shift.safeguards.evidence import em_step
from fedshift.shift.safeguards.history import recent_mix
from fedshift_sim import simulate

FEWEST_ROWS, AUDITED, LARGE_CELL = 20, 20, 100
PEERS, MOST_PEER_ROWS = ("PCC", "EMQ", "KDEyML"), 20_000


@dataclass(frozen=True)
class Data:
    file: str
    test_from: str
    every: str = "month"
    label: str = "label"
    site: str = "site"
    time: str = "time"
    id: str | None = None


SETS = {
    "rodents": Data("rodents.csv", "1998-01-01", "quarter", "species", "plot", "date", "record_id"),
    "rain": Data("rain.parquet", "2020-01-01", "month", "RainTomorrow", "Location", "Date"),
    "beijing": Data("timed/beijing_air.parquet", "2015-10-01"),
    "flights": Data("timed/flights.parquet", "2013-09-01", "week"),
    "ebola": Data("timed/ebola_status.parquet", "2014-12-15"),
    "shelter": Data("timed/shelter_outcomes.parquet", "2022-04-01"),
    "police": Data("timed/police_stops.parquet", "2017-08-15"),
    "hotel": Data("timed/hotel_segment.parquet", "2017-04-01"),
}


def peers(features: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, Callable]:
    """Each learns from a sample of the pooled rows in fedshift's encoding, and is not tuned."""
    quapy.environ["N_JOBS"] = 1
    rows = np.random.default_rng(seed).permutation(len(labels))[:MOST_PEER_ROWS]
    # Their cross-validation needs five rows of each class.
    rows = np.union1d(
        rows, np.flatnonzero(np.bincount(labels[rows], minlength=labels.max() + 1)[labels] < 5)
    )
    made = {name: getattr(aggregative, name)(LogisticRegression(max_iter=300)) for name in PEERS}
    return {name: peer.fit(features[rows], labels[rows]).predict for name, peer in made.items()}


def cell_scores(run: Path, every: str, with_peers: bool) -> Iterator[dict[str, float]]:
    settings = RunFolder(run).settings()
    sites, schema = load_sites(settings), TrainedModel.load(run).card.data_schema
    classes, rivals = len(schema.classes), {}
    if with_peers:
        features = np.concatenate([encode(site.train, schema, "cpu") for site in sites])
        labels = np.concatenate([encode_labels(site.train, schema) for site in sites])
        rivals = peers(features, labels, settings.seed)
    for site in (site for site in sites if len(site.test)):
        model = TrainedModel.load(run, site.name)
        features, labels = encode(site.test, schema, "cpu"), encode_labels(site.test, schema)
        cell, periods = model.cell(site.test, features), periods_of(site.test.times, every)[1]
        last = recent = own = getattr(model.quantifier, "last_mix", model.quantifier.reference)
        if len(past := encode_labels(site.train, schema)):
            last, recent = mix_of(past, classes), recent_mix(past, site.train.times, classes)
        for rows in (np.flatnonzero(periods == period) for period in np.unique(periods)):
            if len(rows) < FEWEST_ROWS:
                continue
            truth = mix_of(labels[rows][(labels[rows] >= 0) & (labels[rows] < classes)], classes)
            found = model.predict(features[rows], cell[rows])
            probs = model.quantifier.calibrator.probs(cell.logits[rows])
            mixes = {"Error": found.prevalence, "Last mix": last, "Recent mix": recent}
            mixes["Mean probability"] = em_step(probs, own)
            mixes |= {name: predict(features[rows]) for name, predict in rivals.items()}
            codes = {caution.code for caution in found.cautions}
            yield {name: total_variation(mix, truth) for name, mix in mixes.items()} | {
                "Coverage": np.mean((found.low - 1e-9 <= truth) & (truth <= found.high + 1e-9)),
                "Width": np.mean(found.high - found.low),
                "new-class": "new-class" in codes,
                "not-label-shift": "not-label-shift" in codes,
            }


def monitor_scores(run: Result, path: Path, data: Data) -> dict[str, float]:
    """With labels a period late; and with only those of an audit in each large cell."""
    table = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    table = table[table[data.time] >= data.test_from].sample(frac=1, random_state=0)
    late = run.monitor(table, every=data.every)
    late["held"] = late.prevalence.between(late.nowcast_low - 1e-9, late.nowcast_high + 1e-9)
    sites, half = late[(late.site != "") & (late.rows >= FEWEST_ROWS)], late["class"].nunique() / 2
    asked, source = Asked(data.every), as_source(table, [])
    track = by_run(run.folder, read_card(run.folder), source, asked).findings().track
    track = pd.DataFrame(track.values())
    scores = {
        "Error": half * (sites.nowcast - sites.prevalence).abs().mean(),
        "Previous period": np.average(track.reused_error, weights=track.cells),
        "Coverage": sites.held.mean(),
        "Width": (sites.nowcast_high - sites.nowcast_low).mean(),
        "Network's coverage": late.held[late.site == ""].mean(),
        "Accuracy: bias": (track.accuracy - track.true_accuracy).mean(),
        "mean miss": (track.accuracy - track.true_accuracy).abs().mean(),
    }
    seconds = pd.to_datetime(table[data.time]).to_numpy("datetime64[s]").astype(float)
    cells = table.groupby([data.site, periods_of(seconds, data.every)[1]])[data.label]
    drawn = (cells.cumcount() < AUDITED) & (cells.transform("size") >= LARGE_CELL)
    audit = table.assign(**{data.label: table[data.label].where(drawn)}, drawn=drawn)
    keys, large = ["site", "period", "class"], sites[sites.rows >= LARGE_CELL]
    found = large[keys].merge(run.monitor(audit, every=data.every, audit="drawn"))
    if not len(found):
        return scores | {"Audit ÷ count": None, "its coverage": None}
    counted = large[keys].merge(run.monitor(audit[drawn], every=data.every))
    truth = large.prevalence.to_numpy()
    return scores | {
        "Audit ÷ count": (found.prevalence - truth).abs().sum()
        / (counted.prevalence - truth).abs().sum(),
        "its coverage": ((found.low - 1e-9 <= truth) & (truth <= found.high + 1e-9)).mean(),
    }


def run_scores(path: Path, data: Data, with_peers: bool, **given: object) -> list[dict[str, float]]:
    given |= {key: getattr(data, key) for key in ("label", "site", "time", "id", "test_from")}
    with tempfile.TemporaryDirectory() as out:
        run = simulate(path, **given, out=out, report=False, eval_every=0, workers=0)
        cells = list(cell_scores(Path(out), data.every, with_peers))
        late = monitor_scores(run, path, data)
    means = {name: np.mean([cell[name] for cell in cells]) for name in cells[0]}
    return [means | {"Accuracy": run.accuracy, "Adapted": run.adapted_accuracy}, late]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(SETS), multiple=True, help="Some of the sets.")
@click.option("--seed", default=6, show_default=True, help="The first.")
@click.option("--seeds", default=3, show_default=True)
@click.option("--peers/--no-peers", "with_peers", default=True, help="QuaPy, on the first seed.")
@click.option("--predictor", default="shared", help="local is the method as published.")
@click.option("--safeguards/--no-safeguards", default=None)
def main(
    folder: Path, only: tuple[str, ...], seed: int, seeds: int, with_peers: bool, **given: object
) -> None:
    warnings.simplefilter("ignore")
    tables = {"With no label after the cut": {}, "fedshift monitor, with labels a period late": {}}
    for name in only or SETS:
        data = SETS[name]
        runs = [
            run_scores(folder / data.file, data, with_peers and each == seed, seed=each, **given)
            for each in range(seed, seed + seeds)
        ]
        for table, scores in zip(tables.values(), zip(*runs, strict=True), strict=True):
            table[name] = pd.DataFrame(scores, dtype=float).mean()
        click.echo(f"{name} is done.", err=True)
    for title, table in tables.items():
        means = pd.DataFrame(table).T
        rows = [
            [name, *(None if np.isnan(v) else score(v) for v in row)]
            for name, row in means.iterrows()
        ]
        Table(["Set", *means.columns], rows, title).show()


if __name__ == "__main__":
    main()
