"""A mock coordinator that lies to the real site code. It must open no sum below the minimum."""

import sqlite3
from collections import Counter
from contextlib import closing, suppress
from hashlib import sha256

import numpy as np
import pytest
from flwr.app import ConfigRecord, RecordDict

from fedshift import protocol, queries
from fedshift.deployment import signing
from fedshift.errors import RunError
from fedshift.privacy.secure import masking, steps
from fedshift.privacy.secure.group import Group, group_of
from fedshift.privacy.secure.masking import SHARE_BYTES, Party
from fedshift.privacy.secure.steps import CONFIRM, DEAL, REVEAL, Step
from fedshift.queries.query import Reply
from fedshift_client.privacy.keyring import site_masker
from fedshift_client.privacy.masker import Masker
from fedshift_client.privacy.terms import Terms

KIND, SHAPES = queries.CENSUS.kind, steps.shapes_text({"x": (2,)})
at_both_sizes = pytest.mark.parametrize(("size", "minimum"), [(6, 4), (40, 27)])


def sites(*minimums):
    return [Masker(Party(bytes([at]) * 32, least), {}) for at, least in enumerate(minimums)]


def model(value):
    return {"arrays": protocol.to_record({"w": np.array([value], np.float32)})}


class Liar:
    """It keeps every share that it is given. Site i has the numbers (i + 1, 1)."""

    def __init__(self, maskers, nonce=b"1"):
        self.maskers, self.everyone = maskers, frozenset(range(len(maskers)))
        self.group = group_of(nonce, b"".join(masker.party.public for masker in maskers))
        self.deals = {at: self.ask(at, DEAL)["deal"] for at in self.everyone}
        self.boxes = masking.boxes_for(self.group, self.deals)
        self.vectors, self.seals, self.shares, self.votes = {}, {}, {}, set()

    def ask(self, at, kind, summed=frozenset(), **more):
        config = Step(self.group, frozenset(summed)).config() | more
        return self.maskers[at].step(kind, config)["config"]

    def mask(self, places=None, records=None, zeros=False, **told):
        for at in self.everyone if places is None else places:
            config = Step(self.group).config() | {"boxes": self.boxes[at], "body": "{}"} | told
            asked = RecordDict({**(records or model(0)), "config": ConfigRecord(config)})
            sums = {"x": np.zeros(2) if zeros else np.array([at + 1, 1])}
            vector, _ = steps.masked_of(
                KIND, self.maskers[at].mask(queries.CENSUS, asked, Reply(sums))
            )
            if vector is not None:
                self.vectors[at] = vector
        return self

    def tell(self, lists, confirm=True):
        """Each site hears its own list, and gets the seals of all who heard the same."""
        for at, summed in lists.items() if confirm else ():
            with suppress(RunError):
                self.seals.setdefault(summed, {})[at] = self.ask(at, CONFIRM, summed)["seals"]
        for at, summed in lists.items():
            seals = masking.seals_for(at, self.group, self.seals.get(summed, {}))
            with suppress(RunError):
                shares = self.ask(at, REVEAL, summed, boxes=self.boxes[at], seals=seals)["shares"]
                assert len(shares) == SHARE_BYTES * len(self.group.circle(at))
                self.shares[at] = shares
                self.votes.update((at, peer, peer in summed) for peer in self.group.circle(at))
        return self

    def tell_all(self, summed):
        return self.tell(dict.fromkeys(self.everyone, frozenset(summed)))

    def opened(self):
        """The sets of sites whose masks it can take off, by the secrets that it can recover."""
        votes = Counter(vote[1:] for vote in self.votes)
        known = {secret for secret in votes if votes[secret] >= self.group.threshold}
        paired = {at for at in self.everyone if (at, False) not in known}
        pieces = set()
        for start in self.everyone:
            piece, edge = {start}, [start] if start in paired else []
            while edge:
                new = set(self.group.among(edge.pop(), paired)) - piece
                piece, edge = piece | new, [*edge, *new]
            if all(at in self.vectors and (at, True) in known for at in piece):
                pieces.add(frozenset(piece))
        return pieces

    def total(self, summed, records=None):
        vector = sum(self.vectors[at] for at in summed if at in self.vectors)
        asked = steps.asked_digest(KIND, {"body": "{}"}, records or model(0), SHAPES)
        masking.unmask(vector, self.group, self.deals, summed, self.shares, asked)
        return steps.packing(KIND, SHAPES).unpack(vector, len(summed))["x"].tolist()


