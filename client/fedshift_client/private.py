"""A node's answers under --epsilon. It answers no message that is not in `HANDLERS`.

Rows reach a reply only through `Account.once` and `Account.train`, which add the noise. What is
done with a noised answer afterwards spends nothing.
"""

from math import sqrt

import numpy as np
from flwr.app import RecordDict

from fedshift import protocol
from fedshift.aggregation.census import census_sums
from fedshift.data import survey
from fedshift.data.description import Disclosure
from fedshift.data.fitting import fitted
from fedshift.data.splits import Cut
from fedshift.errors import InputError, Refusal
from fedshift.protocol import Introduction, SurveyRequest
from fedshift.runs.private_settings import check_private
from fedshift.settings import DATASETS
from fedshift.support.arrays import Floats, Ints
from fedshift.support.randomness import Randomness
from fedshift_client.node import Node

HANDLERS = {
    protocol.JOIN: "fedshift_client.private:join",
    protocol.SURVEY: "fedshift_client.private:measure",
    protocol.CENSUS: "fedshift_client.private:census",
    protocol.TRAIN: "fedshift_client.training:train_node",
    protocol.RATIO: "fedshift_client.private_results:ratio",
    protocol.FINISH: "fedshift_client.private_results:finish",
    protocol.DELIVER: "fedshift_client.private_results:deliver",
    protocol.NOTICE: "fedshift_client.visits:notice",
}

# What each reply discloses, for the site's operator.
DISCLOSURES = {
    protocol.JOIN: "The site's name, and its column names or the shape of its arrays. The class "
    "names, category names and image size that many rows share, chosen by noised counts.",
    protocol.SURVEY: "Noised counts of numbers by their size, and noised means and variances.",
    protocol.CENSUS: "Noised counts of training rows by class.",
    protocol.TRAIN: "The model after steps on clipped and noised gradients, a noised loss, and a "
    "weight that follows from the noised counts.",
    protocol.RATIO: "A noised estimate of the test rows' class mix.",
    protocol.FINISH: "The shared model's noised accuracy. Prevalence, predictions, warnings and "
    "all other scores stay at the site.",
}


def handler_for(node: Node, message_type: str) -> str:
    """Every refusal here follows from settings alone, so the coordinator may read it."""
    if message_type not in HANDLERS:
        raise Refusal(f"Under --epsilon it does not answer {message_type}, which has no noise.")
    settings = node.settings
    try:
        check_private(settings)
    except InputError as error:
        raise Refusal(str(error)) from None
    cut_by_share = settings.time and not Cut.of(settings.time, settings.test_from).start
    if cut_by_share and not node.peers and node.as_read.train.pool is node.as_read.test.pool:
        raise Refusal(
            "--epsilon cannot hold: it splits its rows at a share, so one row can move others "
            "across the split. It must start with a time as --test-from."
        )
    if not node.peers and node.plan.data_schema and node.schema.encoder:
        node.schema.encoder.check()  # now, and not once a row needs it
    return HANDLERS[message_type]


def join(node: Node, content: RecordDict) -> RecordDict:
    def answer(noise: float, random: Randomness) -> object:
        stray_chance = node.account.budget.stray_chance
        told = survey.introduce(node.site, noise, stray_chance, random, real=not node.peers)
        return told.model_dump(mode="json")

    told = Disclosure.model_validate(node.account.once("names", answer))
    if node.peers and node.settings.dataset in DATASETS:  # everyone knows their classes
        told = told.model_copy(update={"classes": node.site.train.classes})
    size = len(node.peers) or None
    return protocol.body_content(
        Introduction(name=node.name, disclosure=told, federation_size=size)
    )


def measure(node: Node, content: RecordDict) -> RecordDict:
    request = protocol.body_of(content, SurveyRequest)
    if request.outline.encoder or not survey.standards(request.outline)[0]:
        raise Refusal("It was asked to measure numbers, and the schema has none.")
    rows = fitted(node.site, request.outline).train
    exact = survey.range_sums if request.purpose == "ranges" else survey.moment_sums
    noised = node.account.once(
        request.purpose, lambda *how: with_noise(exact(rows, request.outline), *how).tolist()
    )
    return protocol.sums_content({request.purpose: np.array(noised)})


def census(node: Node, content: RecordDict) -> RecordDict:
    return protocol.sums_content(census_sums(noised_counts(node)))


def noised_counts(node: Node) -> Ints:
    """Whole numbers from 0 up, with about the noised total. That is never taken for less than its
    own noise, so that a site without rows still has a weight.
    """
    noised = np.array(
        node.account.once(
            "counts", lambda *how: with_noise(node.class_counts(node.site.train), *how).tolist()
        )
    )
    total = max(noised.sum(), node.account.budget.noise("counts") * sqrt(len(noised)), 1)
    positive = noised.clip(1e-9)
    counts: Ints = np.rint(positive * total / positive.sum()).astype(np.int64)
    counts[noised.argmax()] = max(counts.max(), 1)
    return counts


def with_noise(exact: Floats | Ints, noise: float, random: Randomness) -> Floats:
    """For sums that one row moves by a vector no longer than 1."""
    return exact + noise * random.normal(*exact.shape)
