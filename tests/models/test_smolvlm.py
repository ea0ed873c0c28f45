"""SmolVLM's published weights, from text and a photograph, against Transformers."""

import shutil

import pytest
import skimage.data
import torch
import transformers
from PIL import Image

from paddle_infer import Engine, Prompt, SamplingParams
from tests.support.devices import native
from tests.support.vision import SMOLVLM, assert_matches_transformers

QUESTION = "<|im_start|>User:<image>What animal is this?<end_of_utterance>\nAssistant:"


@pytest.fixture(scope="module")
def cat(tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "cat.jpg"
    Image.fromarray(skimage.data.chelsea()).save(path)
    return path


def test_float32_matches_transformers_loaded_and_exported(cat, tmp_path):
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        SMOLVLM, dtype=torch.float32, attn_implementation="eager"
    )
    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, do_image_splitting=False)
    processor = transformers.Idefics3Processor(pixels, transformers.AutoTokenizer.from_pretrained(SMOLVLM), 64)
    engine = Engine.from_pretrained(SMOLVLM, "float32", native(), max_tiles=1)
    engine.export(tmp_path / "export")
    exported = Engine.from_pretrained(tmp_path / "export", max_tiles=1)
    shutil.rmtree(tmp_path / "export")  # pytest keeps the folders of past runs.
    prompts = [Prompt(QUESTION, images=[cat]), Prompt("<|im_start|>User: Hello", images=[])]
    assert_matches_transformers([engine, exported], model, processor, prompts, new_tokens=8)


def test_int8_sees_the_cat(cat):
    engine = Engine.from_pretrained(SMOLVLM, "int8", native(), max_tiles=1)
    (result,) = engine.generate(Prompt(QUESTION, images=[cat]), SamplingParams(max_new_tokens=16))
    assert "cat" in result.text.lower()
