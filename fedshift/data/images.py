"""Folders of images: CLASS/NAME.jpg, or NAME.jpg for an image without a label."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedshift.data.classes import read_classes
from fedshift.data.limits import MOST_BYTES
from fedshift.data.pictures import Pictures
from fedshift.data.pixels import own_shape, read_as_released, read_fitted
from fedshift.data.sites import Rows, Site, whole
from fedshift.data.windows import BYTES, Depths, Windows, conversion, own_window, summary
from fedshift.errors import InputError
from fedshift.support.arrays import Features
from fedshift.support.spelling import is_hidden, natural_order

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
LONGEST_SIDE_KEPT = 256
COMMON_SIDE = 64
IMAGES_THAT_SET_THE_SHAPE = 200

Shape = tuple[int, ...]


def list_images(folder: Path) -> Rows:
    """No file is opened yet."""
    names = sorted(_image_names(folder), key=natural_order)
    if not names:
        raise InputError(f"{folder} holds no images. Put them there as CLASS/NAME.jpg or .png.")
    parents = [name.partition("/")[0] if "/" in name else "" for name in names]
    spellings, codes = np.unique(parents, return_inverse=True)
    labels, classes = read_classes(spellings.tolist(), codes, str(folder), names.__getitem__)
    # A file's name need not be valid Unicode, and an id must be.
    ids = np.array([name.encode(errors="replace").decode() for name in names], "T")
    files = Pictures(names, folder)
    return replace(whole(files, labels, classes), pool_ids=ids, id_name="file", files=files)


def in_shape(rows: Rows, shape: Shape | None) -> Rows:
    """With the files in memory as (channels, height, width), by default in what suits them."""
    assert rows.files is not None
    decoded = isinstance(rows.pool, np.ndarray)
    if shape is None or len(shape) != 3:
        return rows if decoded else in_shape(rows, _shape_for(rows.files))
    if isinstance(rows.pool, np.ndarray) and rows.pool.shape[1:] == shape:
        return rows
    pool, depths = _decoded(rows.files, range(len(rows.pool_labels)), shape, read_fitted)
    return replace(rows, pool=pool, pool_depths=depths)


def in_memory(sites: Sequence[Site]) -> list[Site]:
    """Test images take the shape of the site's training images or, without any, of another's.

    Done before the run, since a worker on another machine could not read the files.
    """
    pools: dict[Pictures, Rows] = {}
    done: dict[Rows, Rows] = {}  # nodes that share their rows go on doing so

    def read(rows: Rows, like: object = None) -> Rows:
        if rows.files is not None and rows not in done:
            if rows.files not in pools:
                shape = like.shape[1:] if isinstance(like, np.ndarray) else None
                pools[rows.files] = in_shape(rows, shape)
            first = pools[rows.files]
            done[rows] = replace(rows, pool=first.pool, pool_depths=first.pool_depths)
        return done.get(rows, rows)

    trains = {site: read(site.train).pool for site in sites if len(site.train)}
    usual = next(iter(trains.values()), None)
    tests = [read(site.test, trains.get(site, usual)) for site in sites]
    return [replace(s, train=read(s.train), test=t) for s, t in zip(sites, tests, strict=True)]


def pixel_values(rows: Rows, shape: Shape, windows: Windows | None) -> Features:
    """Of the picked files, in the run's units. A run without `windows` is of the first release."""
    assert rows.files is not None
    if windows is None:
        return _decoded(rows.files, rows.picked.tolist(), shape, read_as_released)[0].astype("f")
    rows = in_shape(rows, shape)
    assert isinstance(rows.pool, np.ndarray) and rows.pool_depths is not None
    values: Features = rows.pool[rows.picked].astype(np.float32, copy=False)
    depths = rows.pool_depths[rows.picked]
    for depth in np.unique(depths).tolist():
        own = windows.of(depth) or own_window(depth, summary(rows.pool[rows.pool_depths == depth]))
        if own != windows.common:
            factor, offset = conversion(own, windows.common)
            values[depths == depth] = factor * values[depths == depth] + offset
    return values


def _decoded(
    files: Pictures,
    rows: Sequence[int],
    shape: Shape,
    read: Callable[[str, Shape], tuple[int, NDArray[Any]]],
) -> tuple[NDArray[Any], Depths]:
    """As bytes, unless an image is deeper."""
    if shape[0] not in (1, 3):
        raise InputError(f"The run needs {shape[0]} channels, so give it .npz, not {files.folder}.")

    def room_for(kind: type[np.generic]) -> NDArray[Any]:
        if len(rows) * np.prod(shape) * np.dtype(kind).itemsize > MOST_BYTES:
            raise InputError(
                f"The images in {files.folder} unpack to over the limit of {MOST_BYTES >> 30} GB. "
                "Make them smaller, or use an --encoder, which reads a few at a time."
            )
        return np.empty((len(rows), *shape), kind)

    pool, depths = room_for(np.uint8), np.zeros(len(rows), np.uint8)
    for at, row in enumerate(rows):
        depths[at], values = read(files.path(row), shape)
        if depths[at] != BYTES and pool.dtype == np.uint8:
            pool, earlier = room_for(np.float32), pool[:at]
            pool[:at] = earlier
        pool[at] = values
    return pool, depths


def _image_names(folder: Path) -> Iterator[str]:
    """Paths from `folder`. A class's folder may be a link, and may have folders of its own."""
    for entry in folder.iterdir():
        if is_hidden(entry.name):
            continue
        if _is_image(entry.name) and not entry.is_dir():
            yield entry.name
        for parent, children, files in os.walk(entry):
            children[:] = [child for child in children if not is_hidden(child)]
            prefix = Path(parent).relative_to(folder).as_posix()
            yield from (f"{prefix}/{name}" for name in files if _is_image(name))


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_hidden(name)


def _shape_for(files: Pictures) -> tuple[int, int, int]:
    count = len(files.images)
    return usual_shape(map(files.path, range(0, count, -(-count // IMAGES_THAT_SET_THE_SHAPE))))


def usual_shape(paths: Iterable[str]) -> tuple[int, int, int]:
    """Their own, if they all have one that is not too large."""
    shapes = set(map(own_shape, paths))
    (height, width), *others = {shape[1:] for shape in shapes}
    if others or max(width, height) > LONGEST_SIDE_KEPT:
        width = height = COMMON_SIDE
    return max(shapes)[0], height, width
