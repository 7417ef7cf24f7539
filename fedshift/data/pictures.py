"""Images that stay where they are until one is needed, so that a folder may exceed memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedshift.data.windows import (
    BYTES,
    EIGHT_BITS,
    FLOATS,
    Window,
    Windows,
    conversion,
    own_window,
    summary,
)
from fedshift.encoders.cache import KEY_BYTES, Cache, digest, stamp
from fedshift.errors import InputError
from fedshift.support.arrays import Floats, Ints

if TYPE_CHECKING:
    from PIL.Image import Image

ANY_SIZE = 3, 1, 1  # what a site gives as the shape of such images
FILES_AT_A_TIME = 2000


class Facts(NamedTuple):
    digest: bytes  # of the content
    depth: int
    summary: bytes = b""  # of a deep image's values, over all channels


@dataclass(frozen=True, eq=False)
class Pictures:
    """The files called `images` in `folder` or, without one, an array with channels first."""

    images: Sequence[str] | NDArray[Any]
    folder: Path | None = None
    _facts: dict[int, Facts] = field(default_factory=dict)
    _own_windows: dict[int, Window] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.images), *ANY_SIZE

    def path(self, row: int) -> str:
        return f"{self.folder}/{self.images[row]}"

    def facts(self, rows: Ints | None = None) -> list[Facts]:
        """A file is read for these once, and again only if it changes."""
        wanted = range(len(self.images)) if rows is None else rows.tolist()
        new = [row for row in wanted if row not in self._facts]
        for first in range(0, len(new), FILES_AT_A_TIME):
            some = new[first : first + FILES_AT_A_TIME]
            found = self._of_files(some) if self.folder else map(self._of_array, some)
            self._facts.update(zip(some, found, strict=True))
        return [self._facts[row] for row in wanted]

    def keys(self, rows: Ints, windows: Windows) -> list[bytes]:
        """Equal keys stand for equal results of `image`."""
        return [
            digest(one.digest + repr(self._window(one, windows)).encode())
            if one.depth != BYTES
            else one.digest
            for one in self.facts(rows)
        ]

    def image(self, row: int, windows: Windows) -> "Image":
        """In 8-bit RGB, as encoders know images, and at its own size."""
        from PIL import Image

        from fedshift.data.pixels import read_bytes, read_deep

        [facts] = self.facts(np.array([row]))
        if isinstance(self.images, np.ndarray):
            values = self.images[row].transpose(1, 2, 0)
        elif facts.depth != BYTES and (deep := read_deep(self.path(row))):
            values = deep[1]
        else:
            return read_bytes(self.path(row), "RGB")
        factor, offset = conversion(self._window(facts, windows), EIGHT_BITS)
        levels = (factor * values.astype(float) + offset).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels).convert("RGB")

    def _window(self, image: Facts, windows: Windows) -> Window:
        if agreed := windows.of(depth := image.depth):
            return agreed
        if windows.by_image:
            return own_window(depth, summaries([image]))
        if depth not in self._own_windows:
            alike = [other for other in self.facts() if other.depth == depth]
            self._own_windows[depth] = own_window(depth, summaries(alike))
        return self._own_windows[depth]

    def _of_array(self, row: int) -> Facts:
        assert isinstance(self.images, np.ndarray)
        image = self.images[row]
        content = digest(f"{image.dtype}{image.shape}".encode() + image.tobytes())
        if image.dtype == np.uint8:
            return Facts(content, BYTES)
        return Facts(content, FLOATS, summary(image[None, None]).tobytes())

    def _of_files(self, rows: Sequence[int]) -> Iterator[Facts]:
        paths, cache = list(map(self.path, rows)), Cache("images")
        try:
            stamps = list(map(stamp, paths))
            kept = cache.get(stamps)
            new = {s: _examined(p) for s, p in zip(stamps, paths, strict=True) if s not in kept}
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if new:
            cache.put(new)
        for packed in map((kept | new).__getitem__, stamps):
            yield Facts(packed[:KEY_BYTES], packed[KEY_BYTES], packed[KEY_BYTES + 1 :])


def summaries(images: Sequence[Facts]) -> Floats:
    """Zeros for those of 8 bits."""
    packed = b"".join(image.summary or bytes(32) for image in images)
    return np.frombuffer(packed).reshape(-1, 4, 1).repeat(ANY_SIZE[0], axis=2)


def _examined(path: str) -> bytes:
    from fedshift.data.pixels import opened, read_deep

    if deep := read_deep(path):
        depth, values = deep[0], summary(deep[1][None, None]).tobytes()
    else:
        with opened(path):
            depth, values = BYTES, b""
    return digest(Path(path).read_bytes()) + bytes([depth]) + values
