"""Dealing one data set out to nodes whose class mixes differ, and shift."""

from collections.abc import Sequence

import numpy as np

from fedshift.data.classes import class_positions
from fedshift.data.deal.drift import DRIFTING, drifting
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.errors import InputError
from fedshift.settings import Settings
from fedshift.support.arrays import Floats, Ints
from fedshift.support.seeds import generator
from fedshift.support.spelling import listed, shown

FEWEST_TEST_ROWS = 200
MOST_TEST_ROWS = 1000
LEAST_SHARE_USED = 0.02
FITTING_STEPS = 200


def default_skew(dataset: str) -> float:
    # At 0.95, digits leaves a node less than one row of each rare class.
    return 0.8 if dataset == "digits" else 0.95


def deal(train: Rows, test: Rows, settings: Settings) -> list[Site]:
    """Nodes with disjoint training rows. Test rows may overlap between nodes."""
    if settings.nodes > len(train):
        raise InputError(
            f"{settings.nodes} sites cannot share {len(train)} training rows. Lower --nodes."
        )
    rng = generator(settings.seed, "scenario")
    pools = _by_class(train, train.classes)
    supply = np.array([len(pool) for pool in pools])
    test_mixes = None
    if settings.scenario == "dirichlet-split":
        shares = rng.dirichlet(np.full(settings.nodes, settings.train_alpha), len(supply))
        counts = _rounded(shares.T * supply, rng)
    elif settings.scenario == "few-classes":
        counts = _few_classes_counts(train, supply, settings, rng)
    elif settings.scenario in ("all-rows", *DRIFTING):
        counts = _rounded(_fitted_quotas(supply, settings.nodes, settings.train_alpha, rng), rng)
        quotas = _fitted_quotas(supply, settings.nodes, settings.test_alpha, rng)
        test_mixes = quotas / quotas.sum(axis=1, keepdims=True)
    else:
        train_mixes, test_mixes = class_mixes(settings, supply / supply.sum(), rng)
        counts = _rounded(_scaled_to_supply(train_mixes, supply), rng)
        _check_share_used(counts, supply, train.classes, settings.scenario)
    pieces = [
        np.split(rng.permutation(pool), np.cumsum(wanted))
        for pool, wanted in zip(pools, counts.T, strict=True)
    ]
    trains = [
        train.subset(np.sort(np.concatenate([piece[node] for piece in pieces])))
        for node in range(settings.nodes)
    ]
    names, tests = node_names(range(settings.nodes)), [test] * len(trains)
    if settings.scenario in DRIFTING:
        sites = list(map(Site, names, trains, tests))
        return drifting(sites, test, _test_pools(test, train.classes), settings)
    if not settings.common_test:
        exact = settings.scenario != "all-rows"
        tests = deal_test_rows(trains, test, rng, test_mixes, exact)
    return list(map(Site, names, trains, tests))


