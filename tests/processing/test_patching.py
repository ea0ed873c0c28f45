"""PaddleOCR-VL's prompts and pixels, against Transformers' Pillow processor."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize as reference_resize

from paddle_infer import CheckpointError, Engine, Prompt, RequestError
from paddle_infer.engine.engine import core_of
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.image_prompts import load_image_processor
from paddle_infer.processing.images import load_image, upright_size
from paddle_infer.processing.patching import smart_resize
from paddle_infer.processing.prompt import PromptEncoder, TooLongError
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.paddleocr import (
    BOS,
    IMAGE_TEXT,
    IMAGE_TOKEN,
    MAX_PIXELS,
    MIN_PIXELS,
    TABLE_TOKENS,
    patch_grids,
    reference_inputs,
)

TOKEN = 28 * 28  # Pixels.
sizes = st.tuples(st.integers(2, 300), st.integers(2, 300))
texts = st.text("ab :\né", max_size=5)


def noise(width, height):
    return Image.fromarray(np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def core(tiny_paddleocr):
    return core_of(Engine.from_pretrained(tiny_paddleocr[0], backend="portable", cache_bytes=1 << 20))


@pytest.fixture
def folder(tiny_paddleocr, tmp_path):
    return shutil.copytree(tiny_paddleocr[0], tmp_path / "model")


def encoder_of(folder, card, **limits):
    tokenizer = load_tokenizer(folder)
    return PromptEncoder(card, tokenizer, load_image_processor(folder, card, tokenizer, **limits))


def write_settings(folder, values):
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(json.dumps(values))


def assert_same(encoded, inputs, model):
    ids, kinds = inputs["input_ids"], inputs["mm_token_type_ids"]
    assert encoded.token_ids == np.where(kinds == 1, -kinds.cumsum(1), ids)[0].tolist()
    positions, _ = model.model.get_rope_index(ids, kinds, image_grid_thw=inputs["image_grid_thw"])
    np.testing.assert_array_equal(encoded.inputs.rotary_positions, positions[:, 0].T.numpy().astype("i4"), strict=True)
    for image, expected in zip(encoded.images, patch_grids(inputs), strict=True):
        np.testing.assert_array_equal(image.decode(), expected, strict=True)


@settings(max_examples=500)
@given(
    st.tuples(*[st.integers(1, 60) | st.integers(1, 9000) | st.integers(1, 99).map(lambda n: 14 * n)] * 2),
    st.lists(st.integers(TOKEN, 4096 * TOKEN) | st.sampled_from([112_896, 1_003_520]), min_size=2, max_size=2),
)
@example((200, 1), [112_896, 1_003_520])
@example((201, 1), [112_896, 1_003_520])
def test_sizes_round_as_in_transformers(size, limits):
    try:
        expected = reference_resize(size[1], size[0], 28, *sorted(limits))[::-1]
    except ValueError:
        with pytest.raises(RequestError, match="too thin"):
            smart_resize(size, 28, *sorted(limits))
    else:
        assert smart_resize(size, 28, *sorted(limits)) == expected


@settings(max_examples=40)
@given(st.lists(st.tuples(texts, sizes), min_size=1, max_size=3), texts, st.integers(1, 9), st.integers(9, 40))
def test_every_form_of_prompt_matches_transformers(tiny_paddleocr, core, parts, end, least, most):
    _, model, processor = tiny_paddleocr
    images, text = [noise(*size) for _, size in parts], "".join(each + IMAGE_TEXT for each, _ in parts) + end
    limits = {"min_pixels": least * TOKEN, "max_pixels": most * TOKEN}
    inputs = reference_inputs(
        processor, text, images, size={"shortest_edge": least * TOKEN, "longest_edge": most * TOKEN}
    )
    for prompt in (
        Prompt(text, images=images),
        Prompt(text.replace(IMAGE_TEXT, "<image>"), images=list(map(saved, images))),
        Prompt(token_ids=inputs["input_ids"][0].tolist(), images=list(map(np.asarray, images))),
    ):
        assert_same(core.prompts.encode(replace(prompt, **limits)), inputs, model)


def test_unmarked_images_come_first_and_after_embeddings(tiny_paddleocr, core):
    _, model, processor = tiny_paddleocr
    images = [noise(90, 40), noise(30, 200)]
    inputs = reference_inputs(processor, IMAGE_TEXT * 2 + "ab", images)
    assert_same(plain := core.prompts.encode(Prompt("ab", images=images)), inputs, model)
    assert_same(core.prompts.encode(Prompt(token_ids=plain.token_ids[-2:], images=images)), inputs, model)
    led = core.prompts.encode(Prompt("ab", embeds=np.ones((2, core.card.embedding_width)), images=images))
    assert led.token_ids == [-1, -2] + [token - 2 * (token < 0) for token in plain.token_ids]
    assert led.inputs.rotary_positions.tolist() == [[0] * 3, [1] * 3, *(plain.inputs.rotary_positions + 2).tolist()]


def test_ids_made_for_other_sizes_are_refused(tiny_paddleocr, core):
    images = [noise(56, 56), noise(112, 112)]
    ids = reference_inputs(tiny_paddleocr[2], IMAGE_TEXT * 2, images)["input_ids"][0].tolist()
    with pytest.raises(RequestError, match="Image 0 fills 16 positions"):
        core.prompts.encode(Prompt(token_ids=ids, images=images[::-1]))


def test_a_chat_matches_transformers_and_keeps_plain_strings(tiny_paddleocr, core):
    _, model, processor = tiny_paddleocr
    images = [noise(70, 100), noise(200, 31)]
    first, second = ({"type": "image", "image": image} for image in images)
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "OCR:"}, first]},
        {"role": "assistant", "content": [{"type": "text", "text": "a<fcel>b"}]},
        {"role": "user", "content": [second, {"type": "text", "text": "Table Recognition:"}]},
    ]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert_same(core.prompts.encode(core.prompts.chat_prompt(messages)), inputs, model)
    messages[1]["content"] = "a<fcel>b"
    assert_same(core.prompts.encode(core.prompts.chat_prompt(messages)), inputs, model)


@pytest.mark.parametrize("has_template", [True, False])
def test_tasks_pick_the_models_prompts(tiny_paddleocr, core, folder, has_template):
    _, model, processor = tiny_paddleocr
    if not has_template:
        (folder / "chat_template.jinja").unlink()
    encoder, image = encoder_of(folder, core.card), noise(50, 80)
    questions = {task: f"{task.title()} Recognition:" for task in ("table", "formula", "chart", "seal")}
    for task, question in (questions | {None: "OCR:", "ocr": "OCR:", "spotting": "Spotting:"}).items():
        inputs = reference_inputs(processor, f"{BOS}User: {IMAGE_TEXT}{question}\nAssistant: ", [image])
        assert_same(encoder.encode(encoder.caption_prompt(image, task=task)), inputs, model)
    spelt = f"a{IMAGE_TEXT}<image>{BOS}"
    ids = encoder.caption_prompt(image, spelt).token_ids
    assert ids.count(processor.image_token_id) == 1
    assert spelt in core.tokenizer.decode(ids)
    with pytest.raises(RequestError, match="task must be one of ocr, table"):
        encoder.caption_prompt(image, task="tables")
    with pytest.raises(RequestError, match="not both"):
        encoder.caption_prompt(image, "What?", "ocr")


@pytest.mark.parametrize(
    "values",
    [
        {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 112_896, "max_pixels": 200_000, "resample": 3},
        {"size": {"min_pixels": 1, "max_pixels": 2}, "min_pixels": 5000, "max_pixels": 9000, "resample": 2},
        {"size": {"shortest_edge": 4000, "longest_edge": 70_000}, "max_pixels": 9000, "do_normalize": False},
        {"rescale_factor": 0.01, "merge_size": 2, "patch_size": 14, "temporal_patch_size": 1},
    ],
)
def test_the_checkpoints_settings_count(tiny_paddleocr, core, folder, values):
    write_settings(folder, values | {"image_processor_type": "PaddleOCRVLImageProcessor"})
    images = [noise(20, 33), noise(700, 400)]
    expected = transformers.PaddleOCRVLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    encoded = encoder_of(folder, core.card).encode(Prompt(images=images))
    for image, patches in zip(encoded.images, patch_grids(expected), strict=True):
        np.testing.assert_array_equal(image.decode(), patches)


def test_the_processor_may_have_paddlexs_name(core, folder):
    values = {"min_pixels": MIN_PIXELS, "max_pixels": MAX_PIXELS, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_settings(folder, values | {"image_processor_type": "SiglipImageProcessor"})
    found, expected = (each.tiles(noise(300, 200)).decode() for each in (encoder_of(folder, core.card), core.prompts))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "values",
    [
        {"patch_size": 16},
        {"merge_size": 1},
        {"temporal_patch_size": 2},
        {"do_resize": False},
        {"min_pixels": "many"},
        {"max_pixels": 4097 * TOKEN},
        {"min_pixels": 9000, "max_pixels": 8000},
        {"image_processor_type": "CLIPImageProcessor"},
    ],
)
def test_unsupported_settings_are_named(core, folder, values):
    write_settings(folder, values)
    with pytest.raises(CheckpointError, match=f"preprocessor_config.json: .*{next(iter(values))}"):
        encoder_of(folder, core.card)


def test_a_requests_limits_replace_the_engines_which_replace_the_checkpoints(tiny_paddleocr, core):
    def tokens(prompts, **limits):
        encoded = prompts.encode(Prompt(images=[noise(28, 28), noise(560, 560)], **limits))
        return [image.tokens for image in encoded.images]

    assert (MIN_PIXELS, MAX_PIXELS) == (4 * TOKEN, 24 * TOKEN)
    assert tokens(core.prompts) == [4, 16]
    options = {"backend": "portable", "cache_bytes": 1 << 20, "min_pixels": 9 * TOKEN, "max_pixels": 25 * TOKEN}
    prompts = core_of(Engine.from_pretrained(tiny_paddleocr[0], **options)).prompts
    assert tokens(prompts) == [9, 25]
    assert tokens(prompts, max_pixels=100 * TOKEN) == [9, 100]
    assert tokens(prompts, min_pixels=1) == [1, 25]
    assert tokens(prompts, max_pixels=4 * TOKEN) == [4, 4]  # A limit that is given alone moves the other.
    assert tokens(prompts, min_pixels=100 * TOKEN) == [100, 100]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_pixels": 783}, "max_pixels must be an integer from 784 to 3211264"),
        ({"max_pixels": 3_211_265}, "max_pixels must be an integer"),
        ({"min_pixels": 0}, "min_pixels must be an integer"),
        ({"min_pixels": True}, "min_pixels must be an integer"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "more than max_pixels"),
    ],
)
def test_bad_limits_are_refused(tiny_paddleocr, core, limits, message):
    with pytest.raises(RequestError, match=message):
        core.prompts.encode(Prompt(images=[noise(30, 30)], **limits))
    with pytest.raises(RequestError, match=message):
        encoder_of(tiny_paddleocr[0], core.card, **limits)


def test_options_that_a_model_would_ignore_are_refused(tiny_paddleocr, core):
    with pytest.raises(RequestError, match="max_pixels in place of max_tiles"):
        encoder_of(tiny_paddleocr[0], core.card, max_tiles=2)
    for vision in (None, replace(core.card.vision, patches=None)):
        card = replace(core.card, vision=vision)
        with pytest.raises(RequestError, match="Leave out min_pixels and max_pixels"):
            encoder_of(tiny_paddleocr[0], card, max_pixels=9000)
        with pytest.raises(RequestError, match="Leave out min_pixels and max_pixels"):
            PromptEncoder(card, core.tokenizer).encode(Prompt("a", min_pixels=9000))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_the_header_gives_the_upright_size(kind, monkeypatch):
    files, exif = [], Image.Exif()
    for orientation in range(1, 9):
        exif[ExifTags.Base.Orientation] = orientation
        files.append(saved(noise(24, 16), kind, exif=exif.tobytes()))
    xmp = b'<x tiff:Orientation="6"/>'
    if kind == "PNG":
        (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp.decode())
        start, end = files[5].index(b"eXIf") - 4, files[5].index(b"IDAT") - 4
        after_pixels = files[5][:start] + files[5][end:-12] + files[5][start:end] + files[5][-12:]
        files += [saved(noise(24, 16), pnginfo=text), after_pixels]
    else:
        files.append(saved(noise(24, 16), kind, **({"tiffinfo": {700: xmp}} if kind == "TIFF" else {"xmp": xmp})))
    expected = [load_image(file).size for file in files]
    assert expected[:8] == [(24, 16)] * 4 + [(16, 24)] * 4
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert list(map(upright_size, files)) == expected


def test_bad_pixels_show_only_when_they_are_decoded(core, tmp_path):
    whole, path = saved(noise(112, 84), "JPEG"), tmp_path / "cut.jpg"
    path.write_bytes(whole[: len(whole) // 2])
    good, bad = core.prompts.encode(Prompt(images=[whole, path])).images
    path.unlink()
    assert (bad.rows, bad.columns, bad.tokens) == (6, 8, 12)
    assert good.decode().shape == (6, 8, 588)
    with pytest.raises(RequestError, match=r"Image 1: The image .*cut\.jpg.* is cut off"):
        bad.decode()
    for source, message in ((path, "cannot be read"), (b"text", "not in a supported format"), (noise(402, 2), "thin")):
        with pytest.raises(RequestError, match=f"Image 1: .*{message}"):
            core.prompts.encode(Prompt(images=[whole, source]))


def test_an_image_is_kept_as_it_was_given_and_known_by_its_grid(core):
    def prepared(source, **limits):
        return core.prompts.encode(Prompt(images=[source], **limits)).images[0]

    file, values = bytearray(saved(noise(200, 200))), np.array(noise(200, 200))
    first, second = prepared(file), prepared(values)
    assert first.digest == prepared(bytes(file)).digest != prepared(file, max_pixels=4 * TOKEN).digest
    file[:], values[:] = b"", 0
    np.testing.assert_array_equal(first.decode(), second.decode())
    assert second.digest != prepared(values).digest


def test_too_many_image_tokens_are_refused_before_the_rest_is_read(core):
    with pytest.raises(TooLongError, match="lower max_pixels"):
        core.prompts.encode(Prompt(images=[saved(noise(28, 28))] * 4 + [b"unread"], min_pixels=4096 * TOKEN))


def test_table_tokens_stay_in_the_text_even_if_they_are_special(core, folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    for token in vocabulary["added_tokens"]:
        token["special"] = True
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    table = "".join(token + "a b" for token in TABLE_TOKENS)
    for tokenizer in (core.tokenizer, encoder_of(folder, core.card).tokenizer("text")):
        ids = tokenizer.encode(f"{table}<|LOC_3|>{IMAGE_TOKEN}")
        assert Detokenizer(tokenizer, []).push(ids) == table
        assert Detokenizer(tokenizer, [], shown=tokenizer.specials).push(ids[:-1]) == f"{table}<|LOC_3|>"
