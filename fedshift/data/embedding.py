"""Rows of text or images as an encoder's features. Each is worked out once, and then cached."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedshift.data.pictures import Pictures
from fedshift.data.sites import Pool, Rows, Site
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.windows import Windows
from fedshift.encoders.cache import digest
from fedshift.encoders.encoder import Encoder, ready_network
from fedshift.encoders.tickets import issue
from fedshift.errors import InputError
from fedshift.support.arrays import Features
from fedshift.support.spelling import shown

AT_A_TIME = {"text": 256, "images": 32}  # what an interruption loses, and what memory must hold
BLANK = digest(b"")

Items = dict[bytes, Callable[[], Any]]  # by key, how to get each text or image


@dataclass(frozen=True)
class Embedding:
    encoder: Encoder
    text: str | None  # the column
    windows: Windows

    def features(self, rows: Rows, device: str = "auto") -> Features:
        """Each row's vector has mean 0 and variance 1, which takes no statistic of the data.

        A blank text gives zeros.
        """
        (keys, items), encoder = self._items([rows]), self.encoder
        kept = encoder.cache.get(list(items))
        if len(kept) < len(items):
            list(self.work([rows], device))
            kept = encoder.cache.get(list(items))
        kept[BLANK] = bytes(4 * encoder.width)
        joined = b"".join(map(kept.__getitem__, keys))
        vectors = np.frombuffer(joined, np.float32).reshape(len(keys), -1)
        vectors = vectors - vectors.mean(axis=1, keepdims=True)
        vectors /= np.sqrt(vectors.var(axis=1, keepdims=True) + 1e-12)
        return np.hstack([vectors, issue(keys, items)]) if encoder.tuned else vectors

    def work(
        self, parts: Sequence[Rows], device: str = "auto", threads: int = 0
    ) -> Iterator[float]:
        """Encode what the cache lacks. Gives the share that is done: at once, and as it grows."""
        items, encoder = self._items(parts)[1], self.encoder
        lacking = encoder.cache.lacking(list(items))
        waiting, size = [key for key in items if key in lacking], AT_A_TIME[encoder.takes]
        if self.text:
            waiting.sort(key=lambda key: len(items[key]()))
        lots = [waiting[first : first + size] for first in range(0, len(waiting), size)]
        random.SystemRandom().shuffle(lots)  # so that processes with the same rows share the work
        left = len(waiting)
        for lot in lots:
            yield 1 - left / len(items)
            left -= len(lot)
            lacking = encoder.cache.lacking(lot)
            if lot := [key for key in lot if key in lacking]:
                vectors = self._vectors([items[key]() for key in lot], device, threads)
                encoder.cache.put({k: v.tobytes() for k, v in zip(lot, vectors, strict=True)})
        yield 1.0

    def _vectors(self, items: list[Any], device: str, threads: int) -> Features:
        import torch

        from fedshift.models.flat import choose_device

        place = choose_device(device, threads or torch.get_num_threads())
        vectors = ready_network(self.encoder, place).vectors(items, place)
        if not np.isfinite(vectors).all():
            raise InputError(f"The encoder {self.encoder} gives numbers that are not finite.")
        return vectors

    def _items(self, parts: Sequence[Rows]) -> tuple[list[bytes], Items]:
        """A key for each row, and an item for each key but that of a blank."""
        keys, items = [], Items()
        for rows in filter(len, parts):
            if self.text:
                texts = _texts(rows, self.text)
                own = [digest(text.encode()) for text in texts]
                items.update(zip(own, (partial(str, text) for text in texts), strict=True))
            else:
                pool = pictures_of(rows.pool)
                own = pool.keys(rows.picked, self.windows)
                getters = (partial(pool.image, row, self.windows) for row in rows.picked.tolist())
                items.update(zip(own, getters, strict=True))
            keys += own
        items.pop(BLANK, None)
        return keys, items


def for_an_encoder(sites: Sequence[Site]) -> list[Site]:
    """Arrays of images become `Pictures`, which need no common shape. What is shared stays so."""
    parts = dict.fromkeys(rows for site in sites for rows in (site.train, site.test))
    arrays = {id(rows.pool): rows.pool for rows in parts if isinstance(rows.pool, np.ndarray)}
    pools = {name: pictures_of(array) for name, array in arrays.items() if array.ndim == 4}
    new = {rows: replace(rows, pool=pools.get(id(rows.pool), rows.pool)) for rows in parts}
    return [replace(site, train=new[site.train], test=new[site.test]) for site in sites]


def pictures_of(pool: Pool) -> Pictures:
    if isinstance(pool, Pictures):
        return pool
    if isinstance(pool, FeatureTable) or pool.ndim != 4 or pool.shape[1] not in (1, 3):
        raise InputError("An encoder takes grey or RGB images, and these rows are neither.")
    return Pictures(pool)


def _texts(rows: Rows, column: str) -> list[str]:
    texts = rows.pool.column(column).texts if isinstance(rows.pool, FeatureTable) else None
    if texts is None:
        raise InputError(f"The run encodes the column {shown(column)}. Name it with --text.")
    return list(texts[rows.picked].tolist())
