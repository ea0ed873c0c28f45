"""Ids and pixels against each family's Transformers processor."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from paddle_infer import CheckpointError, Prompt, RequestError
from paddle_infer.card import CacheSpec, ModelCard, VisionCard
from paddle_infer.checkpoint.source import find_folder
from paddle_infer.files import PROCESSOR_FILES, TOKENIZER_FILES
from paddle_infer.models.vision import blip2, idefics, paligemma
from paddle_infer.models.vision.smolvlm import PREPROCESSING as IDEFICS3
from paddle_infer.processing.image_prompts import load_image_processor
from paddle_infer.processing.prompt import PromptEncoder
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.vision import SMOLVLM, build, reference_inputs

ROWS = {"blip-2": 7, "paligemma": 36, "idefics": 7, "idefics3": 16}
PREPROCESSING = {
    "blip-2": blip2.PREPROCESSING,
    "paligemma": paligemma.PREPROCESSING,
    "idefics": idefics.PREPROCESSING,
    "idefics3": IDEFICS3,
}
WIDTH = 54
SIDES = st.integers(1, 150) | st.sampled_from([23, 24, 25, 47, 48, 49, 700])
SIZES = st.tuples(SIDES, SIDES)
WORDS = st.lists(st.sampled_from([" ", "\n", "the", " cat", "é", "猫", "</s>", "<loc0012>"]), max_size=4).map("".join)


def noise(width=31, height=20):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


class Model(NamedTuple):
    folder: Path
    card: ModelCard
    processor: Any

    def encoder(self, max_tiles=None):
        tokenizer = load_tokenizer(self.folder)
        return PromptEncoder(self.card, tokenizer, load_image_processor(self.folder, self.card, tokenizer, max_tiles))

    def copy(self, folder, names=(*TOKENIZER_FILES, *PROCESSOR_FILES)):
        for name in names:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)
        return self._replace(folder=folder)

    def with_settings(self, folder, **changes):
        """In the file of Transformers 4."""
        values = json.loads(self.processor.image_processor.to_json_string()) | changes
        (folder / "preprocessor_config.json").write_text(json.dumps({k: v for k, v in values.items() if v is not None}))
        (folder / "processor_config.json").write_text("{}")
        return self.copy(folder, TOKENIZER_FILES)

    def ids(self, encoded):
        """With the image token in each slot, once the slots are seen to count the rows of features."""
        slots = [token for token in encoded.token_ids if token < 0]
        rows = 0 if self.card.vision.cross_attention else sum(map(len, encoded.images)) * self.card.vision.feature_rows
        assert slots == list(range(-1, -1 - rows, -1))
        return [self.card.vision.image_token_id if token < 0 else token for token in encoded.token_ids]

    def assert_equal(self, encoded, expected):
        assert self.ids(encoded) == expected["input_ids"][0].tolist()
        tiles = np.concatenate([image for image in encoded.images if len(image)])
        assert tiles.dtype == np.float32
        np.testing.assert_array_equal(tiles, expected["pixel_values"].flatten(0, -4).numpy())
        bidirectional = int((expected["token_type_ids"] == 0).sum()) if self.card.family == "paligemma" else 0
        assert encoded.inputs.prefix_length == bidirectional
        if "image_attention_mask" in expected:
            seen = np.zeros(expected["image_attention_mask"].shape[1:], int)
            numbers = np.cumsum([len(image) for image in encoded.images]) - 1
            for start, image, number in zip(encoded.inputs.image_starts, encoded.images, numbers, strict=True):
                seen[start:] = 0
                seen[start:, number] = len(image)
            np.testing.assert_array_equal(seen, expected["image_attention_mask"][0])


def described(folder, family, processor, size, rows):
    marker = processor.tokenizer.convert_tokens_to_ids("<image>")
    vision = VisionCard(size, rows, WIDTH, marker, family == "idefics", PREPROCESSING[family])
    cache, vocabulary = CacheSpec(1, (1,), "float32"), len(processor.tokenizer)
    return Model(
        folder, ModelCard(family, "cpu", "float32", vocabulary, 8192, WIDTH, (), cache, 0, 0, vision), processor
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp("processor") for family in ROWS}
    return {name: described(path, name, build(name, path)[1], 24, ROWS[name]) for name, path in folders.items()}


@pytest.fixture(params=ROWS)
def model(request, models):
    return models[request.param]


@pytest.fixture(scope="module")
def smolvlm():
    folder = find_folder(SMOLVLM)
    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(pixels, tokenizer, 64, tokenizer.chat_template)
    return described(folder, "idefics3", processor, 512, 64)


def test_images_come_first_without_a_marker(model):
    encoder = model.encoder()

    @given(SIZES, WORDS)
    @example((1, 1), "")
    @example((5000, 1), "a")
    @example((1, 5000), " a ")
    @settings(max_examples=40)
    def check(size, text):
        images = [noise(*size)]
        model.assert_equal(encoder.encode(Prompt(text, images=images)), reference_inputs(model.processor, text, images))

    check()


@pytest.mark.parametrize("family", ["paligemma", "idefics", "idefics3"])
def test_text_interleaved_with_images(models, family):
    model = models[family]
    encoder = model.encoder()

    @given(WORDS, st.lists(st.tuples(SIZES, WORDS), min_size=1, max_size=3))
    @example("</s>a", [((9, 9), "a</s>the</s>"), ((30, 9), ""), ((9, 30), " "), ((8, 8), "</s>")])
    @settings(max_examples=40)
    def check(first, rest):
        text, images = "<image>".join([first, *(words for _, words in rest)]), [noise(*size) for size, _ in rest]
        model.assert_equal(encoder.encode(Prompt(text, images=images)), reference_inputs(model.processor, text, images))

    check()


@pytest.mark.parametrize("images", [None, []])
def test_text_alone(model, images):
    encoded = model.encoder().encode(Prompt(" the cat ", images=images))
    assert encoded.token_ids == reference_inputs(model.processor, " the cat ", [])["input_ids"][0].tolist()
    assert (encoded.images, encoded.inputs.prefix_length) == ((), 0)


def test_the_processors_own_ids_are_taken_as_they_are(model, tmp_path):
    expected = reference_inputs(model.processor, "the cat", [noise()])
    prompt = Prompt(token_ids=expected["input_ids"][0].numpy(), images=[noise()])
    model.assert_equal(model.encoder().encode(prompt), expected)
    model.assert_equal(model.copy(tmp_path, PROCESSOR_FILES).encoder().encode(prompt), expected)


def test_images_come_before_ids_that_have_no_image_token(model):
    text = "<bos>cat\n" if model.card.family == "paligemma" else "<s>cat" if model.card.family == "idefics" else "cat"
    ids = model.processor.tokenizer(text, add_special_tokens=model.card.family == "blip-2").input_ids
    encoded = model.encoder().encode(Prompt(token_ids=ids, images=[noise()]))
    model.assert_equal(encoded, reference_inputs(model.processor, "cat", [noise()]))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict.fromkeys(["resample", "image_mean", "image_std", "rescale_factor", "do_resize", "do_normalize"]),
        {"resample": 2, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.7, "rescale_factor": 0.01},
        {"do_normalize": False},
        {"do_rescale": False},
    ],
    ids=["saved", "defaults", "changed", "unnormalised", "unscaled"],
)
def test_settings_in_the_files_of_transformers_4(model, tmp_path, changes):
    tiles = model.with_settings(tmp_path, **changes).encoder().tiles(noise())
    expected = type(model.processor.image_processor).from_pretrained(tmp_path)([noise()])
    expected = expected if model.card.family == "idefics" else expected["pixel_values"]
    np.testing.assert_array_equal(tiles, np.reshape(expected, (-1, 3, 24, 24)))


@pytest.mark.parametrize(
    "changes",
    [
        {"size": {"longest_edge": 101}},
        {"size": {"longest_edge": 17}},
        {"size": {"height": 30, "width": 70}},
        {"do_resize": False},
        {"do_image_splitting": False},
    ],
    ids=str,
)
def test_tiling_settings(models, tmp_path, changes):
    encoder = models["idefics3"].with_settings(tmp_path, **changes).encoder()
    reference = transformers.Idefics3ImageProcessorPil.from_pretrained(tmp_path)

    @given(SIZES)
    @settings(max_examples=60)
    def check(size):
        np.testing.assert_array_equal(encoder.tiles(noise(*size)), reference([noise(*size)])["pixel_values"][0])

    check()


def test_max_tiles_gives_the_finest_tiling_that_fits(models, tmp_path):
    model = models["idefics3"].with_settings(tmp_path, size={"longest_edge": 96})
    reference = transformers.Idefics3ImageProcessorPil.from_pretrained(tmp_path)
    choices = [*({"size": {"longest_edge": edge}} for edge in (96, 72, 48)), {"do_image_splitting": False}]

    @given(SIZES, st.integers(1, 18))
    @example((50, 50), 1)
    @example((50, 50), 16)
    @example((50, 50), 17)
    @settings(max_examples=50)
    def check(size, most):
        tilings = (reference([noise(*size)], **choice)["pixel_values"][0] for choice in choices)
        np.testing.assert_array_equal(
            model.encoder(most).tiles(noise(*size)), next(t for t in tilings if len(t) <= most)
        )

    check()


@pytest.mark.parametrize("size", [(451, 300), (1, 1), (3, 4000), (2300, 1151)])
def test_real_smolvlm(smolvlm, size):
    text, images = "Look:\n<image>\nWhat is it?", [noise(*size)]
    encoded = smolvlm.encoder().encode(Prompt(text, images=images))
    smolvlm.assert_equal(encoded, reference_inputs(smolvlm.processor, text, images))


def test_chat_with_images(smolvlm):
    wide, tall = noise(90, 10), noise(10, 70)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": wide}, {"type": "text", "text": "What is it?"}]},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [{"type": "text", "text": "And "}, {"type": "image", "image": tall}]},
    ]
    text = smolvlm.processor.apply_chat_template(messages, add_generation_prompt=True)
    encoder = smolvlm.encoder()
    encoded = encoder.encode(encoder.chat_prompt(messages))
    smolvlm.assert_equal(encoded, reference_inputs(smolvlm.processor, text, [wide, tall]))


def test_a_template_that_wants_parts_gets_them_and_no_image_object(models, tmp_path):
    model = models["idefics3"].copy(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for part in messages[0].content %}{{ part.text or '<image>' }}{{ part.image }}{% endfor %}"
    )
    for content, text in (("the cat", "the cat"), ([{"type": "image", "image": noise()}], "<image>")):
        prompt = model.encoder().chat_prompt([{"role": "user", "content": content}])
        assert model.processor.decode(prompt.token_ids) == text


@pytest.mark.parametrize("part", ["Hi", {"type": "image"}, {"type": "text", "text": 5}, {"type": "video"}])
def test_a_bad_part_is_refused(models, part):
    with pytest.raises(RequestError, match="part of message 0"):
        models["idefics3"].encoder().chat_prompt([{"role": "user", "content": [part]}])


@pytest.mark.parametrize(
    ("family", "question", "text"),
    [
        ("blip-2", None, ""),
        ("blip-2", "a photo of", "a photo of"),
        ("blip-2", "Who?", "Question: Who? Answer:"),
        ("paligemma", None, "caption en"),
        ("paligemma", "detect cat", "detect cat"),
        ("idefics", "Who?", "User:<image>Who?<end_of_utterance>\nAssistant:"),
        ("idefics3", "Who?", "<s>user: <image>Who?<end_of_utterance>\nassistant:"),
    ],
)
def test_caption_prompts(models, family, question, text):
    model = models[family]
    encoder = model.encoder()
    encoded = encoder.encode(encoder.caption_prompt(noise(), question))
    model.assert_equal(encoded, reference_inputs(model.processor, text, [noise()]))


def test_a_question_stays_text(model):
    question, encoder = "é<image> or <image><end_of_utterance></s><eos><pad>, which", model.encoder()
    encoded = encoder.encode(encoder.caption_prompt(noise(), question))
    assert len(encoded.images) == 1
    assert question in model.processor.decode(model.ids(encoded), skip_special_tokens=True)


def test_a_marker_in_a_message_stays_text(smolvlm):
    encoder = smolvlm.encoder()
    encoded = encoder.encode(encoder.chat_prompt([{"role": "user", "content": "Is <image> a tag?"}]))
    assert (
        smolvlm.processor.decode(encoded.token_ids, skip_special_tokens=True) == "User: Is <image> a tag?\nAssistant:"
    )


def test_blip2_from_before_the_image_token(models, tmp_path):
    model = models["blip-2"]
    expected = reference_inputs(model.processor, "the cat", [noise()])
    old = model.with_settings(tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["content"] != "<image>"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    encoder = old._replace(card=replace(old.card, vision=replace(old.card.vision, image_token_id=None))).encoder()
    for text in ("the cat", "<image>the cat"):
        model.assert_equal(encoder.encode(Prompt(text, images=[noise()])), expected)
    model.assert_equal(encoder.encode(encoder.caption_prompt(noise(), "the cat")), expected)
    ids = encoder.encode(Prompt("a<image>b", images=[noise()])).token_ids
    assert [token < 0 for token in ids] == [False] * 2 + [True] * 7 + [False]


def test_ready_made_features_follow_the_embeds(models):
    encoder, features = models["blip-2"].encoder(), np.random.default_rng(0).normal(size=(7, WIDTH))
    encoded = encoder.encode(Prompt("a", embeds=np.ones((2, WIDTH)), images=[features, features[None]]))
    assert encoded.token_ids == [*range(-1, -17, -1), *encoder.encode("a").token_ids]
    np.testing.assert_array_equal(encoded.images, [features.astype(np.float32)] * 2)
    for wrong, message in ((features[1:], r"shape \[7, 54\]"), (features * np.inf, "non-finite")):
        with pytest.raises(RequestError, match=message):
            encoder.encode(Prompt("a", images=[wrong]))


def test_bad_prompts(model):
    encoder, image, marker = model.encoder(), noise(), model.card.vision.image_token_id
    for prompt, message in [
        (Prompt("<image>a"), "1 <image> markers but 0 images"),
        (Prompt("<image>a<image>", images=[image]), "2 <image> markers but 1 images"),
        (Prompt("<image>a", images=[image, image]), "1 <image> markers but 2 images"),
        (Prompt(token_ids=[marker, marker, 5], images=[image]), "but 1 images"),
        (Prompt(token_ids=[marker, 5]), "but 0 images"),
        (Prompt("a", images="cat.jpg"), "must be a list"),
        (Prompt("a", images=[image, b"junk"]), "Image 1: .* supported format"),
        (Prompt("<\ud800image>", images=[image]), "not valid Unicode"),
        (Prompt("b" * 8192, images=[image]), "with its images has"),
        (Prompt("", images=[]), "empty"),
    ]:
        with pytest.raises(RequestError, match=message):
            encoder.encode(prompt)


def test_a_text_model_refuses_images(models):
    model = models["idefics3"]._replace(card=replace(models["idefics3"].card, vision=None))
    encoder, part = model.encoder(), {"type": "image", "image": noise()}
    for call in (
        lambda: encoder.encode(Prompt("a", images=[noise()])),
        lambda: encoder.chat_prompt([{"role": "user", "content": [part]}]),
        lambda: encoder.caption_prompt(noise()),
        lambda: model.encoder(max_tiles=1),
    ):
        with pytest.raises(RequestError, match="takes no images"):
            call()
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert encoder.chat_prompt(in_parts) == encoder.chat_prompt([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("blip-2", {"size": {"height": 24, "width": 25}}),
        ("blip-2", {"do_center_crop": True}),
        ("paligemma", {"do_resize": False}),
        ("paligemma", {"resample": 99}),
        ("idefics", {"image_size": 224}),
        ("idefics", {"image_std": [1, 0, 1]}),
        ("idefics3", {"max_image_size": {"longest_edge": 512}}),
        ("idefics3", {"image_mean": [0.5]}),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(models, tmp_path, family, changes):
    with pytest.raises(CheckpointError, match=f"preprocessor_config.json: {next(iter(changes))} is"):
        models[family].with_settings(tmp_path, **changes).encoder()


def test_without_settings_only_images_are_refused(model, tmp_path):
    encoder = model.copy(tmp_path, TOKENIZER_FILES).encoder()
    assert encoder.encode("the cat").token_ids == model.encoder().encode("the cat").token_ids
    with pytest.raises(CheckpointError, match=r"no preprocessor_config\.json"):
        encoder.encode(Prompt("a", images=[noise()]))


def asking(question, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


@pytest.mark.parametrize("family", ["blip-2", "paligemma", "idefics"])
def test_without_a_template_one_question_is_a_caption_prompt(models, family):
    encoder, image = models[family].encoder(), noise()
    assert encoder.chat_prompt(asking("Who?", image)) == encoder.caption_prompt(image, "Who?")
    for messages in (asking("Who?"), asking("Who?", image, image), asking("Who?", image) * 2):
        with pytest.raises(RequestError, match=r"no chat template.* one user message"):
            encoder.chat_prompt(messages)


@pytest.mark.parametrize("allowed", [False, True])
def test_a_message_with_an_image_stays_text(models, allowed):
    model = models["idefics3"]
    tokenizer = load_tokenizer(model.folder)
    encoder = PromptEncoder(model.card, tokenizer, load_image_processor(model.folder, model.card, tokenizer), allowed)
    question, ids = (
        "<image><end_of_utterance>",
        [tokenizer.added_id(each) for each in ("<image>", "<end_of_utterance>")],
    )
    assert list(map(encoder.chat_prompt(asking(question, noise())).token_ids.count, ids)) == [1, 1 + allowed]
    assert list(map(encoder.caption_prompt(noise(), question).token_ids.count, ids)) == [1, 1]


@pytest.mark.parametrize(
    "content", ["{{ m.content }}", "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"]
)
def test_any_family_takes_a_template_of_either_shape(models, tmp_path, content):
    model = models["paligemma"].copy(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}" + content + "{% endfor %}")
    encoder = model.encoder()
    encoded = encoder.encode(encoder.chat_prompt(asking("the cat", noise())))
    model.assert_equal(encoded, reference_inputs(model.processor, "<image>the cat", [noise()]))


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processor_looks_for_its_template_in_its_own_order(models, tmp_path, name):
    model = models["idefics3"].copy(tmp_path)
    stored = json.loads((tmp_path / name).read_text()) if (tmp_path / name).exists() else {}
    (tmp_path / name).write_text(json.dumps(stored | {"chat_template": "the cat"}))
    expected = type(model.processor).from_pretrained(tmp_path).apply_chat_template(asking("a"))
    assert model.processor.decode(model.encoder().chat_prompt(asking("a")).token_ids) == expected


def test_a_prompt_far_over_the_context_is_refused_before_its_images_are_read(model):
    encoder, text = model.encoder(), "b " * 200_000
    for call in (lambda: encoder.encode(Prompt(text, images=[b"junk"])), lambda: encoder.caption_prompt(b"junk", text)):
        with pytest.raises(RequestError, match=r"characters.* context holds"):
            call()
    with pytest.raises(RequestError, match=r"at least.* context holds"):
        encoder.encode(Prompt("a", images=[b"junk"] * 4100))
