"""The VRLS poster's single-node experiment: how far each estimator's ratio is from the truth."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.data.sites import Rows
from fedshift.settings import validated
from fedshift.shift.cell import Cell
from fedshift.shift.estimators import find_estimator
from fedshift.shift.likelihood import total_variation, uniform
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.weights import shares
from fedshift.support.arrays import Floats
from fedshift.support.seeds import generator
from fedshift_sim.studies import ratio_report
from fedshift_sim.studies.bench import Bench, Source, mostly_one, ratio_error
from fedshift_sim.studies.folder import Row, open_study
from fedshift_sim.studies.settings import RatioStudySettings

# By method and ζ: a quantifier, and its predictor's logits for all test rows.
Estimators = dict[tuple[str, float | None], tuple[Quantifier, Floats]]


def run(values: dict[str, Any], out: Path) -> None:
    settings = validated(RatioStudySettings, values)
    bench = Bench(settings)
    rows: list[Row] = []
    with open_study(settings, out) as folder:
        for mix in ("balanced", "skewed"):
            for seed in settings.drawn_seeds:
                compute = partial(_errors, bench, settings, mix, seed)
                rows += folder.once(f"{mix} source, seed {seed}", compute)
        folder.publish("Ratio estimation", rows, ratio_report.sections(rows, settings))


def _errors(bench: Bench, settings: RatioStudySettings, mix: str, seed: int) -> list[Row]:
    """One source's mean errors. Every estimator sees the same test sets."""
    classes, labels = bench.classes, bench.splits[1].labels
    skewed = mostly_one(settings.skew, classes, generator(seed, "skew"))
    source = bench.source(skewed if mix == "skewed" else uniform(classes), seed)
    prior, estimators = source.prior, _trained(source, bench.splits[1], settings)
    supply = np.bincount(labels)
    cases = {(alpha, settings.test_rows) for alpha in [*settings.test_alphas, settings.test_alpha]}
    cases |= {(settings.test_alpha, size) for size in settings.test_sizes}
    rows = []
    for alpha, size in sorted(cases):
        rng = generator(seed, "test sets", f"{alpha:g}", size)
        wanted = rng.dirichlet(np.full(len(supply), alpha), settings.trials)[:, labels]
        samples = [rng.choice(len(labels), size, p=shares(w / supply[labels])) for w in wanted]
        truths = [shares(np.bincount(labels[sample], minlength=classes)) for sample in samples]
        for (method, zeta), (quantifier, logits) in estimators.items():
            estimates = [quantifier.prior(Cell(logits[sample])) for sample in samples]
            pairs = list(zip(estimates, truths, strict=True))
            rows.append(
                {
                    "source": mix,
                    "seed": seed,
                    "test_alpha": alpha,
                    "test_rows": size,
                    "method": method,
                    "zeta": zeta,
                    "ratio_error": float(np.mean([ratio_error(*pair, prior) for pair in pairs])),
                    "prior_error": float(np.mean([total_variation(*pair) for pair in pairs])),
                }
            )
    return rows


def _trained(source: Source, test_rows: Rows, settings: RatioStudySettings) -> Estimators:
    """A predictor for each ζ, from the same weights and batches. ζ = 0 serves the baselines."""
    model, start, test = source.model, source.model.read().clone(), source.encoded(test_rows)
    estimators: Estimators = {}
    for zeta in sorted({0.0, settings.zeta, *settings.zetas}):
        source.fit(start, settings.predictor_steps, settings.lr, zeta)
        logits = model.logits(test)
        estimators["VRLS", zeta] = Quantifier.vrls(model.logits(source.training.features)), logits
        if zeta == 0:
            held_out = model.logits(source.encoded(source.validation))
            plain = source.calibrated(held_out, "none")
            estimators["MLLS", None] = plain, logits
            estimators["MLLS + BCTS", None] = source.calibrated(held_out, "bcts"), logits
            estimators["BBSE", None] = plain.using(find_estimator("bbse", {})), logits
    return estimators