def lists_that_isolate(liar, target):
    """Each site hears of as many dropouts around the target as it will believe."""
    group, votes, lists = liar.group, Counter(), {}
    around = {peer for at in target for peer in group.circle(at)} - target
    for at in sorted(liar.everyone, key=target.__contains__):
        lists[at] = liar.everyone
        for peer in sorted(set(group.among(at, around)) - {at}, key=votes.__getitem__):
            if votes[peer] < group.threshold and group.can_open(lists[at] - {peer}):
                lists[at], votes[peer] = lists[at] - {peer}, votes[peer] + 1
    return lists


@at_both_sizes
def test_the_truth_opens_the_sum_of_those_that_stayed(size, minimum):
    stayed = frozenset(range(minimum))
    liar = Liar(sites(*[minimum] * size)).mask(stayed).tell_all(stayed)
    assert liar.opened() == {stayed}
    assert liar.total(stayed) == [minimum * (minimum + 1) / 2, minimum]


@at_both_sizes
@pytest.mark.parametrize("confirm", [True, False])
def test_different_lists_of_dropouts_open_nothing(size, minimum, confirm):
    for target in ({0}, set(range(size // 2))):
        liar = Liar(sites(*[minimum] * size)).mask()
        assert not liar.tell(lists_that_isolate(liar, target), confirm).opened()


@at_both_sizes
def test_they_would_open_half_the_sites_without_witnesses(size, minimum, monkeypatch):
    monkeypatch.setattr(Group, "needs_witnesses", lambda self, summed: False)
    liar, half = Liar(sites(*[minimum] * size)).mask(), frozenset(range(size // 2))
    assert half in liar.tell(lists_that_isolate(liar, half)).opened()


@pytest.mark.parametrize("size", [6, 40, 100])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_no_site_is_both_in_and_out_of_a_sum(size, share):
    liar = Liar(sites(*[2] * size)).mask()
    without = liar.everyone - {0}
    lists = {at: liar.everyone if at < share * size else without for at in liar.everyone}
    liar.tell({at: lists[at] for at in lists if 0 in lists[at]}, confirm=False).tell(lists)
    assert liar.tell_all(without).tell_all(liar.everyone).opened() in (
        set(),
        {liar.everyone},
        {without},
    )


def test_one_list_that_cuts_the_ring_in_two_is_refused():
    liar = Liar(sites(*[2] * 200))
    ring, reach = liar.group._ring, len(liar.group.circle(0)) // 2
    one_gap = liar.everyone - set(ring[:reach])
    assert liar.group.can_open(one_gap)
    liar.tell_all(one_gap - set(ring[100 : 100 + reach]))
    assert not liar.shares


@pytest.mark.parametrize("size", [6, 40])
def test_the_peers_of_a_site_hold_the_sum_to_its_minimum(size):
    choosy = [size, *[2] * (size - 1)]
    assert not Liar(sites(*choosy)).mask().tell_all(range(size - 1)).opened()
    others = frozenset(range(1, size - 1))
    assert Liar(sites(*choosy)).mask().tell_all(others).opened() == {others}


@at_both_sizes
def test_sites_with_only_zeros_cannot_pass_for_contributors(size, minimum):
    for summed in (range(size), range(minimum - 1)):
        liar = Liar(sites(*[minimum] * size)).mask(range(minimum - 1))
        liar.mask(range(minimum - 1, size), zeros=True)
        assert not liar.tell_all(summed).opened()


@pytest.mark.parametrize("size", [6, 40])
@pytest.mark.parametrize("other", [{"records": model(1)}, {"body": "{ }"}, {"plan": "another"}])
def test_a_site_that_was_sent_another_model_or_question_spoils_the_total(size, other):
    liar = Liar(sites(*[2] * size)).mask([0], **other).mask(range(1, size))
    liar.tell_all(liar.everyone)
    for records in (model(0), model(1)):
        with pytest.raises(RunError, match="did not cancel"):
            liar.total(liar.everyone, records)


def test_seals_serve_for_no_other_list_sum_or_site():
    maskers, summed = sites(*[2] * 6), frozenset(range(5))
    earlier, liar = Liar(maskers, b"0").tell_all(summed), Liar(maskers).tell_all(summed)
    own = liar.seals[summed]
    for told, seals in [
        (summed - {4}, masking.seals_for(0, liar.group, own)),
        (summed, masking.seals_for(0, liar.group, earlier.seals[summed])),
        (summed, masking.seals_for(1, liar.group, own)),
        (summed, masking.seals_for(0, liar.group, dict.fromkeys(own, own[0]))),
    ]:
        with pytest.raises(RunError, match="Too few sites confirm"):
            liar.ask(0, REVEAL, told, boxes=liar.boxes[0], seals=seals)


@pytest.mark.parametrize("size", [6, 40])
def test_a_question_is_answered_again_only_over_the_same_sites(size):
    maskers = sites(*[2] * size)
    for nonce in (b"1", b"2"):
        assert Liar(maskers, nonce).mask().tell_all(range(size)).opened()
    assert not Liar(maskers[1:], b"3").mask().tell_all(range(size - 1)).shares


def test_a_journal_of_the_last_release_still_binds_its_site(tmp_path):
    """Its rows, for a count of labels that was opened over this site and two others."""
    peers, secret = sites(2, 2), bytes([9]) * 32
    keys = sorted(party.public for party in (Party(secret), *(peer.party for peer in peers)))
    question = "query.census False"
    key = signing.private_text(signing.new_key())
    rows = {"format": "1", "secret": secret.hex()}
    rows[f"opened {question}"] = sha256(b"".join(keys)).hexdigest()
    with closing(sqlite3.connect(tmp_path / "secure.sqlite")) as database, database:
        database.execute("CREATE TABLE journal (key PRIMARY KEY, value)")
        database.executemany("INSERT INTO journal VALUES (?, ?)", rows.items())
    own = site_masker(tmp_path, "run", {"key": key}, Terms())
    assert 0 not in Liar([own, sites(2)[0]], b"1").mask().tell_all(range(2)).shares
    assert Liar([own, *peers], b"2").mask().tell_all(range(3)).total(range(3)) == [6, 3]


def test_a_question_that_is_only_worded_otherwise_is_the_same_question():
    maskers = sites(2, 2, 2)
    Liar(maskers).mask().tell_all(range(3))
    reworded = Liar(maskers[:2], b"2").mask(body='{"round": 7, "pooled_mix": [1]}')
    assert not reworded.tell_all(range(2)).shares
    assert Liar(maskers[:2], b"3").mask(body='{"early": true}').tell_all(range(2)).shares


def test_a_site_masks_once_holds_to_its_minimum_and_answers_nothing_unmasked():
    with pytest.raises(RunError, match="mask twice"):
        Liar(sites(2, 2)).mask().mask()
    with pytest.raises(RunError, match="fewer than 3 sites"):
        Liar(sites(3, 2))
    liar = Liar(sites(2, 2, 2))
    liar.maskers[0] = sites(3)[0]
    with pytest.raises(RunError, match="has changed"):
        liar.mask([0])
    with pytest.raises(RunError, match="unmasked answer"):
        sites(2)[0].mask(
            queries.CENSUS, RecordDict({"config": ConfigRecord()}), Reply({"x": np.ones(2)})
        )
