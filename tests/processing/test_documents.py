"""The pages of PDFs and TIFFs, and HEIC, against the pixels that were put in."""

import io
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from paddle_infer import RequestError
from paddle_infer.jobs.inputs.image_files import for_sending, read_ahead
from paddle_infer.jobs.inputs.pages import PageLister, PageRanges
from paddle_infer.processing.image_formats import pdf
from paddle_infer.processing.images import image_size, load_image, upright_size
from tests.support.image_files import saved, tiff_pages
from tests.support.pdf_files import encrypted, pdf_of, picture, picture_page, scanned_pdf, stream

SCANS = [np.random.default_rng(n).integers(256, size=(6 + n, 11 - n, 3), dtype=np.uint8) for n in range(3)]
BOX = "/MediaBox [0 0 20 10]"
RED_PAGE = (BOX, "1 0 0 rg 0 0 20 10 re f")
RED = np.full((10, 20, 3), (255, 0, 0))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="a.pdf", pages="all", dpi=72):
    """Each row's pixels or its error, which must be the same for a worker on another machine."""
    Path(name).write_bytes(content)
    listed = PageLister(PageRanges.parse(pages)).pages(name)
    here, there = (
        [str(each) if isinstance(each, RequestError) else np.asarray(each) for _, each in read_ahead(files, dpi)]
        for files in (listed, (for_sending(page, dpi) for page in listed))
    )
    np.testing.assert_equal(here, there)
    return here


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.pdf", scanned_pdf(SCANS)),
        ("猫 \udcff", scanned_pdf(SCANS)),
        ("mailed.PDF", b"Content-Type: application/pdf\r\n\r\n" + scanned_pdf(SCANS) + bytes(5000)),
        ("wrong-offset.pdf", re.sub(rb"startxref\n\d+", b"startxref\n7", scanned_pdf(SCANS))),
        ("no-printing.pdf", encrypted(scanned_pdf(SCANS), "")),
    ],
    ids=["plain", "odd name", "padded", "wrong offset", "owner's password"],
)
def test_a_pdf_has_its_scans_pixels(name, content):
    np.testing.assert_equal(read(content, name), SCANS)


def test_a_page_is_as_a_viewer_shows_it():
    np.testing.assert_equal(read(scanned_pdf(SCANS[:1], "/Rotate 90")), [np.rot90(SCANS[0], -1)])
    np.testing.assert_equal(read(scanned_pdf(SCANS[:1], "/CropBox [2 0 7 4]")), [SCANS[0][2:, 2:7]])
    np.testing.assert_equal(read(pdf_of([(BOX, "")]), dpi=144), [np.full((20, 40, 3), 255)])


def test_annotations_and_filled_forms_are_drawn():
    look = stream(RED_PAGE[1].encode(), "/Subtype /Form /BBox [0 0 20 10]")
    stamp = "<< /Subtype /Stamp /Rect [0 0 20 10] /AP << /N 3 0 R >> >>"
    np.testing.assert_equal(read(pdf_of([(f"{BOX} /Annots [4 0 R]", "")], [look, stamp])), [RED])
    field = "<< /Subtype /Widget /FT /Tx /T (name) /V (WWW) /DA (/Helv 30 Tf 0 g) /Rect [0 0 99 40] /F 4 >>"
    page = ("/MediaBox [0 0 99 40] /Annots [3 0 R]", "")
    [filled] = read(pdf_of([page], [field], "/AcroForm << /Fields [3 0 R] /NeedAppearances true >>"))
    assert (filled < 64).mean() > 0.05
    [empty] = read(pdf_of([page], [field.replace("WWW", "")], "/AcroForm << /Fields [3 0 R] /NeedAppearances true >>"))
    assert (empty == 255).all()


def test_a_file_that_cannot_be_opened_is_one_error():
    whole = scanned_pdf(SCANS)
    assert read(encrypted(whole, "secret")) == [
        "The PDF 'a.pdf' is encrypted, and needs a password. Save a copy without one, as with `qpdf --decrypt`."
    ]
    unfinished_update = whole + b"3 0 obj\n<< /Length 99 >>\nstream\n"
    for content in (b"", b"<html>Not found</html>", whole[:300], whole[:-100], unfinished_update, pdf_of([])):
        [error] = read(content)
        assert error.startswith("The PDF 'a.pdf' is cut off or damaged")
    [error] = read(pdf_of([RED_PAGE], count=500_000))
    assert "500,000 pages" in error and "--pages 1-10000" in error
    np.testing.assert_equal(read(pdf_of([RED_PAGE], count=500_000), pages="1"), [RED])


def test_a_bad_page_costs_only_its_row():
    poster = ("/MediaBox [0 0 14400 14400]", "")
    file = pdf_of([poster, RED_PAGE, picture_page(20, 10)], [picture(20_000, 20_000, b"")], count=4)
    large, red, with_large_picture, absent = read(file)
    assert large.startswith("Page 1 of 'a.pdf' is too large at 72 dpi (14400 x 14400)") and "--dpi 44 " in large
    np.testing.assert_equal(red, RED)
    assert with_large_picture.startswith("Page 3 of 'a.pdf' holds a picture of 20000 x 20000")
    assert absent.startswith("Page 4 of 'a.pdf' is cut off or damaged")


