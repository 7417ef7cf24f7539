"""A node under --epsilon. Rows reach a reply only through the account, which adds the noise.

What is done with a noised answer afterwards spends nothing. An adapted prediction depends on all of
a site's rows, so one row could change any number of them: such results stay at home.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from fedshift.data.classes import is_mark
from fedshift.data.schema.agreed import Schema
from fedshift.data.sites import Site
from fedshift.methods.method import Method, NodeRound, overrides
from fedshift.node.node import Node
from fedshift.privacy.at_home import FitsAtHome
from fedshift.privacy.dp.budget import Purpose, Release
from fedshift.privacy.dp.fitting import fitted
from fedshift.privacy.dp.ledger import Answer, SeededAccount, SiteAccount
from fedshift.protocol import Content
from fedshift.shift.likelihood import normalised, uniform
from fedshift.shift.rule import Rule
from fedshift.support.arrays import Floats, Ints, Sums
from fedshift.support.randomness import Randomness

if TYPE_CHECKING:
    from torch import Tensor

    from fedshift.learning.training import Job, Recipe

EM_STEPS = 5
FEWEST_DEVIATIONS = 4  # of the noise, that rows must number for a figure
# A test row is right, wrong or unlabelled, and adds the model's doubt. That has length 1 at most.
SCORE_WEIGHTS = np.sqrt([0.8, 0.8, 0.8, 0.2])


@dataclass(frozen=True)
class Noise(FitsAtHome):
    """`guarded` is for a real site, where not even a failure may depend on a row."""

    account: SeededAccount | SiteAccount
    sharing: Callable[[Purpose], int]  # how many queries split a purpose's share
    guarded: bool

    def once(self, purpose: Purpose, answer: Answer, name: str | None = None) -> Any:
        return self.account.once(purpose, answer, name or purpose, self.sharing(purpose))

    def added(self, purpose: Purpose, exact: Callable[[], Any], name: str | None = None) -> Floats:
        """For sums that one row moves by a vector no longer than 1."""
        return np.array(self.once(purpose, lambda *how: _noised(exact(), *how).tolist(), name))

    def deviation(self, purpose: Purpose) -> float:
        return self.account.budget.noise(purpose, steps=self.sharing(purpose))

    def spent(self) -> dict[str, Any]:
        return {"epsilon": self.account.spent, "delta": self.account.budget.delta}

    def rows(self, site: Site, schema: Schema) -> Site:
        return fitted(site, schema)

    def counts(self, node: Node, early: bool) -> Ints:
        """Whole numbers from 0 up, with about the noised total. That is never taken for less than
        its own noise, so that a site without rows still has a weight.
        """
        noised = self.added("counts", lambda: node.class_counts(node.site.train))
        total = max(noised.sum(), self.deviation("counts") * sqrt(len(noised)), 1)
        positive = noised.clip(1e-9)
        counts: Ints = np.rint(positive * total / positive.sum()).astype(np.int64)
        counts[noised.argmax()] = max(counts.max(), 1)
        return counts

    def seen(self, node: Node, turn: NodeRound) -> NodeRound:
        return replace(turn, counts=self.counts(node, early=False), _rows=None)

    def weight(self, method: Method, turn: NodeRound) -> float:
        """Class weights become a logit adjustment, which draws no row more than another."""
        adjusts = overrides(method, "class_weights")
        return float(turn.counts.sum()) if adjusts else method.weight(turn)

    def trained(
        self, node: Node, turn: NodeRound, job: "Job", recipe: "Recipe", number: int
    ) -> "tuple[Tensor, Tensor | float]":
        from fedshift.privacy.dp import sgd

        settings, model, rows = node.resolved, node.model, float(turn.counts.sum())
        sgd.check_model(model, settings.model)
        steps = settings.rounds * recipe.steps
        rate = sgd.sampling_rate(rows, settings.batch_size, steps)
        release = Release(self.account.budget.noise("training", rate, steps), rate, recipe.steps)
        counts, offset, centre = turn.counts.astype(float), np.zeros(node.classes), None
        if job.sampling_weights is not None or job.loss_weights is not None:
            target = node.method.trained_prior(turn.census)
            offset = sgd.logit_adjustment(counts, self.deviation("counts"), target)
        if sgd.is_linear(model):
            total = self.added("centre", lambda: sgd.input_sum(model, job.data))
            centre = sgd.shrunk_centre(total, self.deviation("centre"), rows)
        clip = settings.clip or 1.0
        privacy = sgd.Privacy(rate, clip, release.noise, rows, counts, offset, Randomness(), centre)
        if self.guarded:
            sgd.rehearse(model, job, recipe, privacy)
        if (random := self.account.train(release, number)) is None:
            logging.getLogger("flwr").warning(
                "Repeated rounds have used up this run's ε, so round %d leaves the model as it is.",
                number,
            )
            return job.start, 0.0
        return sgd.train_privately(model, job, recipe, replace(privacy, randomness=random))

    def load(self, node: Node, content: Content) -> None:
        from fedshift.privacy.dp.sgd import check_model

        check_model(node.model, str(node.settings.model))
        node.load(content)

    def test_mix(self, node: Node, rule: Rule) -> Floats:
        def answer(noise: float, random: Randomness) -> object:
            with np.errstate(all="ignore"):
                return noised_mix(rule.calibrator.probs(_test_logits(node)), noise, random).tolist()

        return np.array(self.once("ratio", answer))

    def results(self, node: Node, rule: Rule) -> Sums:
        """As in `runs.totals`. The interval allows for noise, sampling and the model's doubt."""
        mix, deviation = self.test_mix(node, rule), self.deviation("scores") / SCORE_WEIGHTS[0]

        def answer(noise: float, random: Randomness) -> object:
            labels, logits = node.labels(node.site.test), _test_logits(node)
            # By its own label alone, whatever others the site has.
            marked = np.array([*map(is_mark, node.site.test.classes), True])[node.site.test.labels]
            cells = np.where(
                marked & ~np.isin(labels, range(node.classes)), 2, logits.argmax(axis=1) != labels
            )
            with np.errstate(all="ignore"):
                sure = np.nan_to_num(normalised(rule.calibrator.probs(logits) * mix)).max(axis=1)
            exact = np.append(np.bincount(cells, minlength=3), (1 - sure).clip(0, 1).sum())
            return (_noised(exact * SCORE_WEIGHTS, noise, random) / SCORE_WEIGHTS).tolist()

        (right, wrong, unlabelled, doubt), sums = self.once("scores", answer), Sums()
        if right + wrong >= FEWEST_DEVIATIONS * sqrt(2) * deviation:
            sums["accuracy"] = np.array([min(max(right / (right + wrong), 0), 1), 1])
        if (rows := right + wrong + unlabelled) >= FEWEST_DEVIATIONS * sqrt(3) * deviation:
            spread = np.sqrt(mix * (1 - mix))
            chance = np.sqrt(EM_STEPS * (self.deviation("ratio") / rows) ** 2 + spread**2 / rows)
            half = 1.96 * chance + 2 * spread * max(doubt / rows, 0)
            bounds = {"prevalence_low": mix - half, "prevalence_high": mix + half}
            for name, shares in ({"prevalence": mix} | bounds).items():
                sums[name] = np.append(shares, 1) * rows
            sums["rows"] = np.array([0, rows])
        return sums | {"real": np.ones(2)} if sums else {}

    def at_home(self, work: Callable[[], object]) -> None:
        """Whether it fails may depend on one row, so a real site's reply is the same either way."""
        try:
            work()
        except Exception:
            if not self.guarded:
                raise
            logging.getLogger("flwr").exception("This site could not write its own results")


def noised_mix(probs: Floats, noise: float, random: Randomness) -> Floats:
    """EM from the uniform mix, with noise on each step's sum of the rows' probabilities.

    The steps together spend as much as one sum with `noise`.
    """
    mix, each = uniform(probs.shape[1]), noise * sqrt(EM_STEPS)
    for _ in range(EM_STEPS):
        joint = probs * mix
        rows = np.nan_to_num(joint / joint.sum(axis=1, keepdims=True), posinf=0)
        mix = normalised(np.maximum(_noised(rows.sum(axis=0), each, random), each / 2))
    return mix


def _noised(exact: Floats, noise: float, random: Randomness) -> Floats:
    return exact + noise * random.normal(*exact.shape)


def _test_logits(node: Node) -> Floats:
    """A user's model sees each row alone, as in training, so that no layer of it can mix them."""
    if node.model.built_in:
        return node.test_logits()
    features = node.test_features()
    alone = np.array_split(features, max(len(features), 1))
    return np.concatenate([node.model.logits(row) for row in alone])
