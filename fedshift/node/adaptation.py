"""OLSA at a node: fit the shared model to the node's own test rows, and keep the result."""

import numpy as np

from fedshift.aggregation.sums import prefixed
from fedshift.learning.olsa import OlsaSettings, fit_olsa
from fedshift.node.node import Node
from fedshift.runs.trained import TrainedModel
from fedshift.shift.cell import Cell
from fedshift.shift.likelihood import uniform
from fedshift.shift.weights import floored, shares
from fedshift.support.arrays import Features, Weights
from fedshift.support.seeds import generator


def olsa_arrays(node: Node, trained: TrainedModel, features: Features, cell: Cell) -> Weights:
    """The OLSA part of a site's file; see `TrainedModel`."""
    settings, data = node.resolved, node.training_set()
    calibrator = trained.quantifier.calibrator
    own_mix, estimate = shares(data.counts), floored(trained.quantifier.estimate(cell).correct_to)
    start, pull = estimate, estimate
    if settings.olsa_pull == "uniform":
        start, pull = floored(own_mix), uniform(node.classes)
    source_probs = trained.corrected(trained.logits(data.features), own_mix)
    model = trained.model
    model.load(trained.shared)
    olsa = OlsaSettings(
        steps=settings.olsa_steps,
        lr=settings.olsa_lr,
        gamma=settings.olsa_gamma,
        lam=settings.olsa_lambda,
        beta=settings.olsa_beta,
        batch_size=settings.batch_size,
    )
    rng = generator(settings.seed, node.name, "olsa")
    scale, offset = calibrator.inverse_temperature, np.array(calibrator.bias) + np.log(start)
    fit_olsa(model.module, data, features, source_probs, pull, olsa, rng, scale, offset)
    # The fitted output refers to `estimate`. The offset takes that out, so any later mix can go in.
    placement = {"held": data.counts > 0, "offset": np.log(start / estimate)}
    return prefixed("olsa", model.unpack(model.read())) | placement
