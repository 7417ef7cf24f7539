"""What one planted row can do to a noised answer."""

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from scipy import stats

from fedshift import protocol, queries
from fedshift.data.schema.agreed import Schema
from fedshift.data.sites import Site, whole
from fedshift.models.flat import FlatModel
from fedshift.node.node import Home, Node
from fedshift.privacy.dp.budget import Budget
from fedshift.privacy.dp.ledger import SeededAccount
from fedshift.privacy.noise import Noise
from fedshift.protocol import Plan
from fedshift.runs.store import CarriedStore
from fedshift.settings import Settings
from fedshift.support.randomness import Randomness
from hospital import LAST, ROUND, SETTINGS, content


def noised_node(own, plan, seed):
    account = SeededAccount(Budget(plan.settings.epsilon, plan.settings.delta), seed, own.name)
    return Node(Home(own, CarriedStore()), plan, Noise(account, queries.sharing, guarded=False))


class Centring(torch.nn.Module):
    """One far row turns the predictions for all others of its batch."""

    def __init__(self):
        super().__init__()
        self.last = torch.nn.Linear(1, 2)

    def forward(self, rows):
        return self.last(rows - rows.mean(0) / 2)


def test_a_users_model_cannot_mix_the_test_rows(monkeypatch):
    monkeypatch.setattr(Noise, "at_home", lambda *_: None)
    schema = Schema(classes=("a", "b"), shape=(1,), mean=[0], scale=[1])
    plan = Plan(settings=Settings(**SETTINGS), run="", data_schema=schema)
    weights = {"last.weight": np.array([[1.0], [-1]]), "last.bias": np.zeros(2)}
    asked = RecordDict({"arrays": protocol.to_record(weights)})

    def accuracy(*more):
        features = np.array([0.001] * 300 + [*more], np.float32)[:, None]
        rows = whole(features, np.zeros(len(features)), schema.classes)
        node = noised_node(Site("a", rows.nothing(), rows), plan, 0)
        node.model = FlatModel(Centring(), torch.device("cpu"))
        return queries.FINISH.noised(node, LAST, asked, node.privacy).sums["results/accuracy"][0]

    assert accuracy() > 0.9 and accuracy(5) == pytest.approx(accuracy(), abs=0.01)


def planted_row_scores(planted, trials):
    """What the coordinator sees of a row that lights up a feature of its own."""
    features = np.zeros((20 + planted, 2), np.float32)
    features[20:, 0] = 10
    rows = whole(features, np.arange(len(features)) % 2, ("a", "b"))
    schema = Schema(classes=("a", "b"), shape=(2,), mean=[0, 0], scale=[1, 1])
    given = SETTINGS | {"epsilon": 3, "rounds": 1, "local_steps": 1, "method": "fedavg"}
    asked = content(Plan(settings=Settings(), run="", data_schema=schema))
    asked["arrays"] = protocol.to_record(
        {"1.weight": np.zeros((2, 2)), "1.bias": np.array([-9.0, 9])}
    )
    own, plan = (
        Site("a", rows, rows.nothing()),
        Plan(settings=Settings(**given), run="", data_schema=schema),
    )
    scores = []
    for trial in range(trials):
        update = queries.TRAIN.answer(
            noised_node(own, plan, 2 * trial + planted), ROUND, asked
        ).update
        weight = update.arrays["1.weight"]
        scores.append((weight[0, 0] - weight[1, 0]) * update.weight)
    return np.array(scores)


def audited_epsilon(without, with_it):
    """A lower bound at 95%, from how often one threshold tells the two apart (Clopper-Pearson)."""
    cut, n = (without.mean() + with_it.mean()) / 2, len(without)
    hits, false_alarms = (with_it > cut).sum(), (without > cut).sum()
    low = stats.beta.ppf(0.025, hits, n - hits + 1)
    return np.log((low - 1e-5) / stats.beta.ppf(0.975, false_alarms + 1, n - false_alarms))


def test_a_planted_row_leaks_no_more_than_epsilon_unless_the_noise_is_off(monkeypatch):
    without, with_it = (planted_row_scores(planted, 400) for planted in (0, 1))
    assert audited_epsilon(without, with_it) < 3
    # Sharper: the shift in deviations is what the accountant allows for the training, near 0.55.
    assert 0.3 < (with_it.mean() - without.mean()) / without.std() < 0.75
    monkeypatch.setattr(Randomness, "normal", lambda _, *shape: np.zeros(shape))
    assert audited_epsilon(*(planted_row_scores(planted, 100) for planted in (0, 1))) > 3
