"""Each form of the same pictures must give the model the inputs that 8-bit files give."""

import os
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fedshift.data.images.folder import list_images
from fedshift.data.inputs import encode
from fedshift.data.new_rows import read_new_rows
from fedshift.data.sources import load_site
from fedshift.errors import InputError
from tables import joined

NO_COLUMNS = {"label": None, "id": None}
RNG = np.random.default_rng(0)
# Site b is dark: by itself it would pass for one of fewer bits.
PIXELS = {"a": RNG.integers(256, size=(12, 6, 8)), "b": RNG.integers(50, size=(12, 6, 8))}


def png(kind, factor=1):
    return lambda path, x: path.write_bytes(
        imagecodecs.png_encode((x * factor).round().astype(kind))
    )


def tiff(kind, factor=1, offset=0, **how):
    def write(path, x):
        values = x * factor + offset
        values = values if np.dtype(kind).kind == "f" else np.round(values)
        tifffile.imwrite(path.with_suffix(".tif"), values.astype(kind), **how)

    return write


def netpbm(path, x):
    values = (x * 4095 / 255).round().astype(">u2")
    path.with_suffix(".pgm").write_bytes(b"P5\n# a note\n8 6\n4095\n" + values.tobytes())


def turned(kind, suffix):
    def write(path, x):
        exif = Image.Exif()
        exif[274] = 6
        Image.fromarray(np.rot90(x).astype(kind)).save(path.with_suffix(suffix), exif=exif)

    return write


def black_ink(path, x):
    Image.fromarray(np.dstack([0 * x, 255 - x]).astype(np.uint8)).save(path)


def white_ink(path, x):
    Image.fromarray(np.dstack([0 * x + 255, x]).astype(np.uint8)).save(path)


CLEAN = png("u1")
USUAL_RANGES = {
    "12 bits in a PNG": png("u2", 4095 / 255),
    "16 bits": png("u2", 257),
    "8 bits in 16": png("u2"),
    "10 bits in a TIFF": tiff(">u2", 1023 / 255, compression="lzw"),
    "12 bits in a PGM": netpbm,
    "fractions": tiff("f4", 1 / 255),
    "doubles": tiff("f8"),
    "white as zero": tiff("u2", -257, 65535, photometric="miniswhite"),
    "black ink": black_ink,
    "white ink": white_ink,
    "turned": turned("u1", ".png"),
    "turned TIFF": turned("u1", ".tif"),
    "turned and deep": turned("u2", ".png"),
    "turned deep TIFF": turned("u2", ".tif"),
}
OTHER_RANGES = {
    "signed": tiff("i2", 8, -1024),
    "signed bytes": tiff("i1", 1, -128),
    "offset": tiff("u2", 4, 32768),
    "32 bits": tiff("u4", 2**24),
    "tiny floats": tiff("f4", 1e-6),
    "kelvin": tiff("f4", 0.1, 290),
}


