"""A node's side of estimating its shift: sums for the rule, and then its one ratio."""

from functools import partial

import numpy as np
from flwr.app import RecordDict

from fedshift import protocol
from fedshift.aggregation.sums import summed
from fedshift.data.bins import MOST_ROWS, binned
from fedshift.data.sites import Rows
from fedshift.errors import InputError
from fedshift.protocol import CalibrationRequest, Ratio, Request, RuleRequest
from fedshift.shift import drift
from fedshift.shift.anchor import site_bias
from fedshift.shift.backtest import LATEST_SHARE, window_count
from fedshift.shift.calibration import derivatives, fit_across_nodes
from fedshift.shift.estimators import BY_LIKELIHOOD, SourceStatistics
from fedshift.shift.likelihood import prior_ratio, uniform
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.rule import Rule
from fedshift.shift.separation import separation_sums
from fedshift.shift.weights import floored, shares
from fedshift.support.arrays import Floats, Sums, Weights
from fedshift.support.seeds import generator
from fedshift_client.node import Node
from fedshift_client.predictor import local_predictor
from fedshift_client.training import check_loss, own_model

MOST_VALUES_FOR_A_BIAS, FEWEST_ROWS_FOR_A_BIAS = 1_000_000, 1000


def calibrate(node: Node, content: RecordDict) -> RecordDict:
    request = protocol.body_of(content, CalibrationRequest)
    part = node.part(request.early)
    found = derivatives(
        np.array(request.parameters),
        _held_out_logits(node, content, request) + _offset(node, request),
        node.labels(part.held_out),
        shares(node.class_counts(part.labelled)),  # the mix that those rows were drawn from
    )
    return protocol.sums_content({name: np.asarray(v) for name, v in vars(found).items()})


def assess(node: Node, content: RecordDict) -> RecordDict:
    """How the calibrated model does on rows that it was not trained on."""
    request = protocol.body_of(content, RuleRequest)
    rule, part = request.rule, node.part(request.early)
    assert rule is not None
    logits, labels = _held_out_logits(node, content, request), node.labels(part.held_out)
    node.model.load(own_model(node, content))
    quantifier = rule.quantifier(history(node, rule, request))
    probs, sums = quantifier.calibrator.probs(logits), Sums()
    if rule.estimator not in BY_LIKELIHOOD:
        sums["confusion"] = SourceStatistics.of(probs, labels).stacked()
    if rule.pooled_mix is not None:
        sums |= separation_sums(probs, labels)
    if request.histograms:
        sums["histograms"] = drift.shareable(histograms(node))
    if request.early and (rule.confusion or rule.estimator in BY_LIKELIHOOD):
        sums |= _backtest(node, quantifier, part.latest, request, request.nodes)
    return protocol.sums_content(sums)


def ratio(node: Node, content: RecordDict) -> RecordDict:
    request = protocol.body_of(content, RuleRequest)
    if node.settings.estimator == "oracle":
        # Against the uniform prior, the ratio can also name classes that the node never saw.
        test_prior, reference = true_prior(node), uniform(node.classes)
    else:
        if request.rule is None:
            quantifier, logits = local_predictor(node)
        else:
            node.model.load(own_model(node, content))
            quantifier = request.rule.quantifier(history(node, request.rule, request))
            logits = node.test_logits()
        test_prior, reference = quantifier.prior(logits), quantifier.reference
    sent = Ratio(prior_ratio(test_prior, reference), reference)
    return RecordDict({**protocol.sums_content({"test_prior": sent.test_prior}), **sent.content()})


def true_prior(node: Node) -> Floats:
    counts = node.class_counts(node.site.test)
    if not counts.any():
        raise InputError(f"The oracle needs test labels, and {node.name} has none. Use vrls.")
    return shares(counts)


def history(node: Node, rule: Rule, request: Request) -> Weights:
    """What `Rule.quantifier` takes from a site, for the model in `node.model`. It stays here."""
    rows = node.part(request.early).labelled
    own = _history(node, rule, request, rows)
    if node.private and "counts" in own and rows.times is not None:
        # No sum of a backtest may leave, so the site tries its own latest rows.
        earlier, latest = rows.latest(LATEST_SHARE)
        if len(earlier):
            then = rule.quantifier(_history(node, rule, request, earlier))
            own |= _backtest(node, then, latest, request, sites=1)
    return own


def _history(node: Node, rule: Rule, request: Request, rows: Rows) -> Weights:
    bias = rule.calibrator.inverse_temperature * _offset(node, request)
    if rule.pooled_mix is None or not len(rows):
        return {"bias": bias} if bias.any() else {}
    most = max(MOST_VALUES_FOR_A_BIAS // int(np.prod(node.schema.shape)), FEWEST_ROWS_FOR_A_BIAS)
    features, labels = node.encoded(sample(node, rows, most))
    logits = node.model.logits(features)
    own: Weights = {"counts": node.class_counts(rows)}
    calibrator = rule.calibrator.shifted(bias)
    if node.private:
        # The sites fit no temperature together, and a noised model hardly overfits its rows.
        mix = shares(np.bincount(labels, minlength=node.classes))
        ask = partial(derivatives, logits=logits, labels=labels, node_prior=mix)
        calibrator = fit_across_nodes(ask, np.exp(-np.array(calibrator.bias)), "temperature")
        own["inverse_temperature"] = np.array([calibrator.inverse_temperature])
    fitted = site_bias(calibrator.log_probs(logits), labels, np.array(rule.pooled_mix))
    if node.private:
        own |= separation_sums(calibrator.shifted(fitted).probs(logits), labels)
    return own | {"bias": bias + fitted}


def histograms(node: Node) -> Floats:
    features, labels = node.encoded(sample(node, node.site.train, MOST_ROWS))
    return drift.histograms(binned(features, node.schema)[1], labels, node.classes)


def _backtest(node: Node, quantifier: Quantifier, rows: Rows, request: Request, sites: int) -> Sums:
    """A class that the model has yet to see is left out, as it is from a test's true mix."""
    rows = rows.subset(np.flatnonzero(np.array(request.trained_prior)[node.labels(rows)] > 0))
    if rows.times is None or not len(rows):
        return {}
    features, labels = node.encoded(rows)
    logits, order = node.model.logits(features), np.argsort(rows.times, kind="stable")
    windows = np.array_split(order, window_count(len(order), sites))
    return summed(quantifier.tried(logits[window], labels[window]) for window in windows)


def sample(node: Node, rows: Rows, most: int) -> Rows:
    order = generator(node.settings.seed, node.name, "sample").permutation(len(rows))
    return rows.subset(np.sort(order[:most]))


def _offset(node: Node, request: Request) -> Floats:
    """A model that is wholly the node's own refers to the node's mix, not to the federation's."""
    own = len(node.method.private(node.model.layout)) == len(node.model.tensors)
    if not (own and len(node.site.train)):
        return np.zeros(node.classes)
    mix = floored(shares(node.class_counts(node.part(request.early).training)))
    return np.log(floored(np.array(request.trained_prior)) / mix)


def _held_out_logits(node: Node, content: RecordDict, request: Request) -> Floats:
    if (key := (request.round, request.early)) not in node.held_out_logits:
        node.model.load(own_model(node, content))
        logits = node.model.logits(node.encoded(node.part(request.early).held_out)[0])
        check_loss(node, 0 * logits.sum(), f"by round {request.round}")
        node.held_out_logits = {key: logits}
    return node.held_out_logits[key]