def deal_test_rows(
    trains: Sequence[Rows],
    test: Rows,
    rng: np.random.Generator,
    mixes: Floats | None = None,
    exact: bool = True,
) -> list[Rows]:
    """Test rows for each node, in its row of `mixes` or else in the mix of its training rows.

    To keep a mix `exact`, a node that is short of one class gets fewer rows of the others too.
    """
    pools = _test_pools(test, trains[0].classes)
    if mixes is None:
        mixes = np.array([np.bincount(t.labels, minlength=len(pools)) / len(t) for t in trains])
    most = int(np.clip(len(test) // len(trains), FEWEST_TEST_ROWS, MOST_TEST_ROWS))
    return [test.subset(_draw_test_rows(pools, mix, most, exact, rng)) for mix in mixes]


def node_names(numbers: Sequence[int]) -> list[str]:
    """Padded, so that they sort as the numbers do."""
    width = len(str(max(numbers)))
    return [f"node-{number:0{width}}" for number in numbers]


def class_mixes(
    settings: Settings, natural: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Each node's training and test prior, as two (nodes, classes) arrays."""
    classes, node = len(natural), np.arange(settings.nodes)
    skew = settings.skew or default_skew(settings.dataset)
    mostly = np.where(np.eye(classes, dtype=bool), skew, (1 - skew) / (classes - 1))
    half = classes // 2
    match settings.scenario:
        case "opposed":
            return mostly[half + node % half], mostly[node % half]
        case "mirrored":
            return mostly[node % classes], mostly[classes - 1 - node % classes]
        case "dirichlet":
            return (
                rng.dirichlet(np.full(classes, settings.train_alpha), len(node)),
                rng.dirichlet(np.full(classes, settings.test_alpha), len(node)),
            )
        case "tweak-one":
            uniform = np.full((len(node), classes), 1 / classes)
            return mostly[rng.integers(classes, size=len(node))], uniform
        case _:  # iid
            return np.tile(natural, (len(node), 1)), np.tile(natural, (len(node), 1))


def largest_remainder(quotas: Floats, rng: np.random.Generator) -> Ints:
    """Whole numbers near `quotas` that keep their rounded sum. Ties fall at random."""
    counts = np.floor(quotas + 1e-9).astype(np.int64)
    order = np.lexsort((rng.random(len(quotas)), np.round(counts - quotas, 9)))
    counts[order[: round(quotas.sum()) - counts.sum()]] += 1
    return counts


def _test_pools(test: Rows, classes: Sequence[str]) -> list[Ints]:
    if (test.labels == UNLABELLED).any():
        raise InputError(
            "Test rows are dealt by their labels, and some have none. Try --common-test."
        )
    pools = _by_class(test, classes)
    if not any(map(len, pools)):
        held = [test.classes[label] for label in np.unique(test.labels)]
        raise InputError(
            f"The test rows have the labels {listed(held) or 'of no class'}, and the training rows "
            f"{listed(classes)}. Spell them alike, or add rows."
        )
    return pools


def _by_class(rows: Rows, classes: Sequence[str]) -> list[Ints]:
    """A test file may have other classes than the training file, or spell them otherwise."""
    labels = np.array([*class_positions(rows.classes, classes), UNLABELLED])[rows.labels]
    return [np.flatnonzero(labels == label) for label in range(len(classes))]


def _fitted_quotas(supply: Ints, nodes: int, alpha: float, rng: np.random.Generator) -> Floats:
    """Dirichlet mixes, scaled in turn until nodes are of one size and every row is dealt."""
    quotas = rng.dirichlet(np.full(len(supply), alpha), nodes) + 1e-9
    for _ in range(FITTING_STEPS):
        quotas /= quotas.sum(axis=1, keepdims=True)
        quotas *= supply / np.maximum(quotas.sum(axis=0), 1e-300)
    return quotas


def _few_classes_counts(
    train: Rows, supply: Ints, settings: Settings, rng: np.random.Generator
) -> Ints:
    """Each node takes the classes that the fewest hold so far. Holders share a class equally."""
    each, present = settings.classes_per_node, np.flatnonzero(supply)
    if each > len(present):
        raise InputError(f"--classes-per-node is {each}, and the data have {len(present)} classes.")
    holds, holders = np.zeros((settings.nodes, len(supply)), bool), np.zeros_like(supply)
    for own in holds:
        own[present[np.lexsort((rng.random(len(present)), holders[present]))[:each]]] = True
        holders += own
    for label in np.flatnonzero(holders > supply):
        raise InputError(
            f"{holders[label]} sites cannot share the {supply[label]} training rows of the class "
            f"{shown(train.classes[label])}. Lower --nodes or --classes-per-node."
        )
    return _rounded(holds * supply / np.maximum(holders, 1), rng)


def _check_share_used(counts: Ints, supply: Ints, classes: Sequence[str], scenario: str) -> None:
    if counts.sum() < LEAST_SHARE_USED * supply.sum() and supply.max() > 5 * supply.min():
        scarcest = classes[int(np.argmax(counts.sum(axis=0) / np.maximum(supply, 1)))]
        raise InputError(
            f"The scenario {scenario} could use only {counts.sum():,} of {supply.sum():,} "
            f"training rows, because the class {shown(scarcest)} is scarce. Use --scenario "
            "all-rows, or merge rare classes."
        )


def _scaled_to_supply(mixes: Floats, supply: Ints, most: float = np.inf) -> Floats:
    """Rows of each class for nodes of equal size, as large as the scarcest class allows."""
    demand = mixes.sum(axis=0) * (supply > 0)
    size = np.min(supply[demand > 1e-12] / demand[demand > 1e-12], initial=min(most, supply.sum()))
    quotas: Floats = mixes * (supply > 0) * size
    return quotas


def _rounded(quotas: Floats, rng: np.random.Generator) -> Ints:
    """Whole rows, by node and class. A node that would be empty gets one from the largest."""
    counts = np.column_stack([largest_remainder(quota, rng) for quota in quotas.T])
    if counts.sum() < len(counts):
        raise InputError(
            f"This scenario can use only {counts.sum()} training rows, too few for "
            f"{len(counts)} sites. Lower --nodes."
        )
    for empty in np.flatnonzero(counts.sum(axis=1) == 0):
        largest = counts.sum(axis=1).argmax()
        label = counts[largest].argmax()
        counts[largest, label] -= 1
        counts[empty, label] += 1
    return counts


def _draw_test_rows(
    pools: list[Ints], mix: Floats, most: int, exact: bool, rng: np.random.Generator
) -> Ints:
    supply = np.array([len(pool) for pool in pools])
    if exact:
        quotas = _scaled_to_supply(mix[None], supply, most)[0]
    else:
        held = (mix + 1e-9) * (supply > 0)
        quotas = np.minimum(held / held.sum() * min(most, supply.sum()), supply)
    counts = largest_remainder(quotas, rng)
    if not counts.any():
        raise InputError("The test rows lack the classes that a site needs. Try --common-test.")
    drawn = [rng.choice(pool, n, replace=False) for pool, n in zip(pools, counts, strict=True)]
    return np.sort(np.concatenate(drawn))
