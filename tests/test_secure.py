"""--secure, through the real server and client code."""

import json

import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict

import fedshift
from fedshift import protocol, secure_protocol
from fedshift.aggregation import masking
from fedshift.aggregation.fixed_point import Packing
from fedshift.errors import RunError
from fedshift.learning.stacked import Trainer
from fedshift.runs.checkpoint import Checkpoint
from fedshift.runs.folder import RunFolder
from fedshift.runs.store import FolderStore
from fedshift.secure_protocol import DEAL, REVEAL, Step
from fedshift.settings import Settings
from fedshift_client.secure import Masker
from fedshift_server.coordinator import Coordinator
from fedshift_sim.grid import InProcessPool, PoolGrid
from tables import patients, write_sites
from test_disclosure import numbers
from tiny import distance, site

SITES = [site(name, (40 + i, 30, 20), (10, 10 + i, 40)) for i, name in enumerate("abcdef")]
MEANS = ("accuracy", "adapted_accuracy", "prevalence_error", "last_mix_error", "interval_width")


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "scaffold", "adapt": "prior", "estimator": "bbse", "nodes_per_round": 3}],
)
def test_a_secure_run_learns_and_scores_as_a_plain_one(run, settings):
    plain, secure = (run(SITES, secure=secure, **settings) for secure in (False, True))
    assert distance(plain, secure) < 1e-5
    for name in MEANS:
        ours, theirs = (getattr(folder.summary(), name) for folder in (secure, plain))
        assert ours == pytest.approx(theirs, abs=1e-5), name
    assert secure.scores().confusion == plain.scores().confusion
    (total,) = secure.nodes().nodes
    mixes = [node.prevalence for node in plain.nodes().nodes]
    assert total.prevalence == pytest.approx(np.mean(mixes, axis=0), abs=1e-5)
    at_home = json.loads((secure.path / "sites" / "b.json").read_text())["result"]
    assert at_home["prevalence"] == pytest.approx(mixes[1], abs=1e-5)


def test_nodes_that_mask_apart_still_train_in_stacks(run, monkeypatch):
    in_turn = run(SITES, secure=True, method="scaffold", stack=1)
    sizes, train_stack = [], Trainer._train_stack

    def counted(self, jobs, *rest):
        sizes.append(len(jobs))
        return train_stack(self, jobs, *rest)

    monkeypatch.setattr(Trainer, "_train_stack", counted)
    assert distance(in_turn, run(SITES, secure=True, method="scaffold", stack=4)) < 1e-5
    assert set(sizes) == {4, 2}


def test_a_node_that_diverges_in_a_stack_is_named(run):
    with pytest.raises(RunError, match="diverged at a in round"):
        run(SITES, secure=True, method="fedavg", lr=1e12)


def test_tables_get_the_same_encoding_and_the_report_shows_totals(run, tmp_path):
    sites = {name: patients(80 + 10 * seed, seed=seed) for seed, name in enumerate("abc")}
    data = {"dataset": str(write_sites(tmp_path / "t", **sites)), "label": "outcome", "id": "code"}
    plain, secure = run(**data), run(**data, secure=True, report=True)
    assert distance(plain, secure) < 1e-5
    page = (secure.path / "report.html").read_text()
    assert "Totals over 3 sites" in page and "Prevalence over all sites" in page
    result = fedshift.load(secure.path)
    assert list(result.sites.index) == ["all sites"]
    assert set(result.predictions["site"]) == {"a", "b", "c"}
    assert len(result.prevalence_of(tmp_path / "t" / "b" / "test.csv", site="b")) == 2


