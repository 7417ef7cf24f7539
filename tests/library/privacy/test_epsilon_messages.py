"""--epsilon, message by message: each field that a real site sends, and what it refuses."""

import json
import shutil

import numpy as np
import pytest

from fedshift import queries
from fedshift.data.schema.agreed import Schema
from fedshift.data.tables.encoding import ColumnEncoding
from fedshift.errors import InputError
from fedshift.privacy.dp import sgd as steps
from fedshift.privacy.dp.budget import SHARES
from fedshift.privacy.dp.ledger import LEDGER, Ledger
from fedshift.privacy.secure import steps as secure
from fedshift.queries.survey import SurveyRequest
from fedshift_client.privacy.masker import Masker
from fedshift_client.privacy.terms import Terms
from fedshift_sim.flower_internals import allow_messages
from hospital import (
    ANSWERED,
    COLUMNS,
    QUESTIONS,
    SETTINGS,
    WITH_NOISE,
    Hospital,
    fields,
)
from real_sites import Sites
from tables import patients, write_sites
from tiny import site

RESULTS = ("accuracy", "prevalence", "prevalence_low", "prevalence_high", "rows", "real")
# Every field that a site sends. The other messages get a refusal, or an empty reply.
NOISED = {
    queries.JOIN.kind: {"disclosure/classes", "disclosure/columns/categories"},
    queries.RANGES.kind: {"sums/ranges"},
    queries.MOMENTS.kind: {"sums/moments"},
    queries.CENSUS.kind: {"sums/census"},
    queries.TRAIN.kind: {
        "arrays/1.weight",
        "arrays/1.bias",
        "metrics/num-examples",
        "metrics/loss",
    },
    queries.RATIO.kind: {"sums/test_prior"},
    queries.FINISH.kind: {f"sums/results/{name}" for name in RESULTS},
}
PUBLIC = {"name": "a", "disclosure/columns/name": ["age", "sex"], "disclosure/shape": []}
WITHHELD = {  # these hold the same at every site
    "federation_size": None, "voucher": None, "disclosure/digest": "", "disclosure/file": "",
    "disclosure/has_test_rows": True, "disclosure/has_unlabelled_rows": False,
    "disclosure/timed": False, "disclosure/windows_encoding": False, "shapes": {},
    "disclosure/value_range": [0, 0], "disclosure/any_image_shape": False,
    "disclosure/columns/kind": ["numbers"] * 2, "disclosure/columns/filled": [False] * 2,
}  # fmt: skip


def flattened(value, path=""):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {name: [each[name] for each in value] for name in value[0]}
    if not (isinstance(value, dict) and value):
        return {path[1:]: value}
    return {k: v for name in value for k, v in flattened(value[name], f"{path}/{name}").items()}


def test_a_new_message_or_field_has_to_be_listed_here(tmp_path):
    assert queries.BY_KIND.keys() == {kind for kind, _ in QUESTIONS}
    sent = {kind: {} for kind, _ in QUESTIONS}
    for (kind, _), reply in zip(QUESTIONS, Hospital(tmp_path, 1000).whole_run(), strict=True):
        sent[kind] |= flattened(json.loads(reply.pop("config/body", "{}"))) | reply
    for kind, told in sent.items():
        assert told.keys() >= NOISED.get(kind, set())
        rest = {k: v for k, v in told.items() if k not in {"", "error", *NOISED.get(kind, ())}}
        assert rest == (PUBLIC | WITHHELD if kind == queries.JOIN.kind else {})


def test_secure_sums_add_only_keys_and_mask_only_what_was_noised(tmp_path, monkeypatch):
    data = write_sites(tmp_path / "data", a=patients(300), b=patients(400, 1))
    kinds, masked, mask = [], {}, Masker.mask

    def before(name, message):
        kinds.append(message.metadata.message_type)

    def watched(self, query, asked, reply):
        masked.setdefault(query.kind, {}).update(reply.sums)  # b answers last
        return mask(self, query, asked, reply)

    monkeypatch.setattr(Masker, "mask", watched)
    terms = Terms(require_secure=True, max_epsilon=8).node_config()
    grid = Sites(data, tmp_path, before, label="outcome", id="code", **terms)
    allow_messages()
    assert grid.train(epsilon=8, secure=True, rounds=2, local_steps=2).summary().epsilon <= 8

    sent = {kind: set() for kind in kinds}
    for kind, reply in zip(kinds, grid.replies, strict=True):
        sent[kind] |= fields(reply).keys()
    assert sent == {kind: {"masked/vector", "config/shapes"} for kind in NOISED} | {
        queries.JOIN.kind: {"config/body"},
        secure.DEAL: {"config/deal"},
        secure.REVEAL: {"config/deal", "config/shares"},
    }
    joined = flattened(json.loads(fields(grid.replies[0])["config/body"]))
    keys = {"voucher/key", "voucher/identity", "voucher/signature", "voucher/pins"}
    assert joined.keys() == {*PUBLIC, *WITHHELD, *NOISED[queries.JOIN.kind], *keys} - {"voucher"}
    assert joined["shapes"] == {}
    for kind in masked.keys() - {queries.TRAIN.kind}:
        assert {f"sums/{name}" for name in masked[kind]} == NOISED[kind]
    answers = Ledger.read(grid.folder("b")).runs[0].answers
    assert masked[queries.MOMENTS.kind]["moments"].tolist() == answers["moments"]
    assert masked[queries.RATIO.kind]["test_prior"].tolist() == answers["ratio"]


