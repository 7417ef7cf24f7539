"""Estimators of a target prior from a classifier's probabilities, behind one interface."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from fedshift.errors import InputError
from fedshift.settings import Options, known_estimator, own_options
from fedshift.shift.likelihood import (
    correct,
    maximise_likelihood,
    mixture_shares,
    normalised,
    prior_ratio,
)
from fedshift.support import plugins
from fedshift.support.arrays import Floats, Ints

State = dict[str, Any]


@dataclass(frozen=True)
class SourceStatistics:
    """Sums over labelled source rows, so that nodes' statistics add up.

    `hard[i, j]` counts the rows of class j that are predicted as i; `soft[i, j]` sums their
    probabilities of i.
    """

    counts: Floats
    hard: Floats
    soft: Floats

    @classmethod
    def of(cls, probs: Floats, labels: Ints) -> Self:
        classes = probs.shape[1]
        hard, soft_by_label = np.zeros((2, classes, classes))
        np.add.at(hard, (probs.argmax(axis=1), labels), 1.0)
        np.add.at(soft_by_label, labels, probs)
        return cls(hard.sum(axis=0), hard, soft_by_label.T.copy())

    def stacked(self) -> Floats:
        return np.vstack([self.counts, self.hard, self.soft])

    @classmethod
    def unstacked(cls, rows: Floats) -> Self:
        return cls(rows[0], *np.split(rows[1:], 2))

    def reweighted(self, prior: Floats) -> Self:
        """As if as many rows had followed `prior`. A class with no rows stays empty."""
        scale = prior_ratio(prior, self.counts)
        if (total := scale @ self.counts) > 0:
            scale *= self.counts.sum() / total
        return type(self)(self.counts * scale, self.hard * scale, self.soft * scale)


def _mapls(target: Floats, source: SourceStatistics, reference: Floats) -> Floats:
    """MLLS pulled toward uniform, by a weight that the shift itself sets (Ye et al., 2024)."""
    likeliest = maximise_likelihood(target, reference)
    uniform = normalised(np.sign(reference))

    def saturated(prior: Floats, other: Floats, level: float) -> float:
        """The paper's F(KL(prior ‖ other), level), in a form that also holds at level 1."""
        held = prior > 0
        rise = 2 * level * float(prior[held] @ np.log(prior[held] / other[held]))
        return rise / (1 - level + rise) if rise > 1e-12 else 0.0

    level = 1 - saturated(reference, uniform, 0.2)
    trust = 0.9 * saturated(likeliest, uniform, level)
    trust += 0.1 * (1 - saturated(likeliest, reference, level))
    return maximise_likelihood(target, reference, pull=1 - trust)


def _cpmcn(target: Floats, source: SourceStatistics, reference: Floats) -> Floats:
    """The r ≥ 0 that best matches the target mean of f/(r·f) to the prior (Wen et al., 2024)."""
    from scipy.optimize import minimize

    # The loss is not convex. MLLS makes it zero unless a class sits at the bound, so start there.
    start = prior_ratio(maximise_likelihood(target, reference), reference)
    known = reference > 0
    probs = target[target @ start > 0][:, known]

    def loss(ratio: Floats) -> tuple[float, Floats]:
        inverse = 1 / np.maximum(probs @ ratio, 1e-30)
        mismatch = inverse @ probs / len(probs) - reference[known]
        return float(mismatch @ mismatch), -2 * (probs @ mismatch * inverse**2) @ probs / len(probs)

    ratio = np.zeros(len(reference))
    ratio[known] = minimize(
        loss,
        start[known],
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, None)] * probs.shape[1],
        options={"ftol": 1e-16, "gtol": 1e-10, "maxiter": 500},
    ).x
    return normalised(ratio * reference)


def _bbse(joint: Floats, predicted: Floats, rows: float) -> Floats:
    """Invert the confusion matrix (Lipton et al., 2018); where it is singular, shift least."""
    change = np.linalg.lstsq(joint, predicted - joint.sum(axis=1), rcond=1e-10)[0]
    shares: Floats = np.maximum(1 + change, 0) * joint.sum(axis=0)
    return shares