def exposed(run, exchanges, monkeypatch):
    """How many of the sites' own vectors stand in what the server got, as words or as numbers."""
    own, pack = [], Packing.pack

    def noted(self, part, parts):
        own.append((pack(self, part, parts), part))
        return own[-1][0]

    monkeypatch.setattr(Packing, "pack", noted)
    run(SITES[:3], secure=True, estimator="bbse")
    contents = [reply.content for _, replies in exchanges for reply in replies]
    arrays = [a.numpy() for c in contents for r in c.array_records.values() for a in r.values()]
    words = np.concatenate([array.ravel().view(np.uint64) for array in arrays])
    texts = [v for c in contents for v in c["config"].values() if isinstance(v, str)]
    told = numbers([*texts, *(record for c in contents for record in c.metric_records.values())])
    assert all(number % 1 == 0 and number < 1000 for number in told)  # shapes and flags
    assert len(own) > 20
    return sum(np.isin(vector[vector > 1], words).any() for vector, _ in own), len(own)


def test_no_vector_of_a_site_reaches_the_server(run, exchanges, monkeypatch):
    assert exposed(run, exchanges, monkeypatch)[0] == 0


def test_all_do_with_masking_switched_off(run, exchanges, monkeypatch):
    monkeypatch.setattr(masking, "_stream", lambda seed, group, size: np.zeros(size, np.uint64))
    found, vectors = exposed(run, exchanges, monkeypatch)
    assert found == vectors


def test_a_steady_round_takes_two_exchanges(run, exchanges):
    run(SITES[:3], secure=True, method="fedavg", eval_every=0)
    kinds = [messages[0].metadata.message_type for messages, _ in exchanges]
    start = kinds.index(protocol.TRAIN)
    assert kinds[start : start + 6] == [protocol.TRAIN, REVEAL] * 3


def test_one_node_a_round_is_refused(run):
    with pytest.raises(fedshift.errors.InputError, match="--nodes-per-round"):
        run(SITES, secure=True, nodes_per_round=1)


class Stop(Exception):
    pass


def deployed(path, silent=lambda name, kind, number: False, away="", **settings):
    """`silent` says whose reply is lost, by the message's type and the round that is under way."""
    folder, pool = RunFolder(path), InProcessPool()

    class Grid(PoolGrid):
        def get_node_ids(self):
            return [key for key, name in self.names.items() if name not in away]

        def _deliver(self, messages):
            for message in messages:  # one at a time, as real sites reply
                (reply,) = super()._deliver([message])
                name, kind = self.names[message.metadata.dst_node_id], message.metadata.message_type
                lost = silent(name, kind, len(folder.rounds()) + 1)
                yield Message(Error(0, "gone"), reply_to=message) if lost else reply

    if not (path / "checkpoint.safetensors").exists():
        quick = {"rounds": 3, "method": "fedavg", "eval_every": 0, "report": False, "quorum": 0.3}
        folder.create(Settings(**{"secure": True, "local_steps": 2} | quick | settings))
    pool.load(SITES, {})
    grid = Grid(pool, [each.name for each in SITES], FolderStore(path))
    enrolled = {key: name for key, name in grid.names.items() if name not in away}
    Coordinator(grid, folder, enrolled=lambda: enrolled).run()
    return folder


def losing(names, message_type, when=2):
    return lambda name, kind, number: name in names and (kind, number) == (message_type, when)


def test_a_site_that_leaves_before_its_update_is_left_out_of_the_sum(tmp_path):
    lost = losing("be", protocol.TRAIN)
    secure, plain = deployed(tmp_path / "s", lost), deployed(tmp_path / "p", lost, secure=False)
    assert [record.nodes for record in secure.rounds()] == [6, 4, 6]
    assert secure.summary().dropped == {"b": 1, "e": 1}
    assert distance(secure, plain) < 1e-5


def test_a_site_that_leaves_after_its_update_stays_in_it(tmp_path):
    secure = deployed(tmp_path / "s", losing("be", REVEAL))
    assert [record.nodes for record in secure.rounds()] == [6, 6, 6]
    assert distance(secure, deployed(tmp_path / "p", secure=False)) < 1e-5


