"""What makes the comparison on regions fair. Nothing here is timed, and no peer is installed."""

import io

import pytest
from PIL import Image
from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize

from tools.benchmark.contenders import LLAMACPP, TRANSFORMERS
from tools.benchmark.converters.random_paddleocr import MAX_PIXELS, MIN_PIXELS
from tools.benchmark.race import Entrant
from tools.benchmark.regions.table import ratio_cell
from tools.benchmark.regions.workloads import LARGE, READERS, SMALL


@pytest.mark.parametrize(("region", "pixels"), [(SMALL, MIN_PIXELS), (LARGE, MAX_PIXELS)])
def test_a_region_is_at_a_pixel_limit_and_each_of_its_files_is_new(region, pixels):
    files = [region.jpeg(), region.jpeg()]
    first, second = (Image.open(io.BytesIO(file)) for file in files)
    assert files[0] != files[1] and first.tobytes() == second.tobytes()
    assert first.width * first.height == pixels
    assert smart_resize(first.height, first.width, 28, MIN_PIXELS, MAX_PIXELS) == (first.height, first.width)


def test_a_ratio_is_to_the_peers_fastest_row_that_is_at_least_as_precise():
    speeds = {"Transformers float32": 3, "llama.cpp BF16": 2, "llama.cpp Q8_0": 12}
    speeds |= {"paddle-infer bfloat16": 6, "paddle-infer int8": 9}
    entrants = [Entrant(kind, each, [speeds.get(each.label, 1)]) for kind in READERS for each in READERS[kind]]
    ours = [each for each in entrants if each.contender.engine.is_ours]
    assert [ratio_cell(each, entrants, TRANSFORMERS, 3) for each in ours] == ["2.00 ✗", "3.00 ✓"]
    assert [ratio_cell(each, entrants, LLAMACPP, 1) for each in ours] == ["3.00 ✓", "0.75 ✗"]
    assert [ratio_cell(each, ours, LLAMACPP, 1) for each in ours] == ["", ""]