def test_every_field_of_every_message_is_noised_public_or_withheld(tmp_path, monkeypatch):
    """With the noised releases held fixed, sites with quite other rows must say just the same."""
    assert {kind for kind, _ in QUESTIONS} == ANSWERED | WITH_NOISE
    monkeypatch.setattr(
        steps, "_noised_means", lambda model, *_: ([p.detach() + 1 for p in model.parameters], 1.0)
    )
    first = Hospital(tmp_path / "first")
    sent = first.whole_run()
    refused = {kind for (kind, _), reply in zip(QUESTIONS, sent, strict=True) if "error" in reply}
    assert refused == ANSWERED - WITH_NOISE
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
    for purpose in ("ranges", "moments", "counts", "centre", "ratio", "scores"):
        assert (np.array(one[purpose]) != two[purpose]).all()


def test_without_epsilon_the_same_walk_finds_the_rows(tmp_path):
    one, two = (
        Hospital(tmp_path / str(n), n).whole_run(epsilon=None, clip=None) for n in (300, 415)
    )
    told = {kind for (kind, _), a, b in zip(QUESTIONS, one, two, strict=True) if a != b}
    assert told == ANSWERED - {
        queries.DELIVER.kind,
        queries.NOTICE.kind,
        queries.ENCODE.kind,
        queries.AFTER_TRAINING.kind,  # the method has no such step
        "query.periods",  # both hospitals have the same ones
        "query.by_period",  # the walk asks for none
    }


def test_no_request_makes_a_reply_show_that_a_rare_class_is_there(tmp_path):
    """The coordinator names that class alone, and asks for what would fail on a row of it."""
    age, sex = COLUMNS
    twice = (ColumnEncoding(name="sex"), sex)

    def rare(*columns):
        width = sum(column.width for column in columns)
        return Schema(classes=("canary", "nobody"), shape=(width,), columns=columns)

    def replies(hospital):
        return [
            hospital.ask(queries.RANGES.kind, SurveyRequest(outline=rare(sex))),
            hospital.ask(queries.TRAIN.kind, schema=rare(*twice)),
            hospital.ask(queries.TRAIN.kind, schema=rare(age, sex), augment="shift"),
        ]

    without, with_it = Hospital(tmp_path / "a"), Hospital(tmp_path / "b", more="7,F,0,canary\n")
    for one, other in zip(replies(without), replies(with_it), strict=True):
        assert one.has_error() and fields(one) == fields(other)


def test_without_opacus_both_sides_say_how_to_get_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fedshift.privacy.dp.budget.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"fedshift\[privacy\]"):
        run([site("a", [5, 5], [5, 5])], epsilon=1)
    hospital = Hospital(tmp_path / "hospital")
    assert "fedshift[privacy]" in hospital.ask(queries.JOIN.kind).error.reason
    assert not hospital.ledger.runs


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
    assert reason in hospital.ask(queries.TRAIN.kind, **settings).error.reason
    assert not hospital.ledger.runs


def test_a_split_that_one_row_can_move_is_refused(tmp_path):
    """Also when the coordinator goes on to ask as if the site had joined."""
    hospital = Hospital(tmp_path, test_from="60%")
    for (kind, _), reply in zip(QUESTIONS, hospital.whole_run(), strict=True):
        assert kind not in WITH_NOISE or "--test-from" in reply["error"][1]
    assert not hospital.ledger.runs


@pytest.mark.parametrize("given", [{"delta": 1e-6}, {"clip": 1}])
def test_a_setting_that_only_looks_private_is_refused(run, given):
    with pytest.raises(InputError, match="only with --epsilon"):
        run([site("a", [5, 5], [5, 5])], **given)
