"""What leaves a node about its test rows under --epsilon: a noised mix and a noised accuracy.

An adapted prediction depends on all of a site's rows, so one row could change any number of them.
That is why prevalence and adapted scores stay at home.
"""

import logging
from collections.abc import Callable
from math import sqrt

import numpy as np
from flwr.app import RecordDict
from safetensors.numpy import save

from fedshift import protocol
from fedshift.data.sites import UNLABELLED
from fedshift.errors import Refusal
from fedshift.learning.private import check_model
from fedshift.protocol import Outcome, RuleRequest
from fedshift.runs.store import site_result_path, site_tallies_path
from fedshift.shift.likelihood import normalised, uniform
from fedshift.support.arrays import Floats
from fedshift.support.randomness import Randomness
from fedshift_client import evaluation
from fedshift_client.node import Node
from fedshift_client.private import with_noise
from fedshift_client.training import own_model
from fedshift_client.visits import journal_of

EM_STEPS = 5
FEWEST_DEVIATIONS = 4  # of the noise, that the labelled test rows must number for an accuracy


def ratio(node: Node, content: RecordDict) -> RecordDict:
    if (rule := protocol.body_of(content, RuleRequest).rule) is None:
        raise Refusal("Under --epsilon it estimates its mix only with the shared model.")
    _load(node, content)

    def answer(noise: float, random: Randomness) -> object:
        with np.errstate(all="ignore"):
            return noised_mix(rule.calibrator.probs(_test_logits(node)), noise, random).tolist()

    return protocol.sums_content({"test_prior": np.array(node.account.once("ratio", answer))})


def noised_mix(probs: Floats, noise: float, random: Randomness) -> Floats:
    """EM from the uniform mix, with noise on each step's sum of the rows' probabilities.

    The steps together spend as much as one sum with `noise`.
    """
    mix, each = uniform(probs.shape[1]), noise * sqrt(EM_STEPS)
    for _ in range(EM_STEPS):
        joint = probs * mix
        rows = np.nan_to_num(joint / joint.sum(axis=1, keepdims=True), posinf=0)
        mix = normalised(np.maximum(with_noise(rows.sum(axis=0), each, random), each / 2))
    return mix


def finish(node: Node, content: RecordDict) -> RecordDict:
    _load(node, content)

    def answer(noise: float, random: Randomness) -> object:
        labels = node.labels(node.site.test)
        right = (_test_logits(node).argmax(axis=1) == labels)[labels != UNLABELLED]
        return with_noise(np.array([right.sum(), (~right).sum()]), noise, random).tolist()

    right, wrong = node.account.once("scores", answer)
    _at_home(_finish, node, content)  # last, since it states all that the run spent
    if right + wrong < FEWEST_DEVIATIONS * sqrt(2) * node.account.budget.noise("scores"):
        return RecordDict()
    accuracy = min(max(right / (right + wrong), 0), 1)
    return protocol.sums_content({"results/accuracy": np.array([accuracy, 1.0])})


def deliver(node: Node, content: RecordDict) -> RecordDict:
    _at_home(_finish, node, content)
    return RecordDict()


def _load(node: Node, content: RecordDict) -> None:
    check_model(node.model, str(node.settings.model))
    node.model.load(own_model(node, content))


def _test_logits(node: Node) -> Floats:
    """A user's model sees each row alone, as in training, so that no layer of it can mix them."""
    if node.model.built_in:
        return node.test_logits()
    features = node.test_features()
    alone = np.array_split(features, max(len(features), 1))
    return np.concatenate([node.model.logits(row) for row in alone])


def _finish(node: Node, content: RecordDict) -> None:
    if not node.peers and (dropped := len(node.as_read.train) - len(node.site.train)):
        journal_of(node).write(
            "warning",
            f"Left out {dropped:,} training row{'s' * (dropped > 1)}: under --epsilon, the run "
            "lacks the classes that are too rare to be named. --public-schema can name them.",
        )
    exact = evaluation.finish(node, content)
    if node.peers:  # a real site has a whole folder of its own
        outcome = protocol.body_of(exact, Outcome).model_dump_json(indent=2)
        node.store.write(site_result_path(node.name), outcome.encode())
        node.store.write(site_tallies_path(node.name), save(protocol.sums_of(exact)))


def _at_home(work: Callable[[Node, RecordDict], object], node: Node, content: RecordDict) -> None:
    """Whether it fails may depend on one row, so a real site's reply is the same either way."""
    try:
        work(node, content)
    except Exception:
        if node.peers:
            raise
        logging.getLogger("flwr").exception("This site could not write its own results")
