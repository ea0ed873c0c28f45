"""A small random PaddleOCR-VL with its processor, and Transformers' answers for it."""

import json

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from paddle_infer import Prompt, SamplingParams
from paddle_infer.batch import ModelInputs
from tests.support.oracle import relative_error
from tests.support.vision import piece_vocabulary, random_image, randomise

BOS, IMAGE_TOKEN = "<|begin_of_sentence|>", "<|IMAGE_PLACEHOLDER|>"
IMAGE_TEXT = f"<|IMAGE_START|>{IMAGE_TOKEN}<|IMAGE_END|>"
TABLE_TOKENS = ("<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>")
LOCATION_TOKENS = ("<|LOC_BEGIN|>", "<|LOC_END|>", "<|LOC_SEP|>", *(f"<|LOC_{n}|>" for n in range(10)))
PATCH, MIN_PIXELS, MAX_PIXELS = 14, 4 * 28 * 28, 24 * 28 * 28
# Like the published one, it loops over a message's parts, and puts the images first.
CHAT_TEMPLATE = (
    "{{ cls_token }}{% for message in messages %}{{ message['role'] | capitalize }}: "
    "{% for part in message['content'] %}{% if part['type'] == 'image' %}" + IMAGE_TEXT + "{% endif %}{% endfor %}"
    "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)
TOWER = {"hidden_size": 24, "intermediate_size": 51, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 75}
DECODER = {
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
    # A small base, so that every axis turns enough to show a wrong position.
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]},
}


def save_paddleocr(folder, text=None, vision=None):
    """Saves a checkpoint with its tokenizer and processor, and returns Transformers' (model, processor)."""
    tokenizer = transformers.LlamaTokenizer(
        **piece_vocabulary("<unk>", "<s>", "</s>"),
        pad_token="<unk>",
        cls_token=BOS,
        add_bos_token=False,
        add_prefix_space=False,
        extra_special_tokens={"image_token": IMAGE_TOKEN},
    )
    tokenizer.add_tokens(["<|IMAGE_START|>", "<|IMAGE_END|>", *LOCATION_TOKENS], special_tokens=True)
    tokenizer.add_tokens(list(TABLE_TOKENS))
    pixels = transformers.PaddleOCRVLImageProcessorPil(
        min_pixels=MIN_PIXELS, max_pixels=MAX_PIXELS, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    processor = transformers.PaddleOCRVLProcessor(pixels, tokenizer, chat_template=CHAT_TEMPLATE)
    start, marker, end = tokenizer.convert_tokens_to_ids(["<|IMAGE_START|>", IMAGE_TOKEN, "<|IMAGE_END|>"])
    text = DECODER | {"vocab_size": len(tokenizer) + 3} | (text or {})
    config = transformers.PaddleOCRVLConfig(
        text_config=text,
        vision_config=TOWER | (vision or {}),
        image_token_id=marker,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=text["tie_word_embeddings"],
        attn_implementation="eager",
    )
    model = transformers.PaddleOCRVLForConditionalGeneration(config).eval()
    randomise(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def respell_as_published(folder):
    """Makes the config flat, in Transformers 4's words, and adds the tensors that are published and never read."""
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"mrope_section": rope["mrope_section"], "rope_type": "default", "type": "default"}
    config = text | config | {"rope_theta": int(rope["rope_theta"]), "rope_scaling": scaling, "sliding_window": None}
    config |= {"compression_ratio": 1.0, "use_3d_rope": True, "rope_is_neox_style": True}
    del config["vision_config"]["rope_parameters"]
    config["vision_config"] |= {"model_type": "paddleocr_vl", "temporal_patch_size": 2}
    (folder / "config.json").write_text(json.dumps(config))
    tensors, width = load_file(folder / "model.safetensors"), config["vision_config"]["hidden_size"]
    for name in ("embeddings.packing_position_embedding.weight", "head.probe", "head.attention.in_proj_weight"):
        tensors[f"visual.vision_model.{name}"] = np.ones((3, width), np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def reference_inputs(processor, text, images, **options):
    """What Transformers' processor makes of a text that has IMAGE_TOKEN for each of these PIL images."""
    return dict(processor(text=[text], images=list(images) or None, return_tensors="pt", **options))


@torch.no_grad()
def reference_logits(model, inputs, continuation=()):
    """The logits of a processed prompt, and then of tokens that were generated after it."""
    added = torch.tensor([list(continuation)], dtype=torch.long)
    ids = torch.cat([inputs["input_ids"], added], 1)
    kinds = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(added)], 1)
    # From embeddings, as a generated image token is an ordinary one.
    embeds, grids = model.get_input_embeddings()(ids), inputs.get("image_grid_thw")
    if grids is not None:
        embeds[kinds == 1] = torch.cat(model.model.get_image_features(inputs["pixel_values"], grids).pooler_output)
    positions, _ = model.model.get_rope_index(ids, kinds, image_grid_thw=grids)
    return model(inputs_embeds=embeds, position_ids=positions, use_cache=False).logits[0].numpy()


def patch_grids(inputs):
    """The images of a processed prompt, as `Runner.embed_patches` takes them."""
    grids = inputs["image_grid_thw"]
    parts = inputs["pixel_values"].split(grids.prod(1).tolist())
    return [part.numpy().reshape(rows, columns, -1) for part, (_, rows, columns) in zip(parts, grids, strict=True)]


def encode_patches(runner, images):
    """Each image's features and mean, from one slice of all the layers."""
    state = runner.embed_patches(images)
    runner.run_tower(state, 0, runner.card.vision.patches.layers)
    return runner.project(state)


def as_run_inputs(model, inputs, features):
    """The token ids and the `ModelInputs` of a processed prompt, with Transformers' own positions."""
    ids, kinds = inputs["input_ids"], inputs["mm_token_type_ids"]
    positions, _ = model.model.get_rope_index(ids, kinds, image_grid_thw=inputs["image_grid_thw"])
    tokens = torch.where(kinds == 1, -kinds.cumsum(1), ids)[0].tolist()
    return tokens, ModelInputs(np.concatenate(features), rotary_positions=positions[:, 0].T.numpy().astype(np.int32))


def assert_reads_as_transformers(engines, model, processor, new_tokens=6):
    """Logits within 2e-5 of the largest, and the tokens of Transformers' `generate`, for unlike prompts in a batch."""
    wide, tall, dot, page = (
        random_image(n, *size) for n, size in enumerate([(200, 60), (60, 170), (9, 9), (300, 400)])
    )
    cases = [
        (f"One {IMAGE_TEXT} and two more: {IMAGE_TEXT}{IMAGE_TEXT}OCR:", [wide, tall, dot]),
        ("No picture goes with this text, which is longer than one block of the cache.", []),
        (f"{IMAGE_TEXT}Table Recognition:", [page]),
    ]
    prompts = [Prompt(text=text, images=images) for text, images in cases]
    params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True)
    answers = [zip(engine.logits(prompts), engine.generate(prompts, params), strict=True) for engine in engines]
    for case, *each_engine in zip(cases, *answers, strict=True):
        inputs = reference_inputs(processor, *case)
        expected = reference_logits(model, inputs)
        tokens = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=[])[
            0, len(expected) :
        ]
        for logits, result in each_engine:
            assert relative_error(logits, expected) < 2e-5, case[0]
            assert result.token_ids == tokens.tolist(), case[0]
