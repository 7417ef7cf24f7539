"""Table 1 of the OLSA paper: a shifted source, a uniform target, and twelve ways to bridge them."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from scipy.special import softmax

from fedshift.errors import InputError
from fedshift.learning.metrics import accuracy, macro_f1
from fedshift.learning.olsa import OlsaSettings, class_weights, fit_olsa
from fedshift.settings import Calibration, validated
from fedshift.shift.cell import Cell
from fedshift.shift.estimators import ESTIMATORS, find_estimator
from fedshift.shift.likelihood import uniform
from fedshift.shift.weights import floored, shares
from fedshift.support.arrays import Floats, Ints
from fedshift.support.seeds import derive_seed, generator
from fedshift_sim.studies import olsa_report
from fedshift_sim.studies.bench import Bench, counts_of, draw_apart, mostly_one, ratio_error
from fedshift_sim.studies.folder import Row, open_study
from fedshift_sim.studies.settings import OlsaStudySettings

Part = Literal["validation", "target"]
CALIBRATIONS: tuple[Calibration, ...] = get_args(Calibration)


class Shift(NamedTuple):
    symbol: Literal["α", "ρ"]
    strength: float

    def __str__(self) -> str:
        return f"{self.symbol} = {self.strength:g}"

    def prior(self, classes: int, rng: np.random.Generator) -> Floats:
        if self.symbol == "α":
            return rng.dirichlet(np.full(classes, self.strength))
        return mostly_one(self.strength, classes, rng)


@dataclass(frozen=True)
class Choice:
    """A method with its settings: γ and λ for a one-step method, the rest for an estimator."""

    method: str
    gamma: float | None = None
    lam: float | None = None
    calibration: Calibration | None = None
    retrain: bool | None = None  # on the weighted loss, instead of correcting the output


class Draw:
    """One sample of a shift, with the source model that every method starts from."""

    def __init__(self, bench: Bench, settings: OlsaStudySettings, shift: Shift, seed: int) -> None:
        rng = generator(seed, "draw")
        self.settings = settings
        self.source = source = bench.source(shift.prior(bench.classes, rng), seed)
        counts = counts_of(uniform(bench.classes), settings.test_rows, 1, rng)
        (target,) = draw_apart(bench.splits[1], [counts], rng)
        self._target_labels = target.labels
        self.features = {
            "validation": source.encoded(source.validation),
            "target": source.encoded(target),
        }
        self.start = source.fit(source.model.read(), settings.predictor_steps, settings.lr)
        self.source_probs = softmax(source.model.logits(source.training.features), axis=1)
        self.logits = {part: source.model.logits(x) for part, x in self.features.items()}
        self.quantifiers = {
            k: source.calibrated(self.logits["validation"], k) for k in CALIBRATIONS
        }

    def search(self) -> list[Row]:
        """Each method's best settings on the validation rows, weighted by one fixed MLLS ratio."""
        labels = self.source.validation.labels
        ratio = self._estimate("bcts", "mlls") / np.bincount(labels)

        def best(choices: Iterable[Choice]) -> Choice:
            return best_on_validation(
                choices, lambda choice: self._outputs(choice, "validation"), labels, ratio
            )

        chosen = [Choice("none")]
        for name in ("mlls", *ESTIMATORS):
            correcting = best(Choice(name, calibration=k, retrain=False) for k in CALIBRATIONS)
            chosen.append(best([correcting, replace(correcting, retrain=True)]))
        chosen.append(best(Choice("adm-os", gamma, 0) for gamma in self.settings.gammas))
        grid = product(self.settings.gammas, self.settings.lambdas)
        chosen.append(best(Choice("olsa", gamma, lam) for gamma, lam in grid))
        return [asdict(choice) for choice in chosen]

    def score(self, choice: Choice) -> Row:
        outputs, labels = self._outputs(choice, "target"), self._target_labels
        prior = self.source.prior
        if choice.calibration:
            estimated = self._estimate(choice.calibration, choice.method)
        elif choice.lam is not None:
            h, p, u = map(torch.from_numpy, (softmax(outputs, axis=1), prior, uniform(len(prior))))
            estimated = prior * class_weights(h, p, u, choice.lam).numpy()
        else:
            estimated = prior
        return {
            "macro_f1": macro_f1(labels, outputs.argmax(axis=1)),
            "accuracy": accuracy(labels, outputs.argmax(axis=1)),
            "weight_error": ratio_error(estimated, shares(np.bincount(labels)), prior),
        }

    def _estimate(self, calibration: Calibration, estimator: str) -> Floats:
        quantifier = self.quantifiers[calibration].using(find_estimator(estimator, {}))
        return quantifier.prior(Cell(self.logits["target"]))

    def _outputs(self, choice: Choice, part: Part) -> Floats:
        """Logits, or probabilities where the output is corrected."""
        source, settings = self.source, self.settings
        if choice.calibration:
            estimated = floored(self._estimate(choice.calibration, choice.method))
            if not choice.retrain:
                return self.quantifiers[choice.calibration].corrected(self.logits[part], estimated)
            weights = estimated / source.prior
            source.fit(self.start, settings.olsa_steps, settings.olsa_lr, weights=weights)
        elif choice.gamma is not None and choice.lam is not None:
            self._fit_olsa(choice.gamma, choice.lam, adm=choice.method == "adm-os")
        else:
            return self.logits[part]
        return source.model.logits(self.features[part])

    def _fit_olsa(self, gamma: float, lam: float, adm: bool) -> None:
        """The published form: from the source model as it is, toward the uniform prior."""
        source, settings, target = self.source, self.settings, self.features["target"]
        steps, lr, beta = settings.olsa_steps, settings.olsa_lr, settings.olsa_beta
        olsa = OlsaSettings(steps, lr, gamma, lam, beta, settings.batch_size, adm)
        pull, rng = np.ones(len(source.prior)), generator(source.seed, "olsa")
        source.model.load(self.start)
        fit_olsa(source.model.module, source.training, target, self.source_probs, pull, olsa, rng)


def best_on_validation(
    choices: Iterable[Choice], outputs: Callable[[Choice], Floats], labels: Ints, ratio: Floats
) -> Choice:
    """The first choice with the highest accuracy, when a row of class y counts ratio[y] times."""
    return max(choices, key=lambda c: float(ratio[labels] @ (outputs(c).argmax(axis=1) == labels)))


def run(values: dict[str, Any], out: Path) -> None:
    settings = validated(OlsaStudySettings, values)
    shifts = [Shift("α", a) for a in settings.alphas] + [Shift("ρ", r) for r in settings.rhos]
    if not shifts:
        raise InputError("The study has no shift. Give alphas or rhos a value.")
    draw = partial(Draw, Bench(settings), settings)

    def search(shift: Shift) -> list[Row]:
        return draw(shift, derive_seed(100, "search", str(shift))).search()

    def scores(shift: Shift, seed: int, chosen: list[Row]) -> list[Row]:
        drawn = draw(shift, derive_seed(seed, str(shift)))
        place = {"shift": str(shift), "seed": seed}
        return [place | choice | drawn.score(Choice(**choice)) for choice in chosen]

    rows: list[Row] = []
    with open_study(settings, out) as folder:
        for shift in dict.fromkeys(shifts):
            chosen = folder.once(f"{shift}, search", partial(search, shift))
            for seed in settings.drawn_seeds:
                rows += folder.once(f"{shift}, seed {seed}", partial(scores, shift, seed, chosen))
        folder.publish("OLSA and the two-step estimators", rows, olsa_report.sections(rows))
