"""The arithmetic of a secure sum, with no messages."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedshift.aggregation.fixed_point import STEP, Packing
from fedshift.aggregation.group import Group
from fedshift.aggregation.masking import BOX_BYTES, PRIME, Party, _recovered, delivered, unmask
from fedshift.data.moments import moment_sums, pooled
from fedshift.errors import RunError

seeded = settings(max_examples=40, derandomize=True, deadline=None)


def dealt(size, nonce=b"1"):
    parties = [Party(bytes([place]) * 32) for place in range(size)]
    group = Group(nonce, b"".join(party.public for party in parties))
    deals = {place: party.deal(group) for place, party in enumerate(parties)}
    return parties, group, deals, delivered(group, deals)


def secure_sum(vectors, summed, revealing):
    parties, group, deals, boxes = dealt(len(vectors))
    total = sum(parties[at].mask(group, boxes[at], vectors[at]) for at in summed)
    shares = {at: parties[at].reveal(group, boxes[at], summed) for at in revealing}
    unmask(total, group, deals, summed, shares)
    return total


def words(sites, length=5):
    return np.random.default_rng(0).integers(0, 2**64, (sites, length), np.uint64)


def test_fixed_point_by_hand():
    packing = Packing({"a": (2,), "b": ()})
    vector = packing.pack({"a": np.array([1.5, -1.0])}, parts=2)
    assert vector.tolist() == [3 * 2**27, 2**64 - 2**28, 0, 1, 0, 1]
    assert {k: v.tolist() for k, v in packing.unpack(vector + vector, 2).items()} == {"a": [3, -2]}


@seeded
@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=20))
def test_a_total_is_right_to_half_a_step_for_each_part(values):
    packing = Packing({"x": ()})
    total = sum(packing.pack({"x": np.array(value)}, len(values)) for value in values)
    exact = float(sum(map(Fraction, values)))
    found = packing.unpack(total, len(values))["x"]
    assert found == pytest.approx(exact, rel=1e-15, abs=len(values) * STEP / 2)


@pytest.mark.parametrize("value", [2.0**35 / 3, -(2.0**35) / 3, 1e300, np.inf, np.nan])
def test_what_could_wrap_round_is_an_error(value):
    with pytest.raises(RunError, match="too large"), np.errstate(over="ignore"):
        Packing({"x": ()}).pack({"x": np.array(value)}, parts=3)


@pytest.mark.parametrize(("mean", "deviation"), [(1.7e9, 30), (-3e37, 1e35), (2e-20, 1e-21)])
def test_moments_of_any_scale_keep_their_variance(mean, deviation):
    parts = np.random.default_rng(0).normal(mean, deviation, (4, 500))
    packing = Packing({"m": (5,)}, wide=True)
    total = sum(packing.pack({"m": moment_sums(500, p.mean(), p.var())}, 4) for p in parts)
    found = pooled(packing.unpack(total, 4)["m"])
    assert found == pytest.approx((parts.mean(), parts.var()), rel=1e-6, abs=0)


def test_a_false_reply_is_noticed():
    packing = Packing({"x": (3,)})
    with pytest.raises(RunError, match="did not cancel"):
        packing.unpack(words(1)[0], 2)


def test_a_secret_by_hand():
    """7 + 3x + 2x² at 1, 2 and 4; and −1 + x."""
    points = [(x, y.to_bytes(16)) for x, y in [(1, 12), (2, 21), (4, 51)]]
    assert _recovered(points) == 7
    assert _recovered([(2, (1).to_bytes(16)), (3, (2).to_bytes(16))]) == PRIME - 1


def test_any_third_of_the_sites_may_leave_at_either_step():
    vectors = words(6)
    for gone, late in itertools.product(itertools.combinations(range(6), 2), range(3)):
        summed = frozenset(range(6)) - set(gone[late:])
        total = secure_sum(vectors, summed, set(range(6)) - set(gone))
        assert (total == vectors[sorted(summed)].sum(axis=0)).all()


def test_many_sites_have_few_neighbours_and_a_tenth_may_leave():
    vectors, summed = words(60), frozenset(range(6, 60))
    assert (secure_sum(vectors, summed, summed) == vectors[6:].sum(axis=0)).all()
    sizes = {n: len(Group(b"", words(n, 4).tobytes()).circle(0)) for n in (25, 200, 10_000)}
    assert sizes == {25: 25, 200: 25, 10_000: 41}


def test_masks_look_uniform_and_differ_from_sum_to_sum():
    masks = []
    for nonce in (b"1", b"2"):
        parties, group, _, boxes = dealt(3, nonce)
        masks.append(parties[0].mask(group, boxes[0], np.zeros(4000, np.uint64)))
    assert np.unpackbits(masks[0].view(np.uint8)).mean() == pytest.approx(0.5, abs=0.005)
    assert not (masks[0] == masks[1]).any()


def test_the_vector_of_a_site_that_was_given_up_stays_masked_if_it_comes_late():
    parties, group, deals, boxes = dealt(4)
    vectors, summed = words(4), frozenset({0, 1, 2})
    masked = [parties[at].mask(group, boxes[at], vectors[at]) for at in range(4)]
    shares = {at: parties[at].reveal(group, boxes[at], summed) for at in summed}
    pairs = np.zeros(5, np.uint64)
    unmask(pairs, group, deals, summed, shares)
    own = np.zeros(5, np.uint64)
    unmask(own, group, {at: deals[at] for at in summed}, summed, shares)
    assert not (masked[3] - (pairs - own) == vectors[3]).any()


@pytest.mark.parametrize("summed", [{0, 1, 2}, {1, 2, 3, 4, 5}])
def test_a_site_reveals_nothing_below_the_threshold_or_if_it_is_not_in_the_sum(summed):
    parties, group, _, boxes = dealt(6)
    with pytest.raises(RunError, match="refuses to unmask"):
        parties[0].reveal(group, boxes[0], summed)


def test_a_swapped_masking_key_or_a_box_of_another_sum_is_refused():
    parties, group, _, boxes = dealt(3)
    swapped = Party(b"other").public + boxes[0][32:]
    for bad in (swapped, dealt(3, b"2")[3][0], boxes[0][:BOX_BYTES]):
        with pytest.raises(RunError, match="not those of its peers"):
            parties[0].mask(group, bad, words(1)[0])


def test_a_group_needs_two_different_sites():
    for roster in (bytes(32), bytes(64)):
        with pytest.raises(RunError, match="at least 2"):
            Group(b"", roster)
