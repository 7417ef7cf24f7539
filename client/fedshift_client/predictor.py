"""VRLS as published (Wu et al., 2025): a predictor that a node trains on its own rows alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fedshift.errors import FedshiftError
from fedshift.learning.batches import TrainingSet
from fedshift.learning.stacked import Trainer
from fedshift.learning.training import Job, Recipe
from fedshift.models.flat import FlatModel, fresh_model
from fedshift.shift.estimators import SourceStatistics, find_estimator
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.weights import shares
from fedshift.support.arrays import Floats
from fedshift.support.seeds import derive_seed, generator
from fedshift_client.node import Node
from fedshift_client.training import check_loss, trainer_for

RATE = 1e-3
DROPOUT = 0.5  # a predictor that learns its few rare rows by heart misreads new ones


# Between `with_predictors` and each node's answer: the model, its rows, its weights and its loss.
_trained: WeakKeyDictionary[Node, tuple[FlatModel, TrainingSet, Tensor, float]] = (
    WeakKeyDictionary()
)


def with_predictors(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes in turn. Where stacking pays, the next stack's predictors are trained ahead."""
    done = 0
    with suppress(FedshiftError, torch.OutOfMemoryError):  # the node meets it again, and reports it
        trainer = _trainer(nodes[0])
        while trainer.stack > 1 and (group := nodes[done : done + trainer.stack]):
            _train(group, trainer)
            done += len(group)
            yield from group
    yield from nodes[done:]


def local_predictor(node: Node) -> tuple[Quantifier, Floats]:
    """With its logits for the test rows. Other estimators get it without the entropy term."""
    settings = node.settings
    if node not in _trained:
        _train([node], _trainer(node))
    predictor, data, vector, loss = _trained.pop(node)
    check_loss(node, loss, "in its predictor")
    predictor.load(vector)
    unseen = np.where(data.counts > 0, 0.0, -np.inf)
    fitted = predictor.logits(data.features) + unseen
    quantifier = Quantifier.vrls(fitted)
    if estimator := find_estimator(settings.estimator, settings.set):
        features, labels = node.encoded(node.part().held_out)
        seen = data.counts[labels] > 0
        # A class with no held-out row would be estimated at zero, so its training rows stand in.
        missing = ~np.isin(data.labels, labels)
        logits = np.concatenate([predictor.logits(features[seen]) + unseen, fitted[missing]])
        source = SourceStatistics.of(
            quantifier.calibrator.probs(logits), np.append(labels[seen], data.labels[missing])
        )
        source = source.reweighted(shares(data.counts))
        quantifier = replace(quantifier, estimator=estimator, source=source)
    return quantifier, predictor.logits(node.test_features()) + unseen


def _trainer(node: Node) -> Trainer:
    settings = node.settings
    predictor = fresh_model(
        settings.predictor_model, node.schema.shape, node.classes, settings.seed, node.model.device
    )
    for layer in predictor.dropouts.values():
        layer.rate = DROPOUT
    return Trainer(predictor, settings.stack, trainer_for(node.model, settings.stack).rows)


def _train(nodes: Sequence[Node], trainer: Trainer) -> None:
    settings, start = nodes[0].settings, trainer.model.read().clone()
    recipe = Recipe(
        steps=settings.predictor_steps or 1,
        batch_size=settings.batch_size,
        lr=RATE,
        zeta=settings.zeta if settings.estimator == "vrls" else 0.0,
        adam=True,
        decay=True,  # or the last few batches decide how often each rare class is predicted
    )
    jobs = [Job(_rows(n), derive_seed(settings.seed, n.name, "predictor"), start) for n in nodes]
    results = trainer.train_each(jobs, recipe)
    for node, job, (vector, loss) in zip(nodes, jobs, results, strict=True):
        _trained[node] = trainer.model, job.data, vector, loss
    trainer.model.load(start)


def _rows(node: Node) -> TrainingSet:
    """`predictor_share` of each class, rounded up."""
    data, share = node.training_set(), node.settings.predictor_share
    if share == 1:
        return data
    rng = generator(node.settings.seed, node.name, "predictor rows")
    by_class = np.split(data.rows_by_class, np.cumsum(data.counts)[:-1])
    rows = np.concatenate([rng.permutation(r)[: int(np.ceil(len(r) * share))] for r in by_class])
    features = data.features.cpu().numpy()[rows]
    return TrainingSet.of(features, data.labels[rows], node.classes, node.model.device)