def test_sites_that_leave_before_dealing_leave_a_smaller_group(tmp_path):
    late = losing("a", REVEAL, 1)  # so that round 2 has not been dealt ahead
    secure = deployed(tmp_path / "s", lambda *at: late(*at) or losing("bcd", DEAL)(*at))
    plain = deployed(tmp_path / "p", losing("bcd", protocol.TRAIN), secure=False)
    assert [record.nodes for record in secure.rounds()] == [6, 3, 6]
    assert distance(secure, plain) < 1e-5


def test_below_two_thirds_the_round_fails_before_any_share_is_asked_for(tmp_path, exchanges):
    with pytest.raises(RunError, match="round 2: 3 of 6 stayed, and it takes 4"):
        deployed(tmp_path, losing("abc", protocol.TRAIN))
    assert exchanges[-1][0][0].metadata.message_type == protocol.TRAIN


def test_too_few_shares_fail_the_round_too(tmp_path):
    with pytest.raises(RunError, match="3 of 6 stayed"):
        deployed(tmp_path, losing("abc", REVEAL))


def test_a_resume_without_a_site_neither_counts_again_nor_asks_for_ratios(tmp_path, exchanges):
    def stop(name, kind, number):
        if number == 3:
            raise Stop

    with pytest.raises(Stop):
        deployed(tmp_path, stop, method="iw-erm", rounds=4, predictor_rounds=1)
    progress = Checkpoint.read(tmp_path / "checkpoint.safetensors").progress
    assert progress.round == 2 and not any(progress.test_priors.values())
    exchanges.clear()
    folder = deployed(tmp_path, away="f")
    asked = {messages[0].metadata.message_type for messages, _ in exchanges}
    assert [record.nodes for record in folder.rounds()] == [6, 6, 5, 5]
    assert not {protocol.CENSUS, protocol.RATIO, protocol.STATISTICS} & asked


class Sum:
    """Six sites, and a server that may ask them anything."""

    def __init__(self, maskers=None, nonce=b"1", **terms):
        self.maskers = maskers or [Masker(bytes([at]) * 32, {}, **terms) for at in range(6)]
        roster = b"".join(masker.party.public for masker in self.maskers)
        self.group = secure_protocol.group_of(nonce, roster)
        deals = [masker.deal(Step(self.group).config())["config"] for masker in self.maskers]
        self.boxes = masking.delivered(self.group, {i: d["deal"] for i, d in enumerate(deals)})

    def mask(self):
        config = Step(self.group).config() | {"boxes": self.boxes[0], "body": "{}"}
        return self.maskers[0].mask(protocol.CENSUS, config, {"x": np.ones(2)})

    def reveal(self, *summed, question=None):
        question = question or secure_protocol.question_digest(protocol.CENSUS, {"body": "{}"})
        step = Step(self.group, frozenset(summed), question)
        return self.maskers[0].reveal(step.config() | {"boxes": self.boxes[0]})


def test_a_site_masks_once_and_never_gives_both_shares():
    this = Sum()
    this.mask()
    with pytest.raises(RunError, match="mask twice"):
        this.mask()
    assert isinstance(this.reveal(*range(6)), RecordDict)
    with pytest.raises(RunError, match="both shares"):
        this.reveal(*range(5))


def test_a_site_refuses_the_same_question_without_one_of_its_peers():
    first = Sum()
    first.mask(), first.reveal(*range(6))
    same = Sum(first.maskers, b"2")
    same.mask(), same.reveal(*range(6))
    fewer = Sum(first.maskers[:5], b"3")
    fewer.mask()
    with pytest.raises(RunError, match="would expose a site"):
        fewer.reveal(*range(5))
    with pytest.raises(RunError):
        fewer.reveal(*range(5), question="another")


def test_a_site_holds_to_its_minimum_at_each_step_and_answers_nothing_unmasked():
    with pytest.raises(RunError, match="fewer than 7 sites"):
        Sum(min_sites=7)
    this = Sum(min_sites=5)
    with pytest.raises(RunError, match="--min-sites"):
        this.reveal(*range(4))
    with pytest.raises(RunError, match="unmasked answer"):
        this.maskers[0].mask(protocol.CENSUS, {}, {"x": np.ones(2)})