def _rlls(joint: Floats, predicted: Floats, rows: float) -> Floats:
    """r = 1 + θ minimising ‖Aθ − b‖ + ρ‖θ‖ over θ ≥ −1 (Azizzadenesheli et al., 2019).

    That θ is the ridge solution whose penalty λ satisfies λ‖θ‖ = ρ‖Aθ − b‖: a search in one number.
    """
    from scipy.optimize import brentq, nnls

    confidence = np.log(2 * len(joint) / 0.05)
    rho = 0.03 * (2 * confidence / (3 * rows) + np.sqrt(2 * confidence / rows))
    identity = np.eye(joint.shape[1])

    def ridge(log_penalty: float) -> Floats:
        root = np.exp(log_penalty / 2)
        wanted = np.concatenate([predicted, np.full(len(identity), root)])
        ratio: Floats = nnls(np.vstack([joint, root * identity]), wanted, maxiter=100_000)[0]
        return ratio

    def excess(log_penalty: float) -> float:
        ratio = ridge(log_penalty)
        penalty = np.exp(log_penalty) * np.linalg.norm(ratio - 1)
        return float(penalty - rho * np.linalg.norm(joint @ ratio - predicted))

    weakest, strongest = -25.0, 12.0
    if excess(weakest) >= 0:
        log_penalty = weakest
    elif excess(strongest) <= 0:
        log_penalty = strongest
    else:
        log_penalty = brentq(excess, weakest, strongest, xtol=1e-6)
    shares: Floats = ridge(log_penalty) * joint.sum(axis=0)
    return shares


def _cml(joint: Floats, predicted: Floats, rows: float) -> Floats:
    """The prior under which the target's predictions are likeliest (Šipka et al., 2022)."""
    return mixture_shares(joint / joint.sum(axis=0), predicted)


def _from_confusion(
    solve: Callable[[Floats, Floats, float], Floats],
    target: Floats,
    source: SourceStatistics,
    reference: Floats,
    *,
    soft: bool,
) -> Floats:
    """Run `solve(A, μ, source rows)` on the classes that have source rows; the others get 0."""
    if not source.counts.any():
        raise InputError("This estimator needs labelled source rows, and has none. Hold some out.")
    rows, held = float(source.counts.sum()), source.counts > 0
    if soft:
        sums, predicted = source.soft, target.mean(axis=0, dtype=np.float64)
    else:
        sums = source.hard
        predicted = np.bincount(target.argmax(axis=1), minlength=len(held)) / len(target)
    joint = sums[:, held] / rows
    shares = np.zeros(len(held))
    if predicted @ joint.sum(axis=1) > 0:
        shares[held] = solve(joint, predicted, rows)
    # Predictions that no source row ever got are no evidence of a shift among the source's classes.
    return normalised(shares if shares.any() else source.counts)


def _window(
    target: Floats,
    source: SourceStatistics,
    reference: Floats,
    state: State,
    previous: Floats | None,
    length: int = 2,
) -> Floats:
    """The mean probability under the mean mix of the latest periods, this one included."""
    if length < 1 or length % 1:
        raise InputError(f"length cannot be {length}: it should be a whole number from 1.")
    mixes = state.get("mixes", [])
    if previous is not None:
        mixes[-1] = previous
    mixes = state["mixes"] = [*mixes, maximise_likelihood(target, reference)][-int(length) :]
    return _mean_probability(target, reference, np.mean(mixes, axis=0))


def _flh_ftl(
    target: Floats,
    source: SourceStatistics,
    reference: Floats,
    state: State,
    previous: Floats | None,
    rate: float = 100.0,
) -> Floats:
    """As `_window`, with a mixture of all lengths (Baby et al., 2023)."""
    if not rate >= 0:
        raise InputError(f"rate cannot be {rate}: it should be 0 or more.")
    weights, means = state.get("experts", (np.zeros(0), np.zeros((0, len(reference)))))
    if "mix" in state:
        mix = state["mix"] if previous is None else previous
        weights, means = state["experts"] = _leading_history(weights, means, mix, rate)
    state["mix"] = maximise_likelihood(target, reference)
    weights, means = _leading_history(weights, means, state["mix"], rate)
    return _mean_probability(target, reference, weights @ means)


