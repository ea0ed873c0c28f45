"""Unusual files, written from known samples, against the picture that each format's standard makes of them."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, TiffImagePlugin

from paddle_infer import RequestError
from paddle_infer.processing.images import image_size, load_image
from tests.support.image_files import bmp, jpeg2000, png, saved, tiff, tiff_pages

LAYOUTS = [
    dict(zip(("order", "deflate", "planar", "tiled"), values, strict=True))
    for values in itertools.product("<>", *[(False, True)] * 3)
]
ORIENTATION, COLOUR_MAP, EXTRA_SAMPLES, SUBFILE_TYPE = 274, 320, 338, 254


def noise(bits, channels=1, seed=0):
    """With a white pixel and a black one."""
    samples = np.random.default_rng(seed).integers(2**bits, size=(6, 9, channels))
    samples[0, 0], samples[0, 1] = 2**bits - 1, 0
    return samples.astype(np.uint8 if bits <= 8 else np.uint16)


GREY, RGB = noise(8), noise(8, 3)


def upright(stored, orientation):
    swapped = stored.swapaxes(0, 1)
    flipped = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    return [*flipped, swapped, swapped[:, ::-1], swapped[::-1, ::-1], swapped[::-1]][orientation - 1]


def assert_shows(source, expected, within=0.51):
    picture, expected = np.asarray(load_image(source), float), np.atleast_3d(expected)
    assert picture.shape == (*expected.shape[:2], 3)
    assert np.abs(picture - expected).max() <= within


@pytest.fixture
def check(tmp_path):
    """Checks a file as bytes, as a path, and as a PIL image before and after loading."""

    def check(content, expected, within=0.51, loaded="right"):
        path = tmp_path / "image"
        path.write_bytes(content)
        assert_shows(content, expected, within)
        assert_shows(path, expected, within)
        assert not TiffImagePlugin.READ_LIBTIFF
        try:
            image, twin = Image.open(path), Image.open(path)
        except OSError:
            assert loaded != "right"
            return
        with image, twin:
            assert_shows(image, expected, within)
            try:
                twin.load()
            except (OSError, ValueError):
                assert loaded != "right"
                return
            try:
                if loaded != "as Pillow shows it":
                    assert_shows(twin, expected, within)
            except RequestError as error:
                assert loaded == "right or refused" and "Give the file's path" in str(error)
            with Image.open(path) as untouched:
                assert image.tobytes() == twin.tobytes() == untouched.tobytes()
                assert image.info == twin.info == untouched.info

    return check


def assert_refused(content, message):
    with pytest.raises(RequestError, match=message) as caught:
        load_image(content)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16])
@pytest.mark.parametrize("white_is_zero", [False, True])
def test_tiff_grey(check, bits, white_is_zero):
    samples = noise(bits)
    grey = samples / (2**bits - 1) * 255
    for layout in LAYOUTS:
        content, is_big = tiff(samples, bits, int(not white_is_zero), **layout), layout["order"] == ">"
        if (bits == 12 and (white_is_zero or is_big)) or (bits == 16 and white_is_zero and is_big):
            assert_refused(content, f"TIFF that is not supported.*{bits}-bit")
        else:
            loaded = "right or refused" if layout["planar"] else "right"
            check(content, 255 - grey if white_is_zero else grey, loaded=loaded)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_tiff_signed_and_float(check, layout):
    fractions = (GREY / 255).astype(np.float32)
    for samples, photometric, expected in [
        (fractions, 1, GREY),
        (fractions, 0, 255 - GREY),
        ((GREY // 2).astype(np.int8), 1, GREY // 2),
        (GREY.astype(np.int16) * 128, 1, GREY / 257 * 128),
        (GREY.astype(np.int32) * 257, 1, GREY),
    ]:
        check(tiff(samples, samples.itemsize * 8, photometric, **layout), expected, loaded="right or refused")
    assert_refused(tiff(GREY.view(np.int8), 8, 1, **layout), "values from -")


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_tiff_colour_and_extra_samples(check, bits, layout):
    samples = noise(bits, 4)
    colour, fourth = np.split(samples / (2**bits - 1), [3], axis=2)
    premultiplied = np.rint(np.dstack([colour * fourth, fourth]) * (2**bits - 1)).astype(samples.dtype)
    for stored, photometric, tags, expected in [
        (samples[..., :3], 2, {}, colour),
        (samples, 5, {}, (1 - colour) * (1 - fourth)),
        (samples, 2, {EXTRA_SAMPLES: 0}, colour),
        (premultiplied, 2, {EXTRA_SAMPLES: 1}, colour * fourth + 1 - fourth),
        (samples, 2, {EXTRA_SAMPLES: 2}, colour * fourth + 1 - fourth),
    ]:
        # Pillow cuts colour and alpha down to 8 bits, each by up to a level, before they are mixed and rounded.
        loaded = "right or refused" if layout["planar"] else "right"
        check(tiff(stored, bits, photometric, tags, **layout), expected * 255, within=2.5, loaded=loaded)


def test_premultiplied_grey():
    assert_shows(Image.new("La", (2, 1), (100, 128)), [[227, 227]])


def test_tiff_subsampled_ycbcr(check):
    luma = GREY[:, :8, 0]
    blocks = np.dstack([luma.reshape(3, 2, 4, 2).swapaxes(1, 2).reshape(3, 4, 4), np.full((3, 4, 2), 128, np.uint8)])
    tags = {256: 8, 257: 6, 278: 6, 530: [2, 2]}
    check(tiff(blocks.reshape(3, 8, 3), 8, 6, tags) + bytes(200), luma, loaded="right or refused")


@pytest.mark.parametrize("scale", [1, 257])
@pytest.mark.parametrize("bits", [1, 4, 8])
def test_tiff_palette_of_8_or_16_bits(check, bits, scale):
    palette = np.random.default_rng(0).integers(256, size=(2**bits, 3))
    check(tiff(noise(bits), bits, 3, {COLOUR_MAP: palette.T.ravel() * scale}), palette[noise(bits)[..., 0]])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("deflate", [False, True])
def test_tiff_orientation(check, orientation, deflate):
    opaque = np.dstack([RGB, np.full_like(GREY, 255)])
    for samples, photometric, tags, expected in [
        (GREY, 1, {}, GREY),
        (GREY[:, :6], 1, {}, GREY[:, :6]),
        (GREY.astype(np.uint16) * 257, 0, {}, 255 - GREY),
        (GREY, 3, {COLOUR_MAP: np.tile(np.arange(256)[::-1] * 257, 3)}, 255 - GREY),
        (RGB, 2, {}, RGB),
        (opaque, 2, {EXTRA_SAMPLES: 2}, RGB),
        (255 - opaque, 5, {}, RGB),
    ]:
        content = tiff(samples, samples.itemsize * 8, photometric, tags | {ORIENTATION: orientation}, deflate=deflate)
        check(content, upright(expected, orientation))


def test_tiff_xmp_stored_as_text():
    assert_shows(tiff(RGB, 8, 2, {700: '<x tiff:Orientation="3"/>'}), upright(RGB, 3))


def test_edits_to_a_pil_image_are_kept_or_refused(tmp_path):
    path = tmp_path / "scan.tif"
    for orientation in (3, 6):
        path.write_bytes(tiff(GREY, 8, 1, {ORIENTATION: orientation}))
        with Image.open(path) as image:
            ImageDraw.Draw(image).point((2, 2), 7)
            if orientation == 3 or image.size == (6, 9):  # A later Pillow may read it rightly.
                assert load_image(image).getpixel((2, 2)) == (7, 7, 7)
            else:
                assert_refused(image, "misread")


def test_tiff_preview_gives_way_to_the_full_page(check, tmp_path):
    preview, full = (RGB[:2, :3], 8, 2, {SUBFILE_TYPE: 1}), (GREY, 8, 1, {})
    check(tiff_pages([preview, preview, full]), GREY, loaded="right or refused")
    assert image_size(tiff_pages([preview, full])) == (9, 6)
    check(tiff_pages([preview]), RGB[:2, :3])
    check(tiff_pages([full, preview], nested=True), GREY)
    (tmp_path / "pages").write_bytes(tiff_pages([full, (noise(12), 12, 1, {})]))
    with Image.open(tmp_path / "pages") as image:
        image.seek(1)
        assert_shows(image, noise(12) / 4095 * 255)
        assert image.tell() == 1


def test_camera_raw_is_refused(tmp_path):
    preview, sensor = (RGB[:2, :3], 8, 2, {SUBFILE_TYPE: 1}), (noise(16), 16, 32803, {})
    files = [
        tiff_pages([preview, sensor], nested=True),
        tiff_pages([preview, sensor], nested=True, order=">"),
        tiff_pages([(RGB, 8, 2, {}), sensor], nested=True),
        tiff_pages([preview, sensor]),
        tiff_pages([preview, (GREY, 8, 1, {})], nested=True),
        tiff(RGB, 8, 2, {50706: [1, 4]}),
        tiff(RGB, 8, 2, mark=b"CR\2\0\0\0\0\0"),
    ]
    for content in [*files, tiff(*sensor)]:
        assert_refused(content, "camera raw")
    for index, content in enumerate(files):
        (tmp_path / "raw").write_bytes(content)
        with Image.open(tmp_path / "raw") as image:
            assert_refused(image, "camera raw")
            if index not in (2, 6):  # Only the file tells these from a plain TIFF.
                image.load()
                assert_refused(image, "camera raw")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(noise(10), 10, 1), "grey, 1 x 10-bit"),
        (tiff(noise(14, 3), 14, 2), "RGB, 3 x 14-bit"),
        (tiff(GREY / 255, 64, 1), "64-bit float"),
        (tiff(np.full((1, 1), 2**32 - 1, np.uint32), 32, 1), r"to 4\.29"),
        (tiff(noise(8, 4), 8, 5, {332: 2}), "inks"),
        (tiff(noise(8, 2), 8, 1, {EXTRA_SAMPLES: 2}, planar=True, deflate=True), "separate planes"),
        (tiff(noise(8, 4), 8, 2, planar=True, deflate=True), "separate planes"),
        (tiff(RGB, 8, 8, planar=True), "Lab.*separate planes"),
        (tiff(RGB, 8, 2, {259: 34712}), "compression 34712"),
        (b"MM\0+\0\x08\0\0" + bytes(16), "big-endian BigTIFF"),
        (saved(RGB, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit"),
        (bmp(noise(16)[..., 0], 16, masks=(0xF00, 0xF0, 0xF, 0)), "bitfields"),
        (jpeg2000(noise(2), 2, RGB[0, :4]), "2-bit indices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_that_cannot_be_read_is_named(content, message):
    assert_refused(content, message)


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_png_colour_key(check, bits, channels):
    samples = noise(bits, channels)
    for key in (samples[0, 1], samples[3, 3]):
        content = png(samples, bits, channels - 1, [(b"tRNS", key.astype(">u2").tobytes())])
        is_key = (samples == key).all(axis=2, keepdims=True)
        check(content, np.where(is_key, 255, samples / (2**bits - 1) * 255), within=1)


def test_png_colour_key_is_compared_in_all_16_bits():
    samples = np.array([[[0x4001] * 3, [0x4001, 0x4002, 0x4001], [0x0101] * 3]], np.uint16)
    assert_shows(png(samples, 16, 2, [(b"tRNS", b"\x40\1" * 3)]), [[255, 64, 1]])


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_png_palette_alpha(check, bits):
    palette = np.random.default_rng(0).integers(256, size=(2**bits, 4), dtype=np.uint8)
    chunks = [(b"PLTE", palette[:, :3].tobytes()), (b"tRNS", palette[:, 3].tobytes())]
    colour, alpha = np.split(palette[noise(bits)[..., 0]], [3], axis=2)
    check(png(noise(bits), bits, 3, chunks), colour * (alpha / 255) + (255 - alpha))


@pytest.mark.parametrize("place", ["before", "after"])
def test_png_metadata_does_not_cost_the_picture(place):
    large = zlib.compress(bytes(1_500_000))
    turn = (b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>')
    for chunk in [
        (b"iCCP", b"printer\0\0" + large),
        (b"zTXt", b"workflow\0\0" + large),
        (b"iTXt", b"Comment\0\1\0\0\0" + large),
        (b"tEXt", b"transparency\0none"),
        (b"pHYs", b"short"),
    ]:
        content = png(RGB, 8, 2, **{place: [chunk, turn]})
        assert_shows(content, upright(RGB, 6))
        assert image_size(content) == (9, 6)
    assert_refused(png(RGB, 8, 2, **{place: [(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + large)]}), "more metadata")


@pytest.mark.parametrize("bits", [1, 4, 8])
def test_bmp_of_two_colours(check, bits):
    samples = noise(1)[..., 0]
    check(bmp(samples, bits, [(0, 0, 0), (255, 255, 255)]), samples * 255, loaded="as Pillow shows it")


def test_bmp_alpha(check):
    masks = (0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    for alpha, expected in [(GREY * 0, RGB), (GREY, RGB * (GREY / 255) + (255 - GREY))]:
        check(bmp(np.dstack([RGB, alpha]).view("<u4")[..., 0], 32, masks=masks), expected)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 10, 12, 16])
@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg2000_and_pnm_depths(check, bits, channels):
    samples, white = noise(bits, channels), 2**bits - 1
    content = jpeg2000(samples, bits)
    check(content, samples / white * 255, within=1.5, loaded="as Pillow shows it")  # It divides by 2 ** bits.
    if channels == 3:
        opaque = jpeg2000(np.dstack([samples, np.full_like(samples[..., :1], white)]), bits)
        assert_shows(opaque, samples / white * 255, within=1.5)
    header = b"P%d 9 6 %d\n" % (5 if channels == 1 else 6, white)
    check(header + samples.astype("u1" if bits <= 8 else ">u2").tobytes(), samples / white * 255)


def test_jpeg2000_palette_with_a_colour_twice():
    palette = RGB[1, [0, 0, 1, 2]]
    assert_shows(jpeg2000(noise(2), 8, palette), palette[noise(2)[..., 0]])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [
            tiff(noise(16, 3), 16, 2, planar=True),
            png(noise(16, 3), 16, 2, [(b"tRNS", bytes(6))]),
            jpeg2000(noise(12, 3), 12),
        ]
    ),
    st.floats(0, 1),
)
def test_a_file_that_is_cut_off_is_refused_or_whole(content, share):
    try:
        picture = load_image(content[: int(len(content) * share)])
    except RequestError:
        return
    np.testing.assert_array_equal(picture, load_image(content))
