"""After the last round: adapting the shared model to a node's test rows, and scoring it."""

from dataclasses import replace
from typing import Any

import numpy as np
from safetensors.numpy import save
from scipy.special import softmax

from fedshift.aggregation.sums import prefixed
from fedshift.data.limits import FEWEST_ROWS_FOR_TALLIES
from fedshift.data.sites import UNLABELLED, Rows
from fedshift.data.times.periods import periods_of
from fedshift.formats import Format
from fedshift.learning.metrics import accuracy, macro_f1
from fedshift.learning.tallies import tally
from fedshift.methods.method import own_names
from fedshift.node.adaptation import olsa_arrays
from fedshift.node.alone import answer_alone
from fedshift.node.history import history, left_out
from fedshift.node.node import Answer, Node
from fedshift.protocol import Content, FinishRequest, Outcome
from fedshift.runs.records import Alone, NodeResult
from fedshift.runs.store import predictions_path, site_model_path
from fedshift.runs.trained import Prediction, TrainedModel, training_marks
from fedshift.shift.likelihood import total_variation
from fedshift.shift.safeguards.history import recent_mix
from fedshift.shift.weights import shares
from fedshift.support.arrays import Features, Floats, Ints, Weights


def finish(node: Node, request: FinishRequest, content: Content) -> tuple[Weights, Outcome]:
    """Predictions and the node's own parts go to its store. Only figures go to the server."""
    settings, site = node.settings, node.site
    trained = _own_trained_model(node, request, content)
    features = node.test_features()
    logits = node.test_logits()
    node.check_loss(0 * logits.sum(), "in the last round")
    cell = trained.cell(site.test, features, logits)
    if settings.adapt == "olsa" and len(site.train) and len(site.test):
        trained = replace(trained, own=trained.own | olsa_arrays(node, trained, features, cell))
    prediction = None
    if settings.adapt != "none" and len(site.test):
        known = node.true_prior() if trained.card.estimator == "oracle" else None
        prediction = trained.predict(features, cell, known)
    plain, adapted = softmax(logits, axis=1), prediction.adapted if prediction else None

    if trained.own:
        own_file = save(trained.own, {"format": str(Format.SITE.version)})
        node.home.store.write(site_model_path(node.name), own_file)
    if site.wants_predictions and len(site.test):
        from fedshift.runs.predictions import predictions_csv

        table = b"".join(predictions_csv(site.test, node.schema.classes, plain, adapted))
        node.home.store.write(predictions_path(node.name), table)

    figures = _against_labels(node, trained, logits, adapted)
    figures["estimated_mix"] = node.home.noted_mix()
    if len(site.train):
        figures["train_mix"] = _mix(node, site.train).tolist()
    if len(site.train) and site.train.times is not None:
        recent = recent_mix(
            node.labels(site.train), site.train.times, node.classes, site.train.weights
        )
        figures["recent_mix"] = recent.tolist()
    figures |= _extent(site.test)
    if prediction:
        figures["prevalence"] = prediction.prevalence.tolist()
        figures["prevalence_low"] = prediction.low.tolist()
        figures["prevalence_high"] = prediction.high.tolist()
    result = NodeResult(
        node=node.name, train_rows=len(site.train), test_rows=len(site.test), **figures
    )
    cautions = [*node.home.cautions(node), *(prediction.cautions if prediction else [])]
    outputs = [plain] if adapted is None else [plain, adapted]
    sums, alone = _for_the_report(node, request, features, outputs)
    outcome = Outcome(result=result, cautions=cautions, real=site.real, alone=alone)

    def own() -> Prediction | None:
        return prediction or (trained.predict(features, cell) if len(site.test) else None)

    node.home.keep(node, Answer(request, outcome, sums, trained.card, content, own))
    return sums, outcome


def _own_trained_model(node: Node, request: FinishRequest, content: Content) -> TrainedModel:
    model = node.model
    private, weights = own_names(node.method, model.layout), node.load(content)
    own = prefixed("layers", model.unpack(weights, private)) | history(node, request.rule, request)
    own |= prefixed("left_out", left_out(node))
    own |= training_marks(node.site.train, node.schema, node.settings.device)
    return TrainedModel(request.card(node.settings, node.schema, private), model, weights, own)