def _leading_history(
    weights: Floats, means: Floats, mix: Floats, rate: float
) -> tuple[Floats, Floats]:
    """Each expert has the mean mix since some period. They are scored on `mix`, and one joins."""
    from scipy.special import softmax

    count, losses = len(weights), ((means - mix) ** 2).sum(axis=1)
    if count:
        weights = count * softmax(np.log(weights.clip(1e-300)) - rate * losses)
    means = means + (mix - means) / np.arange(count + 1, 1, -1)[:, None]
    return np.append(weights, 1) / (count + 1), np.vstack([means, mix])


def _mean_probability(target: Floats, reference: Floats, prior: Floats) -> Floats:
    shares: Floats = correct(target, reference, prior).mean(axis=0)
    return shares


# (the target's probabilities, the source, the prior that the probabilities refer to) → shares
Estimator = Callable[[Floats, SourceStatistics, Floats], Floats]
BY_LIKELIHOOD = ("vrls", "mlls", "oracle")  # the oracle too, where no true labels are at hand

ESTIMATORS: dict[str, Estimator] = {
    "bbse": partial(_from_confusion, _bbse, soft=False),
    "bbse-soft": partial(_from_confusion, _bbse, soft=True),
    "rlls": partial(_from_confusion, _rlls, soft=False),
    "rlls-soft": partial(_from_confusion, _rlls, soft=True),
    "cml": partial(_from_confusion, _cml, soft=False),
    "scml": partial(_from_confusion, _cml, soft=True),
    "mapls": _mapls,
    "cpmcn": _cpmcn,
}
OVER_TIME: dict[str, Callable[..., Floats]] = {"window": _window, "flh-ftl": _flh_ftl}


@dataclass(frozen=True)
class _InPeriod:
    """Outside the monitor, each call is a first period."""

    function: Callable[..., Floats]
    asked: list[str]  # which of the next two it takes
    state: State | None = None  # one site's, from period to period
    previous: Floats | None = None  # the true mix of the period before, if its labels have come

    def __call__(self, target: Floats, source: SourceStatistics, reference: Floats) -> Floats:
        known = {"state": {} if self.state is None else self.state, "previous": self.previous}
        return self.function(target, source, reference, **{key: known[key] for key in self.asked})


def in_period(
    estimator: Estimator | None, state: State, previous: Floats | None
) -> Estimator | None:
    """To be called once, for one site's next period."""
    if isinstance(estimator, _InPeriod):
        return replace(estimator, state=state, previous=previous)
    return estimator


def find_estimator(chosen: str | Estimator, given: Options) -> Estimator | None:
    """None stands for maximum likelihood. A user's function gets its own settings from `given`."""
    if (function := _function(chosen)) is None:
        return None
    required = [p.name for p in _own_parameters(chosen) if p.default is p.empty]
    asked = [name for name in required if name in ("state", "previous")]
    return _InPeriod(partial(function, **own_options(estimator_options(chosen), given)), asked)


def estimator_options(chosen: str | Estimator) -> dict[str, Any]:
    """The keyword arguments of its function, with their defaults."""
    return {p.name: p.default for p in _own_parameters(chosen) if p.default is not p.empty}


def checked_estimate(
    estimator: Estimator, probs: Floats, source: SourceStatistics, reference: Floats
) -> Floats:
    shares = np.asarray(estimator(probs, source, reference), dtype=np.float64)
    if shares.shape != reference.shape or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise InputError(
            f"The estimator must return {len(reference)} shares, finite and not negative, and "
            f"returned {np.array2string(shares, threshold=10)}."
        )
    return normalised(shares)


def _own_parameters(chosen: str | Estimator) -> list[inspect.Parameter]:
    function = None if chosen in (*ESTIMATORS,) else _function(chosen)
    return list(inspect.signature(function).parameters.values())[3:] if function else []


def _function(chosen: str | Estimator) -> Estimator | None:
    if not isinstance(chosen, str):
        return chosen
    if (name := known_estimator(chosen)) in (*BY_LIKELIHOOD, *ESTIMATORS, *OVER_TIME):
        return (ESTIMATORS | OVER_TIME).get(name)
    function: Estimator = plugins.load(name, "estimator", plugins.installed("estimators"))
    if not callable(function):
        raise InputError(f"{name} is not an estimator. Name a function.")
    return function