def test_a_page_that_draws_for_too_long_is_stopped(monkeypatch):
    monkeypatch.setitem(pdf.LIMITS, "cpu_seconds", 0.3)
    Path("a.pdf").write_bytes(pdf_of([("/MediaBox [0 0 3000 3000]", "0 0 m 3000 0 l 0 3000 l f " * 50_000), RED_PAGE]))
    with pytest.raises(RequestError, match=r"Page 1 of 'a.pdf' takes more than 0.3 seconds"):
        pdf.render_page("a.pdf", 1, 72)
    np.testing.assert_equal(np.asarray(pdf.render_page("a.pdf", 2, 72)), RED)


def test_a_page_that_unpacks_to_too_much_is_stopped(monkeypatch):
    monkeypatch.setattr(pdf, "_workers", pdf.WorkerPool(pdf._workers._script))  # A worker keeps its lowest limit.
    monkeypatch.setitem(pdf.LIMITS, "memory_bytes", 100 << 20)
    Path("a.pdf").write_bytes(pdf_of([(BOX, "0 0 1 1 re f " * 1_000_000), RED_PAGE]))
    with pytest.raises(RequestError, match=r"Page 1 of 'a.pdf' is damaged, or needs more than 100 MiB"):
        pdf.render_page("a.pdf", 1, 72)
    np.testing.assert_equal(np.asarray(pdf.render_page("a.pdf", 2, 72)), RED)


def test_content_outranks_the_name():
    np.testing.assert_equal(read(saved(SCANS[0])), SCANS[:1])
    with pytest.raises(RequestError, match="is a PDF, not an image"):
        load_image(scanned_pdf(SCANS))


def test_without_the_extra(monkeypatch):
    file = heic(SCANS[0])
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    for [error] in (read(scanned_pdf(SCANS)), read(file, "a.heic")):
        assert 'pip install "paddle-infer[documents]"' in error


@pytest.mark.parametrize("deflate", [False, True])
def test_a_tiffs_pages_leave_out_its_previews_and_masks(deflate):
    preview, mask = (SCANS[0][:2, :2], 8, 2, {254: 1}), (SCANS[0][..., 0] & 1, 1, 4, {254: 4})
    grey = SCANS[1][..., 0]
    pages = [preview, (SCANS[0], 8, 2, {}), mask, (grey, 8, 0, {254: 2}), preview, (SCANS[2], 8, 2, {274: 6})]
    expected = [SCANS[0], np.dstack([255 - grey] * 3), np.rot90(SCANS[2], -1)]
    np.testing.assert_equal(read(tiff_pages(pages, deflate=deflate), "a.tif"), expected)
    np.testing.assert_equal(np.asarray(load_image("a.tif")), SCANS[0])


def test_a_fax_has_its_pages():
    pages = [Image.fromarray(each[..., 0] > 127) for each in SCANS]
    pages[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:], compression="group4")
    np.testing.assert_equal(read(file.getvalue(), "fax", "2-"), [np.asarray(each.convert("RGB")) for each in pages[1:]])


def test_a_tiff_that_is_cut_off_or_loops():
    file = tiff_pages([(each, 8, 2, {}) for each in SCANS])
    link = len(file) - 4  # The first directory comes last.
    first, missing = read(file[:link] + struct.pack("<I", len(file) + 100), "a.tif")
    np.testing.assert_equal(first, SCANS[0])
    assert missing.startswith("Page 2 of 'a.tif' is cut off or damaged")
    np.testing.assert_equal(read(file[:link] + file[4:8], "a.tif"), SCANS[:1])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.none() | st.integers(0, 5)), min_size=1), st.integers(1, 12))
def test_ranges_choose_what_a_set_would(spans, count):
    text = ", ".join(
        f"{first}-" if more is None else f"{first}-{first + more}" if more else str(first) for first, more in spans
    )
    named = {page for first, more in spans for page in range(first, 99 if more is None else first + more + 1)}
    assert list(PageRanges.parse(text).within(count)) == sorted(page for page in named if page <= count)


@pytest.mark.parametrize("text", ["", "0", "3-1", "1-0", "-2", "1,,2", "one", "1.5", "9" * 5000])
def test_bad_ranges(text):
    with pytest.raises(RequestError, match="--pages must be"):
        PageRanges.parse(text)


def heic(pixels, mode="RGB", orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.save(file := io.BytesIO(), quality=-1, chroma=444, matrix_coefficients=0, exif=exif.tobytes())
    return file.getvalue()


def test_heic():
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    plain, turned = heic(pixels), heic(pixels, orientation=6)
    with_general_brand = plain[:8] + b"mif1" + plain[12:]
    for file, expected in [
        (plain, pixels),
        (with_general_brand, pixels),
        (turned, np.rot90(pixels, -1)),
        (heic(pixels.astype(np.uint16) * 257, "RGB;16"), pixels),
        (heic(np.dstack([pixels, np.zeros_like(pixels[..., 0])]), "RGBA"), np.full_like(pixels, 255)),
    ]:
        np.testing.assert_allclose(np.asarray(load_image(file), int), expected, atol=1)
        assert image_size(file) == upright_size(file) == expected.shape[1::-1]
    with pytest.raises(RequestError, match="cut off or damaged"):
        load_image(plain[: len(plain) // 2])
