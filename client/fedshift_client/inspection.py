"""How much a node tells of its data when it joins, and what it finds wrong with its own rows."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedshift.data import findings
from fedshift.data.agreement import schema_of
from fedshift.data.findings import Finding
from fedshift.data.sites import Rows, Site
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.tables.encoding import Telling, common_categories
from fedshift.errors import InputError
from fedshift.shift.cautions import LONGEST_MESSAGE, Caution
from fedshift_client.node import Node


def telling(node: Node) -> Telling:
    """Where no one sees a single site's sums, only their total needs enough rows."""
    in_total = bool(node.peers) and node.settings.thresholds == "total"
    rows = node.site.train
    told = Telling(fewest_numbers=1) if in_total or node.settings.secure else Telling()
    if not isinstance(rows.pool, FeatureTable):
        return told
    if node.site.real:
        told = replace(told, classes={rows.classes[label] for label in np.unique(rows.labels)})
    return replace(told, common=_common(tuple(node.peers))) if in_total else told


def data_cautions(node: Node, in_full: bool) -> list[Caution]:
    """In full they quote cells and counts, which must not leave a real site."""
    site, schema, peers = node.site, node.schema, node.peers or [node.site]
    first = site is peers[0]
    shared_files = len(peers) > 1 and peers[0].train.pool is peers[1].train.pool
    found: list[tuple[str | None, Finding]] = []
    if first or not shared_files:
        where = None if shared_files else node.name
        found += [(where, each) for each in findings.in_files(site.train, site.test)]
    if site.real or not shared_files:
        own = [
            *findings.in_training_rows(site.train, node.part().training, schema),
            *findings.in_new_rows(site.test, schema, site.train),
        ]
        found += [(node.name, each) for each in own]
    elif first:  # Nodes that were dealt their rows differ by design, so all rows are judged as one.
        train = _joined([peer.train for peer in peers])
        test = _joined([peer.test for peer in peers])
        if test.pool is not train.pool:  # with those that no node could be dealt
            test = replace(test, picked=np.arange(len(test.pool_labels)))
        whole = [
            *findings.in_training_rows(train, train.nothing(), schema),
            *findings.in_new_rows(test, schema, train),
        ]
        found += [(None, each) for each in whole]
    return [
        Caution(code=each.code, site=where, message=_text(each, in_full)[:LONGEST_MESSAGE])
        for where, each in found
    ]


def on_its_own(site: Site) -> list[Finding]:
    """What a site finds in its table before it joins, against an encoding of its own rows."""
    if not isinstance(site.train.pool, FeatureTable):
        return []
    try:
        schema = schema_of(site)
    except InputError:  # Too few rows or classes are no fault in a federation.
        return []
    return [
        *findings.in_training_rows(site.train, site.train, schema),
        *findings.in_new_rows(site.test, schema, site.train),
    ]


def _text(finding: Finding, in_full: bool) -> str:
    if in_full or not finding.detail:
        return str(finding)
    return f"{finding.message} The site's own log says more."


def _joined(parts: list[Rows]) -> Rows:
    used = np.zeros(len(parts[0].pool_labels), bool)
    for rows in parts:
        used[rows.picked] = True
    return replace(parts[0], picked=np.flatnonzero(used))


@lru_cache(maxsize=1)
def _common(sites: tuple[Site, ...]) -> dict[str, set[str]]:
    pools = [(site.train.pool, site.train.picked) for site in sites if len(site.train)]
    return common_categories((pool, rows) for pool, rows in pools if isinstance(pool, FeatureTable))
