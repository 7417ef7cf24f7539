"""--epsilon from end to end: what a real site sends and spends, and what a planted row leaks."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict
from scipy import stats

from fedshift import protocol
from fedshift.aggregation.budget import SHARES
from fedshift.aggregation.census import Census, census_sums
from fedshift.aggregation.ledger import LEDGER, Ledger
from fedshift.data.schema import Schema
from fedshift.data.sites import Site, whole
from fedshift.data.tables.encoding import ColumnEncoding
from fedshift.errors import InputError
from fedshift.learning import private as steps
from fedshift.models.flat import fresh_model
from fedshift.protocol import Instruction, Plan, SurveyRequest, Update
from fedshift.runs.store import CarriedStore
from fedshift.settings import Settings
from fedshift.shift.calibration import Calibrator
from fedshift.shift.rule import Rule
from fedshift.support.randomness import Randomness
from fedshift_client import private, training
from fedshift_client.app import HANDLERS, app
from fedshift_client.node import Node
from fedshift_client.terms import Terms
from fedshift_sim.flower_internals import allow_messages
from tiny import distance, site

SETTINGS = {
    "epsilon": 1, "model": "linear", "rounds": 2, "local_steps": 2, "lr": 0.1, "clip": 1,
    "safeguards": True, "adapt": "prior", "device": "cpu",
}  # fmt: skip
COLUMNS = (
    ColumnEncoding(name="age", mean=50, scale=50),
    ColumnEncoding(name="sex", categories=("f", "m")),
)
SCHEMA = Schema(classes=("ill", "well"), shape=(3,), columns=COLUMNS)
RULE = Rule(calibrator=Calibrator(inverse_temperature=1, bias=[0, 0]), pooled_mix=[0.5, 0.5])
CENSUS = Census.of(census_sums(np.array([50, 50])))
ASKED = {"early": True, "trained_prior": [0.5, 0.5]}
LAST = protocol.FinishRequest(**ASKED, rule=RULE, pooled_mix=[0.5, 0.5])
QUESTIONS = [
    (protocol.JOIN, None),
    (protocol.SURVEY, SurveyRequest(purpose="ranges", outline=SCHEMA)),
    (protocol.SURVEY, SurveyRequest(purpose="moments", outline=SCHEMA)),
    (protocol.STATISTICS, None),
    (protocol.CENSUS, protocol.Request(**ASKED)),
    (protocol.TRAIN, None),
    (protocol.CALIBRATE, protocol.CalibrationRequest(**ASKED, parameters=[1, 0, 0])),
    (protocol.ASSESS, protocol.RuleRequest(**ASKED, rule=RULE, histograms=True)),
    (protocol.RATIO, protocol.RuleRequest(**ASKED, rule=RULE)),
    (protocol.EVALUATE, protocol.Request(**ASKED)),
    (protocol.FINISH, LAST),
    (protocol.DELIVER, LAST),
    (protocol.NOTICE, protocol.Notice(text="You are left out.")),
]


def content(plan, body=None):
    model = fresh_model(
        "linear", plan.data_schema.shape if plan.data_schema else (3,), 2, 0, torch.device("cpu")
    )
    config = {"plan": plan.model_dump_json(), **Instruction(1, 0.1, CENSUS, early=True).config()}
    config |= protocol.body_config(body) if body else {}
    arrays = protocol.to_record(model.unpack(model.read()))
    return RecordDict({"arrays": arrays, "config": ConfigRecord(config)})


class Hospital:
    """A real site, answering in this process."""

    def __init__(self, path, rows=300, ages=(20, 90), more="", test_from="3", **terms):
        rng = np.random.default_rng(rows)
        lines = (
            f"{rng.choice(ages)},{rng.choice(['F', 'M'])},{row % 5},{rng.choice(SCHEMA.classes)}\n"
            for row in range(rows)
        )
        (path / "data").mkdir(parents=True)
        (path / "data" / f"{path.name}.csv").write_text(f"age,sex,day,y\n{''.join(lines)}{more}")
        self.folder = path / "site"
        self.config = {"name": "a", "data": str(path / "data"), "folder": str(self.folder)}
        self.config |= {"label": "y", "time": "day", "test_from": test_from}
        self.config |= Terms(**terms).node_config()

    def ask(self, kind, body=None, run="first", **settings):
        allow_messages()
        schema = None if kind in (protocol.JOIN, protocol.STATISTICS, protocol.SURVEY) else SCHEMA
        plan = Plan(settings=Settings(**SETTINGS | settings), run=run, data_schema=schema)
        metadata = Metadata(1, "1", 1, 2, "", "", 0.0, 1e12, kind)
        message = Message(content(plan, body), metadata=metadata)
        return app(message, Context(1, 2, self.config, RecordDict(), {}))

    def whole_run(self, **settings):
        """Every field of every reply."""
        return [fields(self.ask(kind, body, **settings)) for kind, body in QUESTIONS]

    @property
    def ledger(self):
        return Ledger.read(self.folder)


def fields(reply):
    if reply.has_error():
        return {"error": (reply.error.code, reply.error.reason)}
    return {
        f"{record}/{name}": getattr(value, "data", value)
        for record, values in reply.content.items()
        for name, value in values.items()
    }


def test_every_field_of_every_message_is_noised_public_or_withheld(tmp_path, monkeypatch):
    """With the noised releases held fixed, sites with quite other rows must say just the same."""
    assert {kind for kind, _ in QUESTIONS} == HANDLERS.keys() | private.HANDLERS.keys()
    monkeypatch.setattr(
        steps, "_noised_means", lambda model, *_: ([p.detach() + 1 for p in model.parameters], 1.0)
    )
    first = Hospital(tmp_path / "first")
    sent = first.whole_run()
    refused = {kind for (kind, _), reply in zip(QUESTIONS, sent, strict=True) if "error" in reply}
    assert refused == HANDLERS.keys() - private.HANDLERS.keys()
    (entry,) = first.ledger.runs
    assert {purpose for purpose, _ in entry.releases} == SHARES.keys()
    others = [
        Hospital(tmp_path / "odd", 40, ("old", 1e30, ""), "7,X,0,canary\n8,,1,\n9,F,4,other\n"),
        Hospital(tmp_path / "untrained", 0, more="7,F,3,ill\n8,M,4,well\n"),
        Hospital(tmp_path / "untested", 0, more="7,F,0,ill\n8,M,1,well\n"),
    ]
    for other in others:
        other.folder.mkdir()
        shutil.copy(first.folder / LEDGER, other.folder)
        assert other.whole_run() == sent

    # Each release is noised afresh, and not from the seed that the coordinator knows.
    monkeypatch.undo()
    twins = [Hospital(tmp_path / name) for name in ("twin", "triplet")]
    updates = [twin.whole_run()[5] for twin in twins]
    assert all(updates[0][name] != updates[1][name] for name in updates[0] if "num-" not in name)
    one, two = (twin.ledger.runs[0].answers for twin in twins)
    for purpose in ("ranges", "moments", "counts", "ratio", "scores"):
        assert (np.array(one[purpose]) != two[purpose]).all()


def test_without_epsilon_the_same_walk_finds_the_rows(tmp_path):
    one, two = (
        Hospital(tmp_path / str(n), n).whole_run(epsilon=None, clip=None) for n in (300, 415)
    )
    told = {kind for (kind, _), a, b in zip(QUESTIONS, one, two, strict=True) if a != b}
    assert told == HANDLERS.keys() - {protocol.DELIVER, protocol.NOTICE}


def test_a_repeated_question_is_free_and_a_repeated_round_is_not(tmp_path):
    hospital = Hospital(tmp_path)
    assert hospital.whole_run()[:5] == [fields(hospital.ask(*each)) for each in QUESTIONS[:5]]
    assert Update.read(hospital.ask(protocol.TRAIN).content).loss
    assert dict(hospital.ledger.runs[0].releases)["training"].steps == 4
    for more in ({}, {"rounds": 50}):  # the budget is the site's, whatever the plan says later
        idle = Update.read(hospital.ask(protocol.TRAIN, **more).content)
        start = protocol.to_weights(content(Plan(settings=Settings(), run=""))["arrays"])
        assert not idle.loss and all((idle.arrays[name] == start[name]).all() for name in start)
    assert hospital.ledger.spent <= 1


def test_the_cap_holds_over_runs(tmp_path):
    hospital = Hospital(tmp_path, max_epsilon=2.5)

    def refusal(**how):
        return fields(hospital.ask(protocol.JOIN, **how)).get("error", (0, ""))[1]

    assert "--epsilon" in refusal(epsilon=None, clip=None) and "--delta" in refusal(delta=1e-3)
    assert "2.5 left" in refusal(epsilon=3) and not hospital.ledger.runs
    for run in ("first", "second"):
        hospital.whole_run(run=run)
        assert not hospital.ask(protocol.TRAIN, run=run).has_error()
    assert hospital.ledger.spent == pytest.approx(2, abs=0.01)
    assert "--max-epsilon" in refusal(run="third") and "--max-epsilon" in refusal(epsilon=0.9)
    assert not refusal(run="third", epsilon=0.5)


def test_nothing_leaves_unless_the_ledger_has_it(tmp_path, monkeypatch):
    hospital = Hospital(tmp_path)
    hospital.ask(protocol.CENSUS, protocol.Request())

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Ledger, "write", full_disk)
    assert hospital.ask(protocol.TRAIN).has_error()
    monkeypatch.undo()
    (hospital.folder / LEDGER).write_text("{")
    assert "damaged" in hospital.ask(protocol.TRAIN).error.reason


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "pooled"}, "moves the rows"),
        ({"method": "fedbn", "model": None}, "batch norm"),
        ({"model": "mlp-bn"}, "batch norm"),
        ({"predictor": "local"}, "without noise"),
        ({"estimator": "oracle"}, "test labels"),
        ({"estimator": "bbse"}, "held-out"),
        ({"local_epochs": 1, "local_steps": None}, "number of steps"),
        ({"eval_every": 1}, "spend more"),
    ],
)
def test_what_voids_the_guarantee_is_refused_on_both_sides(run, tmp_path, settings, reason):
    with pytest.raises(InputError, match=reason):
        run([site("a", [5, 5], [5, 5])], **SETTINGS | settings)
    hospital = Hospital(tmp_path / "hospital")
    assert reason in hospital.ask(protocol.TRAIN, **settings).error.reason
    assert not hospital.ledger.runs


def test_a_split_that_one_row_can_move_is_refused(tmp_path):
    assert "--test-from" in Hospital(tmp_path, test_from="60%").ask(protocol.JOIN).error.reason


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
        node = Node(own, plan, CarriedStore(), [own])
        node.account = replace(node.account, seed=2 * trial + planted)
        update = Update.read(training.train_node(node, asked))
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


def sites():
    return [site(name, [900, 400, 200], [100, 200, 500]) for name in "abc"]


def test_a_simulation_learns_states_its_epsilon_and_combines_with_secure(run, exchanges):
    plain = run(sites(), epsilon=2, report=True)
    assert {
        messages[0].metadata.message_type for messages, _ in exchanges
    } < private.HANDLERS.keys()
    summary = json.loads((plain.path / "summary.json").read_text())
    assert 1.98 < summary["epsilon"] <= 2 and summary["delta"] == 1e-5
    assert summary["adapted_accuracy"] > 0.9 and summary["prevalence_error"] < 0.05
    assert distance(plain, run(sites(), epsilon=2, secure=True)) < 1e-4


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "scaffold", "fedlc", "local"])
def test_other_methods_train_with_noise_too(run, method):
    summary = run(sites(), epsilon=2, method=method, adapt="prior").summary()
    assert summary.adapted_accuracy > 0.85
