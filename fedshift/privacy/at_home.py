"""A node from which no exact sum may leave fits by itself what nodes otherwise fit together."""

from functools import partial

import numpy as np

from fedshift.aggregation.sums import prefixed
from fedshift.node.history import history_of, windows
from fedshift.node.node import Node, Privacy
from fedshift.protocol import Request
from fedshift.shift.calibration import Calibrator, derivatives, fit_across_nodes
from fedshift.shift.rule import Rule
from fedshift.shift.safeguards.backtest import LATEST_SHARE, Backtest
from fedshift.shift.safeguards.guarded import Guarded
from fedshift.shift.separation import separation_sums
from fedshift.shift.weights import shares
from fedshift.support.arrays import Floats, Ints, Weights


class FitsAtHome(Privacy):
    fewest_left_out = 1  # its warnings stay at home

    def set_aside(self, wanted: float) -> float:
        """Nothing, since one more row would move others across."""
        return 0

    def own_calibrator(self, shared: Calibrator, logits: Floats, labels: Ints) -> Calibrator:
        """On its training rows, which a noised model hardly overfits."""
        mix = shares(np.bincount(labels, minlength=len(shared.bias)))
        ask = partial(derivatives, logits=logits, labels=labels, node_prior=mix)
        return fit_across_nodes(ask, np.exp(-np.array(shared.bias)), "temperature")

    def own_assessment(self, calibrator: Calibrator, logits: Floats, labels: Ints) -> Weights:
        temperature = {"inverse_temperature": np.array([calibrator.inverse_temperature])}
        return temperature | separation_sums(calibrator.probs(logits), labels)

    def own_backtest(self, node: Node, rule: Rule, request: Request) -> Weights:
        if node.site.train.times is None:
            return {}
        earlier, latest = node.site.train.latest(LATEST_SHARE)
        then = rule.quantifier(history_of(node, rule, request, earlier))
        assert isinstance(then, Guarded)
        tried = windows(node, then, latest, request)
        tested = tried and Backtest.fitted(lambda backtest: backtest.tried(tried, then.network))
        return prefixed("backtest", {name: np.array(value) for name, value in tested or ()})