def written(root, a, b=None, colour=False):
    for (site, images), write in zip(PIXELS.items(), (a, b or a), strict=True):
        for at, x in enumerate(images):
            for folder in (root / site / "train" / str(at % 2), root / site / "test"):
                folder.mkdir(parents=True, exist_ok=True)
                write(folder / f"{at}.png", np.dstack([x, x // 2, x[::-1]]) if colour else x)
    return root


def inputs(root):
    sites, _, schema = joined(root, **NO_COLUMNS)
    return np.concatenate([encode(site.test, schema, "cpu") for site in sites])


def for_an_encoder(root):
    sites, _, schema = joined(root, encoder="any", **NO_COLUMNS)
    images = [site.test.pool.image(at, schema.windows) for site in sites for at in range(12)]
    return np.array(images, float)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return written(tmp_path_factory.mktemp("clean"), CLEAN)


@pytest.mark.parametrize("form", USUAL_RANGES)
def test_usual_ranges_equal_8_bits_alone_and_beside_them(tmp_path, clean, form):
    write = USUAL_RANGES[form]
    for root in (written(tmp_path / "both", write), written(tmp_path / "one", write, CLEAN)):
        np.testing.assert_allclose(inputs(root), inputs(clean), atol=0.003)
        np.testing.assert_array_equal(for_an_encoder(root), for_an_encoder(clean))


@pytest.mark.parametrize("form", OTHER_RANGES)
def test_other_ranges_keep_their_contrast_on_one_scale(tmp_path, clean, form):
    written(tmp_path, OTHER_RANGES[form])
    np.testing.assert_allclose(inputs(tmp_path), inputs(clean), atol=0.003)
    seen = for_an_encoder(tmp_path).ravel()
    assert np.corrcoef(seen, for_an_encoder(clean).ravel())[0, 1] > 0.999 and seen.std() > 30


@pytest.mark.parametrize(
    "write", [png("u2", 4095 / 255), tiff("f4", 1 / 255, photometric="rgb"), tiff("u2", 257)]
)
def test_colours_keep_their_bits(tmp_path, write):
    deep, plain = (written(tmp_path / n, w, colour=True) for n, w in (("d", write), ("p", CLEAN)))
    np.testing.assert_allclose(inputs(deep), inputs(plain), atol=0.003)
    np.testing.assert_array_equal(for_an_encoder(deep), for_an_encoder(plain))


def test_whole_numbers_and_fractions_meet(tmp_path, clean):
    written(tmp_path, USUAL_RANGES["12 bits in a PNG"], USUAL_RANGES["fractions"])
    np.testing.assert_allclose(inputs(tmp_path), inputs(clean), atol=0.003)


def test_new_rows_and_a_real_site_take_the_runs_scale(tmp_path, clean):
    schema = joined(written(tmp_path, png("u2", 4095 / 255)), **NO_COLUMNS)[2]
    for root in (tmp_path, clean):
        new, real = (
            read_new_rows(root / "b/test", schema),
            load_site(root / "b", "b"),
        )
        for rows in (new.rows, real.test):
            np.testing.assert_allclose(encode(rows, schema, "cpu"), inputs(clean)[12:], atol=0.003)
        assert not new.warnings
    of_8_bits = joined(clean, **NO_COLUMNS)[2]
    new = read_new_rows(tmp_path / "a/test", of_8_bits)
    np.testing.assert_allclose(encode(new.rows, of_8_bits, "cpu"), inputs(clean)[:12], atol=0.003)
    assert "no training image had" in new.warnings[0]


def read_images(folder, shape=None):
    rows = list_images(folder)
    return replace(rows, pool=rows.pool.in_memory(shape or ()))


def test_a_run_of_the_first_release_reads_as_it_did(tmp_path, clean):
    schema = joined(clean, **NO_COLUMNS)[2]
    old = schema.model_copy(update={"windows": None, "mean": [0], "scale": [1]})
    for name, write, expected in (("deep", png("u2", 16), PIXELS["a"] >> 4), ("ink", black_ink, 0)):
        folder = written(tmp_path / name, write) / "a/test"
        for rows in (read_new_rows(folder, old).rows, read_images(folder)):
            np.testing.assert_array_equal(encode(rows, old, "cpu")[:, 0], expected)


def test_odd_pixels_and_files(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[np.nan, 2], [3, np.inf]], "f4"))
    palette = Image.fromarray(np.array([[0, 1], [1, 1]], np.uint8), "P")
    palette.putpalette([0] * 6)
    palette.save(tmp_path / "b.png", transparency=1)
    pool = read_images(tmp_path, (1, 2, 2)).pool.values
    assert pool.reshape(2, 4).tolist() == [[2, 2, 3, 2], [0, 255, 255, 255]]
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-5])
    for read in (read_images, lambda folder: list_images(folder).pool.facts()):
        with pytest.raises(InputError, match=r"a\.tif: it is cut off"):
            read(tmp_path)


def test_no_image_is_left_out_in_silence(tmp_path, monkeypatch):
    folder = tmp_path / "test"
    (folder / "cat/2024").mkdir(parents=True)
    for name in ("cat/2024/a.jpg", "cat/b.jfif", "cat/b.heic", "cat/notes.txt", "cat/._c.heic"):
        (folder / name).touch()
    (folder / "cat/latest").symlink_to("2024")
    assert list_images(folder).pool_ids.tolist() == ["cat/2024/a.jpg", "cat/b.jfif"]
    for name in ("c.HEIC", "cat/2024/c.dcm"):
        (folder / name).touch()
        with pytest.raises(InputError, match=f"{name}. Save it as PNG"):
            list_images(folder)
        (folder / name).unlink()

    def locked(path):  # permissions do not bind root
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="cat: Permission denied"):
        patch.setattr("os.scandir", lambda p, f=os.scandir: locked(p) if "cat" in str(p) else f(p))
        list_images(folder)
    (folder / "cat/more").symlink_to(tmp_path)
    with pytest.raises(InputError, match="more links out of its class's folder"):
        list_images(folder)
