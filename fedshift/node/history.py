"""What a node learns from its own labelled rows under the current model. It stays here."""

from dataclasses import replace

import numpy as np

from fedshift.data.checks.bins import cell_of
from fedshift.data.inputs import encode
from fedshift.data.sites import Rows
from fedshift.node.node import Node
from fedshift.protocol import Content, Request
from fedshift.shift.cell import Cell
from fedshift.shift.left_out import LeftOut
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.rule import Rule
from fedshift.shift.safeguards.backtest import Windows
from fedshift.shift.safeguards.guarded import Guarded
from fedshift.shift.safeguards.history import History
from fedshift.shift.weights import floored, shares
from fedshift.support.arrays import Floats, Ints, Weights
from fedshift.support.seeds import generator

MOST_VALUES, FEWEST_ROWS = 1_000_000, 1000  # of the sample that a history is made from
MOST_TRIED_ROWS = 20_000


def own_quantifier(node: Node, rule: Rule, request: Request, content: Content) -> Quantifier:
    """For the model in `content`, which the node then holds."""
    node.load(content)
    return rule.quantifier(history(node, rule, request))


def calibrating(node: Node, request: Request) -> Rows:
    part = node.part(request.early)
    return part.labelled if request.all_calibrate else part.held_out


def held_out_logits(node: Node, request: Request, content: Content) -> Floats:
    def computed() -> Floats:
        node.load(content)
        logits = node.model.logits(node.encoded(calibrating(node, request))[0])
        node.check_loss(0 * logits.sum(), f"by round {request.round}")
        return logits

    return node.remembered(
        ("held out", request.round, request.early, request.all_calibrate), computed
    )


def history(node: Node, rule: Rule, request: Request) -> Weights:
    """What `Rule.quantifier` takes from a site, for the model in `node.model`."""
    own = history_of(node, rule, request, node.part(request.early).labelled)
    return own | node.privacy.own_backtest(node, rule, request) if "counts" in own else own


def windows(node: Node, quantifier: Guarded, rows: Rows, request: Request) -> Windows | None:
    """A class that the model has yet to see is left out, as it is from a test's true mix."""
    rows = rows.subset(np.flatnonzero(np.array(request.trained_prior)[node.labels(rows)] > 0))
    return quantifier.windows(*_labelled(node, sample(node, rows, MOST_TRIED_ROWS)))


def left_out(node: Node) -> Weights:
    """What its rows of classes that the run lacks look like."""
    others, known = node.left_out, node.site.train
    if len(others) < node.privacy.fewest_left_out:
        return {}
    usual = min(len(others) / (len(others) + len(known)), 0.99)
    parts = (sample(node, rows, _most_rows(node)) for rows in (known, others))
    own, other = ((encode(rows, node.schema, node.settings.device), rows.labels) for rows in parts)
    return LeftOut.of(own, other, usual).arrays()


def offset(node: Node, request: Request) -> Floats:
    """A model that is personal, or wholly the node's, refers to the node's own mix."""
    own = len(node.method.private(node.model.layout)) == len(node.model.tensors)
    if not ((own or node.personalised) and len(node.site.train)):
        return np.zeros(node.classes)
    mix = floored(shares(node.class_counts(node.part(request.early).training)))
    return np.log(floored(np.array(request.trained_prior)) / mix)


def sample(node: Node, rows: Rows, most: int) -> Rows:
    order = generator(node.settings.seed, node.name, "sample").permutation(len(rows))
    return rows.subset(np.sort(order[:most]))


def history_of(node: Node, rule: Rule, request: Request, rows: Rows) -> Weights:
    bias = rule.calibrator.inverse_temperature * offset(node, request)
    if rule.pooled_mix is None or not len(rows):
        return {"bias": bias} if bias.any() else {}
    cell, labels = node.remembered(
        ("labelled", request.round, request.early, len(rows)),
        lambda: _labelled(node, sample(node, rows, _most_rows(node))),
    )
    calibrator = node.privacy.own_calibrator(rule.calibrator.shifted(bias), cell.logits, labels)
    calibrated = replace(cell, logits=calibrator.log_probs(cell.logits))
    found = History.of(calibrated, labels, np.array(rule.pooled_mix), rule.pooled_histograms)
    own = node.privacy.own_assessment(calibrator.shifted(found.bias), cell.logits, labels)
    # Survey weights are in the sample's counts. Without them, all rows can be counted.
    counts = (
        node.class_counts(rows) * cell.size / len(cell) if rows.weights is None else found.counts
    )
    return own | replace(found, counts=counts, bias=bias + found.bias).arrays()


def _most_rows(node: Node) -> int:
    return max(MOST_VALUES // int(np.prod(node.schema.shape)), FEWEST_ROWS)


def _labelled(node: Node, rows: Rows) -> tuple[Cell, Ints]:
    features, labels = node.encoded(rows)
    return cell_of(rows, features, node.model.logits(features), node.schema), labels
