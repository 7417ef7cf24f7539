"""Folders of images: CLASS/NAME.jpg, or NAME.jpg for an image without a label."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from fedshift.data.arrays.values import Arrays
from fedshift.data.classes import labelled_rows
from fedshift.data.encoders.cache import KEY_BYTES, Cache, digest, stamp
from fedshift.data.images import pixels
from fedshift.data.images.pictures import Facts, Pictures
from fedshift.data.images.windows import BYTES, Depths, Windows, conversion, own_window, summary
from fedshift.data.limits import check_size
from fedshift.data.modality import Shape
from fedshift.data.options import AS_GUESSED, Reading
from fedshift.data.schema.agreed import Schema
from fedshift.data.sites import Rows
from fedshift.errors import InputError
from fedshift.support.arrays import Features, Ints
from fedshift.support.spelling import is_hidden, natural_order

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm",
    ".ppm", ".pbm", ".pnm",
)  # fmt: skip
UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm")
LONGEST_SIDE_KEPT = 256
COMMON_SIDE = 64
IMAGES_THAT_SET_THE_SHAPE = 200


def list_images(folder: Path, reading: Reading = AS_GUESSED) -> Rows:
    """No file is opened yet."""
    names = sorted(_image_names(folder), key=natural_order)
    if not names:
        raise InputError(f"{folder} holds no images. Put them there as CLASS/NAME.jpg or .png.")
    parents = [name.partition("/")[0] if "/" in name else "" for name in names]
    spellings, codes = np.unique(parents, return_inverse=True)
    files = ImageFiles(np.array(names, object), str(folder))
    rows = labelled_rows(files, spellings.tolist(), codes, files.path, names.__getitem__, reading)
    # A file's name need not be valid Unicode, and an id must be.
    ids = np.array([name.encode(errors="replace").decode() for name in names], "T")
    return replace(rows, pool_ids=ids, id_name="file")


class ImageFiles(Pictures):
    """`images` are names. A file is read only when needed, so a folder may exceed memory."""

    takes_any_shape = True

    def where(self, row: int) -> str:
        return f"{self.path}/{self.images[row]}"

    def inputs(self, rows: Ints, schema: Schema) -> Features:
        if schema.encoder:
            return super().inputs(rows, schema)
        if schema.windows is None:  # a run of the first release
            read = self._decoded(rows.tolist(), schema.shape, pixels.read_as_released)
            return Arrays(read.values).inputs(np.arange(len(rows)), schema)
        return self.in_memory(schema.shape).inputs(rows, schema)

    def in_memory(self, shape: Shape = ()) -> "Images":
        rows = range(len(self.images))
        if len(shape) != 3:
            shape = usual_shape(
                map(self.where, rows[:: -(-len(rows) // IMAGES_THAT_SET_THE_SHAPE)])
            )
        return self._decoded(rows, shape, pixels.read_fitted)

    def image(self, row: int, windows: Windows) -> Image:
        [facts] = self.facts(np.array([row]))
        if facts.depth != BYTES and (deep := pixels.read_deep(self.where(row))):
            return self._shown(row, deep[1], windows)
        return pixels.read_bytes(self.where(row), "RGB")

    def _examined(self, rows: Sequence[int]) -> Iterable[Facts]:
        """A file is read for these once, and again only if it changes."""
        paths, cache = list(map(self.where, rows)), Cache("images")
        try:
            stamps = list(map(stamp, paths))
            kept = cache.get(stamps)
            new = {s: _packed_facts(p) for s, p in zip(stamps, paths, strict=True) if s not in kept}
        except OSError as error:
            _unreadable(error)
        if new:
            cache.put(new)
        for packed in map((kept | new).__getitem__, stamps):
            yield Facts(packed[:KEY_BYTES], packed[KEY_BYTES], packed[KEY_BYTES + 1 :])

    def _decoded(self, rows: Sequence[int], shape: Shape, read: pixels.Reader) -> "Images":
        """As bytes, unless an image is deeper."""
        if shape[0] not in (1, 3):
            raise InputError(
                f"The run needs {shape[0]} channels, so give it .npz, not {self.path}."
            )

        def room_for(kind: type[np.generic]) -> NDArray[Any]:
            cure = "Make the images smaller, or use an --encoder, which reads a few at a time."
            check_size(len(rows) * prod(shape) * np.dtype(kind).itemsize, self.path, cure)
            return np.empty((len(rows), *shape), kind)

        pool, depths = room_for(np.uint8), np.zeros(len(rows), np.uint8)
        for at, row in enumerate(rows):
            depths[at], values = read(self.where(row), shape)
            if depths[at] != BYTES and pool.dtype == np.uint8:
                pool, earlier = room_for(np.float32), pool[:at]
                pool[:at] = earlier
            pool[at] = values
        return Images(pool, self.path, files=self, depths=depths)


@dataclass(frozen=True, eq=False, kw_only=True)
class Images(Arrays):
    """Image files in memory. They are read again if a run needs another shape."""

    files: ImageFiles
    depths: Depths
    takes_any_shape = True

    def where(self, row: int) -> str:
        return self.files.where(row)

    def inputs(self, rows: Ints, schema: Schema) -> Features:
        if len(schema.shape) == 3 and (schema.shape != self.row_shape or not schema.windows):
            return self.files.inputs(rows, schema)
        return super().inputs(rows, schema)

    def in_memory(self, shape: Shape = ()) -> "Images":
        return self if len(shape) != 3 or shape == self.row_shape else self.files.in_memory(shape)

    def _in_units(self, rows: Ints, schema: Schema) -> Features:
        values, depths, windows = super()._in_units(rows, schema), self.depths[rows], schema.windows
        assert windows is not None
        for depth in np.unique(depths).tolist():
            own = windows.of(depth) or own_window(depth, summary(self.values[self.depths == depth]))
            if own != windows.common:
                factor, offset = conversion(own, windows.common)
                values[depths == depth] = factor * values[depths == depth] + offset
        return values

    def depths_at(self, rows: Ints) -> Depths:
        return self.depths[rows]


def usual_shape(paths: Iterable[str]) -> tuple[int, int, int]:
    """Their own, if they all have one that is not too large."""
    shapes = set(map(pixels.own_shape, paths))
    (height, width), *others = {shape[1:] for shape in shapes}
    if others or max(width, height) > LONGEST_SIDE_KEPT:
        width = height = COMMON_SIDE
    return max(shapes)[0], height, width


def _packed_facts(path: str) -> bytes:
    if deep := pixels.read_deep(path):
        depth, values = deep[0], summary(deep[1][None, None]).tobytes()
    else:
        with pixels.opened(path):
            depth, values = BYTES, b""
    return digest(Path(path).read_bytes()) + bytes([depth]) + values


def _image_names(folder: Path) -> Iterator[str]:
    """Paths from `folder`. A class's folder may be a link, and may have folders of its own."""
    held = [entry for entry in folder.iterdir() if not is_hidden(entry.name)]
    yield from _images_among(folder, [entry.name for entry in held if not entry.is_dir()])
    for entry in filter(Path.is_dir, held):
        for parent, children, files in os.walk(entry, onerror=_unreadable):
            children[:] = [child for child in children if not is_hidden(child)]
            for child in (Path(parent, name) for name in children):
                if not child.resolve().is_relative_to(entry.resolve()):
                    raise InputError(f"{child} links out of its class's folder. Copy it there.")
            prefix = Path(parent).relative_to(folder).as_posix()
            yield from (f"{prefix}/{name}" for name in _images_among(Path(parent), files))


def _images_among(folder: Path, files: Sequence[str]) -> list[str]:
    """One that cannot be read would be missed in the shares, unless a copy lies beside it."""
    images = [name for name in files if name.lower().endswith(SUFFIXES) and not is_hidden(name)]
    stems = {name.rpartition(".")[0] for name in images}
    for name in (name for name in files if name.lower().endswith(UNREAD) and not is_hidden(name)):
        if not stems & {name, name.rpartition(".")[0]}:
            raise InputError(f"Cannot read {folder / name}. Save it as PNG or JPEG, or remove it.")
    return images


def _unreadable(error: OSError) -> NoReturn:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
