"""One site's periods, in order. All of this happens where its rows are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedshift.data.times.periods import NO_PERIOD, Period
from fedshift.monitoring.labels import NEARLY_ALL, Band, Labels
from fedshift.monitoring.record import Answer, Lessons, changes
from fedshift.monitoring.track import Track
from fedshift.shift.cautions import Caution
from fedshift.shift.cell import Cell, Estimate
from fedshift.shift.estimators import in_period
from fedshift.shift.left_out import LeftOut, allowing_for
from fedshift.shift.likelihood import normalised
from fedshift.shift.safeguards.backtest import Backtest, Windows
from fedshift.shift.safeguards.columns import FEWEST_NEW_ROWS, Looks
from fedshift.shift.safeguards.evidence import Evidence, gain_of
from fedshift.shift.safeguards.guarded import Guarded, matching_prior
from fedshift.shift.safeguards.history import History, residual
from fedshift.support.arrays import Floats, Ints, Sums

KEPT = 0.3  # of the latest residual, from one labelled period to the next
GROWTH, MOST_ROWS = 1.5, 20_000  # a history is made anew when its labels have grown so much
MATCHING_STEPS = 6
NO_CLASS = Caution(
    code="unknown-labels", message="Some labels are of no class, so the shares add up to under 1."
)


@dataclass(frozen=True)
class Step:
    period: Period
    rows: Ints
    labels: Labels
    quantifier: Guarded  # knows no label of this period, or of a later one
    found: Evidence
    trained: float  # the share of its rows that the model was trained on
    new: int  # the labelled rows that are new to it, and may stand for the others
    sums: Floats  # of labels and probabilities, over those
    window: Windows | None  # if it is fit to judge a nowcast by
    track: Track  # with this period


@dataclass(eq=False)
class Series:
    site: str
    cell: Cell
    labels: Ints
    periods: list[Period]
    positions: Ints  # of each row's period
    drawn: NDArray[np.bool]
    trained: NDArray[np.bool]
    model: Callable[[Period], Guarded]  # without a history, it gets one from the labels here
    cautions: Callable[[Guarded, Cell, Estimate], Iterable[Caution]]
    left_out: LeftOut | None
    group: str = ""
    steps: list[Step] = field(init=False)

    def __post_init__(self) -> None:
        self.steps = list(self._walk())

    def residuals(self) -> dict[Period, Sums]:
        return {step.period: {"latest": step.sums} for step in self.steps if step.sums.any()}

    def tried(self, lessons: dict[Period, Lessons]) -> dict[Period, Sums]:
        taught = ((step, lessons[step.period]) for step in self.steps)
        return {
            step.period: self._backtest(step, own).tried(step.window, np.array(own.network))
            for step, own in taught
            if step.window
        }

    def answers(self, lessons: dict[Period, Lessons]) -> list[Answer]:
        answers, reused, previous, state = [], None, None, dict[str, Any]()
        for step in self.steps:
            own, cell = lessons[step.period], self.cell[step.rows]
            backtest, network = self._backtest(step, own), np.array(own.network)
            quantifier = replace(step.quantifier, backtest=backtest, network=network)
            quantifier = quantifier.using(in_period(quantifier.estimator, state, previous))
            estimate = self._estimate(quantifier, cell, step.found)
            nowcast = Band(estimate.prior, estimate.low, estimate.high)
            probs, weights = quantifier.calibrator.probs(cell.logits), step.labels.weights
            said = (probs * estimate.correct_to).argmax(axis=1)
            probs = normalised(probs * matching_prior(probs, estimate.prior, MATCHING_STEPS))
            best, rows = step.labels.answer(nowcast, probs), step.labels.known
            steady, sampling = backtest.causes(step.found, estimate.prior)
            strangers = [NO_CLASS] * bool((step.labels.labels == probs.shape[1]).any())
            answer = Answer(
                site=self.site,
                group=self.group,
                period=step.period,
                rows=len(cell),
                labelled=int(rows.sum()),
                weight=weights.sum(),
                size=cell.unweighted().size,
                best=best,
                nowcast=nowcast if step.trained <= 1 - NEARLY_ALL else None,
                accuracy=np.average(probs[np.arange(len(probs)), said], weights=weights),
                steady=steady,
                sampling=sampling,
                cautions=[*self.cautions(quantifier, cell, estimate), *strangers],
            )
            if step.window:
                right = np.average((said == step.labels.labels)[rows], weights=weights[rows])
                reused = step.found.recent if reused is None else reused
                answer = replace(answer, reused=reused, true_accuracy=right)
            if step.labels.complete and len(cell) >= FEWEST_NEW_ROWS:
                reused = best.share
            previous = best.share if step.labels.complete else None
            answers.append(answer)
        if not self.steps:
            return []
        first = self.steps[0]
        return changes(answers, first.quantifier.history.near(first.labels.times)[0])

    def _estimate(self, quantifier: Guarded, cell: Cell, found: Evidence) -> Estimate:
        """`found` holds for all of the cell's rows, and not for a part of them."""
        return allowing_for(
            self.left_out,
            cell,
            lambda rows: quantifier.estimate(rows, found if rows is cell else None),
        )

    def _times(self, rows: Ints) -> Floats:
        assert self.cell.times is not None
        return self.cell.times[rows]

    def _backtest(self, step: Step, lessons: Lessons) -> Backtest:
        """A site that may send no sum has one of its own."""
        return lessons.backtest or step.quantifier.backtest

    def _walk(self) -> Iterator[Step]:
        order = np.argsort(self.positions, kind="stable")
        found, starts = np.unique(self.positions[order], return_index=True)
        model: Guarded | None = None
        typical, used, latest, track = list[Ints](), 0, None, None
        for position, rows in zip(found, np.split(order, starts[1:]), strict=True):
            if position == NO_PERIOD:
                continue
            period, count = self.periods[position], sum(map(len, typical))
            given = self.model(period)
            grown = given.history.times is None and count >= max(GROWTH * used, FEWEST_NEW_ROWS)
            if given is not model or grown:
                model = quantifier = given
                if given.history.times is None and count >= FEWEST_NEW_ROWS:
                    quantifier, used = self._taught(given, np.concatenate(typical)), count
            step = self._step(period, rows, quantifier, latest, track)
            yield step
            track = step.track
            typical.append(rows[step.labels.typical(len(given.reference))])
            if step.sums.any():
                latest = step.sums + KEPT * (0 if latest is None else latest)
                history = quantifier.history.extended(self._times(rows).mean(), step.sums)
                quantifier = replace(quantifier, history=history)

    def _taught(self, model: Guarded, rows: Ints) -> Guarded:
        rows = rows[:: -(-len(rows) // MOST_ROWS)]
        cell, pooled = self.cell[rows], model.looks.pooled if model.looks else None
        cell = replace(cell, logits=model.calibrator.log_probs(cell.logits))
        history = History.of(cell, self.labels[rows], model.last_mix, pooled)
        looks = Looks.of(history.histograms, pooled)
        return replace(
            model,
            calibrator=model.calibrator.shifted(history.bias),
            history=history,
            looks=looks and replace(looks, weight=model.looks.weight if model.looks else 1),
        )

    def _step(
        self,
        period: Period,
        rows: Ints,
        quantifier: Guarded,
        latest: Floats | None,
        track: Track | None,
    ) -> Step:
        cell, classes = self.cell[rows], len(quantifier.reference)
        weights = np.ones(len(rows)) if cell.weights is None else cell.weights
        labels = Labels(self.labels[rows], self.drawn[rows], weights, cell.times)
        even = cell.unweighted()
        probs = quantifier.calibrator.probs(even.logits)
        found = quantifier.evidence(even, probs)
        if latest is not None:
            found = replace(found, latest=residual(latest) - found.residual)
        if track:
            track = track.doubted(probs, found)
            found = replace(found, followed=track.shares(probs, found))

        typical, trained = labels.typical(classes), self.trained[rows]
        new = typical[~trained[typical]]
        expected = quantifier.corrected(cell.logits[new], quantifier.last_mix)
        sums = np.array([labels.counts(classes, new), weights[new] @ expected]) / weights.mean()
        counts = labels.counts(classes, typical)
        truth = normalised(counts) if labels.complete and counts.any() else found.followed
        track = track.joined(truth, even.size) if track else Track(truth, even.size)
        window = None
        if labels.complete and len(new) >= max(FEWEST_NEW_ROWS, NEARLY_ALL * len(typical)):
            false_gain = gain_of(probs, found.likeliest, truth)
            window = Windows(Evidence.stacked([found]), truth[None], np.array([false_gain]))
        return Step(
            period, rows, labels, quantifier, found, trained.mean(), len(new), sums, window, track
        )
