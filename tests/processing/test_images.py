"""Files and arrays as people have them, against pixels worked out by hand."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from paddle_infer import RequestError
from paddle_infer.jobs.inputs.image_files import find_images
from paddle_infer.processing.images import IMAGE_SUFFIXES, MAX_PIXELS, load_image
from tests.support.image_files import saved

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
GREY_AS_RGB = np.stack([GREY] * 3, -1)


def assert_loads(source, expected, within=0):
    image = load_image(source)
    assert (image.mode, np.shape(image)) == ("RGB", np.shape(expected))
    assert np.abs(np.asarray(image, float) - expected).max() <= within
    np.testing.assert_array_equal(load_image(image), image)


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "фото 猫.PNG"
    path.write_bytes(saved(PIXELS))
    for source in (path, str(path), saved(PIXELS), bytearray(saved(PIXELS)), Image.fromarray(PIXELS), PIXELS):
        assert_loads(source, PIXELS)
    with Image.open(path) as unread:
        assert_loads(unread, PIXELS)


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_every_listed_suffix_is_readable(tmp_path, suffix):
    Image.new("RGB", (16, 8), (200, 100, 50)).save(tmp_path / f"a{suffix}")
    assert_loads(tmp_path / f"a{suffix}", np.full((8, 16, 3), (200, 100, 50)), within=3)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.asarray(Image.open(io.BytesIO(saved(PIXELS, format, lossless=True))))
    swapped = stored.transpose(1, 0, 2)
    upright = {2: stored[:, ::-1], 3: stored[::-1, ::-1], 4: stored[::-1], 5: swapped}
    upright |= {6: swapped[:, ::-1], 7: swapped[::-1, ::-1], 8: swapped[::-1]}
    content = saved(PIXELS, format, lossless=True, exif=exif)
    opened = Image.open(io.BytesIO(content))
    for source in (content, opened, opened):
        assert_loads(source, upright.get(orientation, stored))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x05\0cut"])
def test_damaged_exif_does_not_cost_the_photo(exif):
    assert_loads(saved(PIXELS, exif=exif), PIXELS)


def test_grey_bilevel_palette_and_cmyk():
    assert_loads(saved(GREY), GREY_AS_RGB)
    assert_loads(saved(GREY > 127), (GREY_AS_RGB > 127) * 255)
    indexed, palette = Image.fromarray(GREY % 9), PIXELS[0]
    indexed.putpalette(palette.tobytes())
    assert_loads(saved(indexed), palette[GREY % 9])
    assert_loads(saved(Image.new("CMYK", (8, 8), (255, 0, 55, 0)), "JPEG"), np.full((8, 8, 3), (0, 255, 200)), within=2)


def test_transparency_goes_on_white():
    alpha = PIXELS[::-1, :, 1:2]
    for colours, rgb in ((PIXELS, PIXELS), (GREY, GREY_AS_RGB)):
        layers = np.dstack([colours, alpha])
        for source in (layers, saved(layers), saved(layers, "WEBP", lossless=True)):
            assert_loads(source, rgb * (alpha / 255) + (255 - alpha), within=0.51)
    indexed, palette = Image.fromarray(GREY % 9), PIXELS[0]
    indexed.putpalette(palette.tobytes())
    for format in ("PNG", "GIF"):
        assert_loads(saved(indexed, format, transparency=4), np.where(GREY_AS_RGB % 9 == 4, 255, palette[GREY % 9]))
    key = int(GREY[0, 0])
    for content in (saved(GREY, transparency=key), saved(GREY.astype(np.uint16) * 257, transparency=key * 257)):
        assert_loads(content, np.where(np.equal(GREY_AS_RGB, key), 255, GREY_AS_RGB))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled(format):
    assert_loads(saved(GREY.astype(np.uint16) * 257, format), GREY_AS_RGB)
    assert_loads(saved(GREY.astype(np.uint16), format), GREY_AS_RGB / 257, within=0.5)  # A dark one stays dark.


def test_arrays_of_any_type_and_layout():
    deep = PIXELS.astype(np.uint16) * 257
    for values in (deep, deep.astype(">u2"), PIXELS / 255, PIXELS * 1.0, PIXELS.astype(int), PIXELS.transpose(2, 0, 1)):
        assert_loads(values, PIXELS)
    for source in (GREY, GREY[..., None], GREY[None], saved((GREY / 255).astype(np.float32), "TIFF")):
        assert_loads(source, GREY_AS_RGB)
    assert_loads(np.array([[1.0000001, -1e-7]]), [[[255] * 3, [0] * 3]])


def test_highlights_above_one_do_not_make_an_image_black():
    values = (GREY / 200).astype(np.float32)
    for source in (values, saved(values, "TIFF"), saved(values, "PPM")):
        with pytest.raises(RequestError, match=r"mostly below 1\.0\. Clip"):
            load_image(source)
    assert_loads(np.where(GREY > 200, GREY, 1e-7), np.where(GREY_AS_RGB > 200, GREY_AS_RGB, 0))


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, saved(PIXELS))
    os.close(writer)
    with open(reader, "rb"):
        assert_loads(f"/dev/fd/{reader}", PIXELS)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG"])
def test_an_image_that_was_closed_unread_is_not_called_damaged(tmp_path, format):
    (tmp_path / "a").write_bytes(saved(PIXELS, format))
    with Image.open(tmp_path / "a") as image:
        pass
    with pytest.raises(RequestError, match="closed before"):
        load_image(image)


def test_the_search_for_files_accounts_for_each(tmp_path):
    names = ["a.jpx", "b.ORF", "c.ico", "d"]
    for name in names:
        (tmp_path / name).touch()
    found = find_images([str(tmp_path), str(tmp_path / "d")])
    assert list(found.paths.values()) == [str(tmp_path / name) for name in ("a.jpx", "b.ORF", "d")]
    assert found.skipped == [str(tmp_path / "c.ico")]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_is_its_first_frame(format):
    later = [Image.fromarray(255 - PIXELS)]
    assert_loads(saved(PIXELS, format, save_all=True, append_images=later, lossless=True), PIXELS)


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 100_000, 3), (3, 2, 3)])
def test_extreme_shapes(shape):
    pixels = np.resize(PIXELS, shape)
    assert_loads(saved(pixels), pixels)
    assert_loads(pixels, pixels)


def claiming(width, height):
    """A PNG whose header gives this size. Decoding it would fail, so a complaint of the size came first."""
    content = saved(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(10_000, 8_001), (10_000, 10_000), (50_000, 50_000), (1, 250_001)])
def test_too_large_an_image_is_refused_from_its_header(size):
    with pytest.raises(RequestError, match=f"too large.*{MAX_PIXELS:,} pixels"):
        load_image(claiming(*size))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not in a supported format"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not in a supported format"),
        (saved(PIXELS, "EPS"), "not in a supported format"),
        (saved(PIXELS)[:120], "cut off"),
        (saved(np.tile(PIXELS, (9, 9, 1)), "JPEG")[:-200], "cut off"),
        ("no such file.png", "no such file.png.*No such file"),
        (".", "Is a directory"),
        ("a\0.png", "cannot be read"),
        ("https://example.invalid/a.png", "URL"),
        (None, "not NoneType"),
        (np.zeros((0, 4, 3), np.uint8), "empty"),
        (np.zeros((2, 8, 8, 3), np.uint8), r"\[2, 8, 8, 3\]"),
        (np.array([["a"]]), "must hold numbers"),
        (np.full((2, 2), np.nan), "values from nan"),
        (PIXELS / 128 - 1, "values from -"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else type(value).__name__,
)
def test_what_is_no_image_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        load_image(source)