def _against_labels(
    node: Node, trained: TrainedModel, logits: Floats, adapted: Floats | None
) -> dict[str, Any]:
    labels, counts = node.scored_labels, _scored_counts(node)
    told = {"labelled_test_rows": int(np.sum(node.labels(node.site.test) != UNLABELLED))}
    if not counts.any():
        return told
    right = labels[labels == logits.argmax(axis=1)]
    figures: dict[str, Any] = {
        **told,
        **_scores(labels, logits),
        "true_mix": _mix(node, node.site.test).tolist() if _show_the_mix(labels) else None,
        "counted_mix": _mix(node, node.site.test, logits.argmax(axis=1)).tolist(),
        "class_rows": counts.tolist(),
        "class_correct": np.bincount(right, minlength=node.classes).tolist(),
    }
    if adapted is not None:
        figures |= {f"adapted_{name}": value for name, value in _scores(labels, adapted).items()}
        bound = _labelled(labels, trained.corrected(logits, shares(counts)))
        figures["true_prior_accuracy"] = accuracy(*bound)
    return figures


def _for_the_report(
    node: Node, request: FinishRequest, features: Features, outputs: list[Floats]
) -> tuple[Weights, Alone | None]:
    """The parts of `Scores`."""
    site, counts = node.site, _scored_counts(node)
    if not counts.any():
        return {}, None
    labelled = node.scored_labels != UNLABELLED
    labels, outputs = node.scored_labels[labelled], [probs[labelled] for probs in outputs]
    before, after = (outputs[stage].argmax(axis=1) == labels for stage in (0, -1))
    alone, disputed = None, 0
    compared = site.real and len(site.train) and _show_the_mix(node.scored_labels)
    if compared and (own := answer_alone(node, features)):
        plain, adapted = own.plain[labelled], own.adapted[labelled]
        disputed = max(np.sum((said == labels) != after) for said in (plain, adapted))
        alone = Alone(
            train_rows=own.train_rows,
            accuracy=accuracy(labels, plain),
            adapted_accuracy=accuracy(labels, adapted),
            prevalence_error=total_variation(own.prevalence, shares(counts)),
        )
    # As in McNemar's test, a paired gain varies by the rows that only one of the two gets right.
    sums = {"variances": np.array([np.sum(before != after), disputed]) / len(labels) ** 2}
    if not site.real or len(labels) >= FEWEST_ROWS_FOR_TALLIES:
        sums |= tally(labels, outputs, request.tallied)
    return sums, alone


def _mix(node: Node, rows: Rows, labels: Ints | None = None) -> Floats:
    """By their labels, unless others are given, and by their weights."""
    labels = node.labels(rows) if labels is None else labels
    weights = None if rows.weights is None else rows.weights + 1e-12
    return shares(np.bincount(labels - UNLABELLED, weights, node.classes + 1)[1 : node.classes + 1])


def _extent(rows: Rows) -> dict[str, Any]:
    """Months, since a day may be one row's."""
    told: dict[str, Any] = {} if rows.weights is None else {"test_weight": rows.weights.sum()}
    if rows.dated and rows.times is not None and len(rows):
        months = periods_of(np.array([rows.times.min(), rows.times.max()]), "month")[0]
        told |= {"first_month": months[0].name, "last_month": months[-1].name}
    return told


def _scored_counts(node: Node) -> Ints:
    return node.class_counts(node.site.test) * int(np.any(node.scored_labels != UNLABELLED))


def _show_the_mix(labels: Ints) -> bool:
    """A minority of rows was labelled for a reason, as when suspicious cases are tested first."""
    return bool(np.mean(labels != UNLABELLED) >= 0.5)


def _labelled(labels: Ints, outputs: Floats) -> tuple[Ints, Ints]:
    """The labels and the predicted classes of the rows that have a label."""
    labelled = labels != UNLABELLED
    return labels[labelled], outputs[labelled].argmax(axis=1)


def _scores(labels: Ints, outputs: Floats) -> dict[str, float]:
    pair = _labelled(labels, outputs)
    return {"accuracy": accuracy(*pair), "macro_f1": macro_f1(*pair)}
