"""Scoring the shared model on a node's test rows and, after the last round, adapting it."""

from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import RecordDict
from safetensors.numpy import save
from scipy.special import softmax

from fedshift import protocol
from fedshift.aggregation.sums import prefixed
from fedshift.data.limits import FEWEST_ROWS_FOR_TALLIES
from fedshift.data.sites import UNLABELLED
from fedshift.formats import Format
from fedshift.learning.metrics import accuracy, macro_f1
from fedshift.learning.tallies import tally
from fedshift.protocol import FinishRequest, Outcome, Score
from fedshift.runs.records import Alone, NodeResult
from fedshift.runs.store import predictions_path, site_model_path
from fedshift.runs.trained import TrainedModel
from fedshift.shift.likelihood import total_variation
from fedshift.shift.weights import shares
from fedshift.support.arrays import Features, Floats, Ints, Weights
from fedshift_client.adaptation import olsa_arrays
from fedshift_client.alone import answer_alone
from fedshift_client.answer import write_answer
from fedshift_client.estimation import histograms, history, true_prior
from fedshift_client.inspection import data_cautions
from fedshift_client.node import Node
from fedshift_client.training import check_loss, own_model


def evaluate(node: Node, content: RecordDict) -> RecordDict:
    labels = node.labels(node.site.test)
    if (labels == UNLABELLED).all():
        return protocol.body_content(Score(accuracy=None))
    node.model.load(own_model(node, content))
    right = node.test_logits().argmax(axis=1) == labels
    return protocol.body_content(Score(accuracy=right[labels != UNLABELLED].mean()))


def finish(node: Node, content: RecordDict) -> RecordDict:
    """Predictions and the node's own parts go to its store. Only figures go to the server."""
    settings, site = node.settings, node.site
    request = protocol.body_of(content, FinishRequest)
    trained = _own_trained_model(node, request, content)
    features = node.test_features()
    logits = node.test_logits()
    check_loss(node, 0 * logits.sum(), "in the last round")
    if settings.adapt == "olsa" and len(site.train) and len(site.test):
        trained = replace(trained, own=trained.own | olsa_arrays(node, trained, features, logits))
    prediction = None
    if settings.adapt != "none" and len(site.test):
        known = true_prior(node) if trained.card.estimator == "oracle" else None
        prediction = trained.predict(features, logits, known)
    plain, adapted = softmax(logits, axis=1), prediction.adapted if prediction else None

    if trained.own:
        own_file = save(trained.own, {"format": str(Format.SITE.version)})
        node.store.write(site_model_path(node.name), own_file)
    if not node.peers:
        shared = protocol.to_weights(content.array_records["arrays"])
        trained.card.write(node.model.with_frozen(shared), node.store)
    if site.wants_predictions and len(site.test):
        from fedshift.runs.predictions import predictions_csv

        table = predictions_csv(site.test, node.schema.classes, plain, adapted)
        node.store.write(predictions_path(node.name), table)

    figures = _against_labels(node, trained, logits, adapted)
    if len(site.train):
        figures["train_mix"] = shares(node.class_counts(site.train)).tolist()
    if prediction:
        figures["prevalence"] = prediction.prevalence.tolist()
        figures["prevalence_low"] = prediction.low.tolist()
        figures["prevalence_high"] = prediction.high.tolist()
    result = NodeResult(
        node=node.name, train_rows=len(site.train), test_rows=len(site.test), **figures
    )
    cautions = [
        *data_cautions(node, bool(node.peers)),
        *(prediction.cautions if prediction else []),
    ]
    outputs = [plain] if adapted is None else [plain, adapted]
    sums, alone = _for_the_report(node, request, features, outputs)
    outcome = Outcome(result=result, cautions=cautions, real=site.real, alone=alone)
    if not node.peers:
        # The site gets a prevalence even from a run that asks for none.
        own = prediction or (trained.predict(features, logits) if len(site.test) else None)
        write_answer(node, request, outcome, sums, own)
    return RecordDict({**protocol.body_content(outcome), **protocol.sums_content(sums)})


def deliver(node: Node, content: RecordDict) -> RecordDict:
    """The run is over, so nothing goes back."""
    finish(node, content)
    return RecordDict()


def _own_trained_model(node: Node, request: FinishRequest, content: RecordDict) -> TrainedModel:
    model = node.model
    private, weights = node.method.private(model.layout), own_model(node, content)
    model.load(weights)
    own = prefixed("layers", model.unpack(weights, private)) | history(node, request.rule, request)
    if request.histograms is not None and len(node.site.train):
        own["histograms"] = histograms(node)
    return TrainedModel(request.card(node.settings, node.schema, private), model, weights, own)


def _against_labels(
    node: Node, trained: TrainedModel, logits: Floats, adapted: Floats | None
) -> dict[str, Any]:
    labels, counts = node.labels(node.site.test), node.class_counts(node.site.test)
    if not counts.any():
        return {}
    right = labels[labels == logits.argmax(axis=1)]
    figures: dict[str, Any] = {
        **_scores(labels, logits),
        "true_mix": shares(counts).tolist(),
        "counted_mix": shares(np.bincount(logits.argmax(axis=1), minlength=node.classes)).tolist(),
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
    site, counts = node.site, node.class_counts(node.site.test)
    if not counts.any():
        return {}, None
    labelled = node.labels(site.test) != UNLABELLED
    labels, outputs = node.labels(site.test)[labelled], [probs[labelled] for probs in outputs]
    before, after = (outputs[stage].argmax(axis=1) == labels for stage in (0, -1))
    alone, disputed = None, 0
    if site.real and len(site.train) and (own := answer_alone(node, features)):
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


def _labelled(labels: Ints, outputs: Floats) -> tuple[Ints, Ints]:
    """The labels and the predicted classes of the rows that have a label."""
    labelled = labels != UNLABELLED
    return labels[labelled], outputs[labelled].argmax(axis=1)


def _scores(labels: Ints, outputs: Floats) -> dict[str, float]:
    pair = _labelled(labels, outputs)
    return {"accuracy": accuracy(*pair), "macro_f1": macro_f1(*pair)}
