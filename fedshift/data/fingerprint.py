"""A digest of a site's rows as they were read, to notice that they changed.

It ignores where the files lie, and the order of their columns. Guesses at the rows can be tested
against it, so a real site never sends its own.
"""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from fedshift.data.pictures import Pictures
from fedshift.data.sites import Rows, Site
from fedshift.data.tables.columns import FeatureTable


def fingerprint(rows: Rows, pool: str | None = None) -> str:
    """All of their pool counts. `pool` is its digest, if that is known."""
    times = () if rows.times is None else (rows.times,)
    pool = pool or _digest(_contents(rows))
    return _digest([pool, rows.classes, rows.picked, rows.labels, *times])


def fingerprints(sites: Iterable[Site]) -> dict[str, str]:
    """By name. What many nodes share is read once."""
    pools: dict[int, str] = {}

    @cache
    def of_rows(rows: Rows) -> str:
        if id(rows.pool) not in pools:
            pools[id(rows.pool)] = _digest(_contents(rows))
        return fingerprint(rows, pools[id(rows.pool)])

    return {site.name: _digest([of_rows(site.train), of_rows(site.test)]) for site in sites}


def _contents(rows: Rows) -> Iterator[object]:
    if isinstance(rows.pool, Pictures):
        yield b"".join(image.digest for image in rows.pool.facts())
        return
    if not isinstance(rows.pool, FeatureTable):
        yield rows.pool
        return
    for name, column in sorted(rows.pool.columns.items()):
        yield name
        yield from (part for field, part in vars(column).items() if field != "name")


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()[:16]
