"""Small random checkpoints of the models that take images, and Transformers' answers for them."""

import copy
import math
import string

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from paddle_infer import Prompt, SamplingParams
from tests.support.oracle import relative_error
from tests.support.t5 import FLAN, TINY_T5, randomise_t5, t5_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("blip-2", "paligemma", "paligemma2", "idefics", "idefics3")

_TOWER = {"intermediate_size": 51, "num_hidden_layers": 2, "num_attention_heads": 5}
_DECODER = {"hidden_size": 54, "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 512}
_GROUPED = _DECODER | {"intermediate_size": 77, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
_SIGLIP = _TOWER | {"hidden_size": 35, "image_size": 24, "patch_size": 4, "vision_use_head": False}
_GEMMA2 = {
    "num_hidden_layers": 3,
    "sliding_window": 7,
    "query_pre_attn_scalar": 13,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 5.0,
}
_CONFIGS = {
    "blip-2": {
        "vision_config": _TOWER | {"hidden_size": 35, "image_size": 24, "patch_size": 4},
        "qformer_config": {
            "hidden_size": 33,
            "intermediate_size": 47,
            "num_hidden_layers": 3,
            "num_attention_heads": 3,
        },
        "text_config": _DECODER | {"model_type": "opt", "ffn_dim": 67},
        "num_query_tokens": 7,
    },
    "paligemma": {"vision_config": _SIGLIP, "text_config": _GROUPED | {"model_type": "gemma"}},
    "paligemma2": {"vision_config": _SIGLIP, "text_config": _GROUPED | _GEMMA2 | {"model_type": "gemma2"}},
    "idefics": _DECODER
    | {
        "vision_config": _TOWER | {"embed_dim": 35, "image_size": 24, "patch_size": 4},
        "perceiver_config": {
            "resampler_n_latents": 7,
            "resampler_depth": 2,
            "resampler_n_heads": 3,
            "resampler_head_dim": 9,
            "qk_layer_norms_perceiver": True,
        },
        "intermediate_size": 77,
        "num_hidden_layers": 4,
        "cross_layer_interval": 2,
        "additional_vocab_size": 3,
        "use_resampler": True,
        "qk_layer_norms": True,
        "alpha_type": "vector",
    },
    "idefics3": {
        "vision_config": _TOWER | {"hidden_size": 35, "image_size": 24, "patch_size": 3},
        "text_config": _GROUPED | {"model_type": "llama"},
        "scale_factor": 2,
    },
}
_CONFIGS["blip-2-t5"] = _CONFIGS["blip-2"] | {"text_config": TINY_T5 | FLAN}
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] }}: "
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}{% endif %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def build(family, folder, **options):
    """Saves a checkpoint with its tokenizer and processor, and returns Transformers' (model, processor).

    `options` change the config. One that is a dict, such as `vision_config`, is merged into what is there.
    """
    config = copy.deepcopy(_CONFIGS[family])
    for name, value in copy.deepcopy(options).items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    make = {"blip-2": _blip2, "blip-2-t5": _blip2, "idefics": _idefics, "idefics3": _idefics3}.get(family, _paligemma)
    model, processor = make(config | {"attn_implementation": "eager"})
    randomise(model.eval())
    if family == "blip-2-t5":
        randomise_t5(model.language_model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def randomise(model, seed=0):
    """Gates start at zero and BLIP-2's tower at 1e-10, which would hide any fault behind them."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            noise = torch.randn(parameter.shape, generator=generator)
            if name == "weight" and parameter.ndim > 1:
                values = noise * 1.5 / math.prod(parameter.shape[1:]) ** 0.5
            elif name in ("weight", "bias"):
                values = 0.2 * noise + (name == "weight" and "Gemma" not in type(module).__name__)  # Gemma adds the 1.
            else:
                values = 0.4 * noise + name.startswith("alpha")
            parameter.data = values


def _vocabulary(specials, alphabet, space):
    merges = [(space, "a"), (space, "t"), ("h", "e"), (f"{space}t", "he"), ("i", "n"), ("o", "n"), ("a", "t")]
    tokens = dict.fromkeys([*specials, *alphabet, *map("".join, merges)])
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def _byte_level_tokenizer(**options):
    vocabulary = _vocabulary(["<s>", "<pad>", "</s>", "<unk>"], sorted(ByteLevel.alphabet()), "Ġ")
    return transformers.GPT2Tokenizer(**vocabulary, eos_token="</s>", unk_token="<unk>", pad_token="<pad>", **options)


def piece_vocabulary(*specials):
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *string.ascii_letters]
    return _vocabulary(specials, alphabet, "▁")


def _blip2(config):
    is_t5 = config["text_config"]["model_type"] == "t5"
    tokenizer = t5_tokenizer() if is_t5 else _byte_level_tokenizer(bos_token="</s>", add_bos_token=True)
    size = dict.fromkeys(("height", "width"), config["vision_config"]["image_size"])
    pixels = transformers.BlipImageProcessorPil(size=size)
    processor = transformers.Blip2Processor(pixels, tokenizer, num_query_tokens=config["num_query_tokens"])
    text = {"vocab_size": len(tokenizer) + 3, "eos_token_id": tokenizer.convert_tokens_to_ids("</s>" if is_t5 else "Ċ")}
    config["text_config"] = text | config["text_config"]
    config.setdefault("image_token_index", tokenizer.convert_tokens_to_ids("<image>"))
    return transformers.Blip2ForConditionalGeneration(transformers.Blip2Config(**config)), processor


def _paligemma(config):
    vocabulary = piece_vocabulary("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")
    tokenizer, tower = transformers.GemmaTokenizer(**vocabulary, add_bos_token=True), config["vision_config"]
    pixels = transformers.SiglipImageProcessorPil(size=dict.fromkeys(("height", "width"), tower["image_size"]))
    pixels.image_seq_length = (tower["image_size"] // tower["patch_size"]) ** 2
    processor = transformers.PaliGemmaProcessor(pixels, tokenizer)
    text = config["text_config"] = {"vocab_size": len(tokenizer) + 3} | config["text_config"]
    tower["model_type"] = "siglip_vision_model"
    config |= {"image_token_index": processor.image_token_id, "projection_dim": text["hidden_size"]}
    return transformers.PaliGemmaForConditionalGeneration(transformers.PaliGemmaConfig(**config)), processor


def _idefics(config):
    vocabulary = piece_vocabulary("<unk>", "<s>", "</s>")
    tokenizer = transformers.LlamaTokenizer(**vocabulary, pad_token="<unk>", add_bos_token=True)
    tokenizer.add_tokens(["<fake_token_around_image>", "<image>", "<end_of_utterance>"], special_tokens=True)
    pixels = transformers.IdeficsImageProcessorPil(image_size=config["vision_config"]["image_size"])
    config["vocab_size"] = len(tokenizer) - config["additional_vocab_size"]
    model = transformers.IdeficsForVisionText2Text(transformers.IdeficsConfig(**config))
    return model, transformers.IdeficsProcessor(pixels, tokenizer)


def _idefics3(config):
    tokenizer, tower = _byte_level_tokenizer(bos_token="<s>"), config["vision_config"]
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    side = tower["image_size"]
    pixels = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side}
    )
    rows = (side // tower["patch_size"] // config["scale_factor"]) ** 2
    processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=rows, chat_template=_CHAT_TEMPLATE)
    config["text_config"] = {"vocab_size": len(tokenizer) + 3, "pad_token_id": 1} | config["text_config"]
    config |= {"image_token_id": processor.image_token_id, "pad_token_id": 1}
    return transformers.Idefics3ForConditionalGeneration(transformers.Idefics3Config(**config)), processor


def random_image(seed, width=41, height=29):
    """Blotches, which unlike noise do not all shrink to the same grey."""
    blotches = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def reference_inputs(processor, text, images):
    """What the family's processor makes of a prompt. `images` are files or PIL images."""
    images = [image if isinstance(image, Image.Image) else Image.open(image).convert("RGB") for image in images]
    if isinstance(processor, transformers.IdeficsProcessor):
        texts = (text if "<image>" in text else "<image>" * len(images) + text).split("<image>")
        parts = [part for pair in zip(texts, [*images, ""], strict=True) for part in pair if part != ""]
        return dict(processor(text=[parts]))
    if not images:
        return dict(processor.tokenizer([text], return_tensors="pt"))
    if isinstance(processor, transformers.Blip2Processor):
        return dict(processor(text=[text], images=images, return_tensors="pt"))
    text = text if "<image>" in text else "<image>" * len(images) + text
    return dict(processor(text=[text], images=[images], return_tensors="pt"))


@torch.no_grad()
def reference_image_logits(model, inputs, continuation=()):
    """The logits of a processed prompt, and then of tokens that were generated after it."""
    inputs = {name: value for name, value in inputs.items() if name not in ("attention_mask", "labels")}
    added = torch.tensor([list(continuation)], dtype=torch.long)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], added], 1)
    if "token_type_ids" in inputs:
        inputs["token_type_ids"] = torch.cat([inputs["token_type_ids"], torch.ones_like(added)], 1)
    if (mask := inputs.get("image_attention_mask")) is not None:
        inputs["image_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * len(continuation)], 1)
    elif (image_token := model.config.image_token_id) in continuation and "pixel_values" in inputs:
        # A generated <image> is an ordinary token, but one pass over the whole would take it for a slot.
        return _logits_with_a_generated_image_token(model, inputs, image_token, len(continuation))
    if isinstance(model, transformers.Blip2ForConditionalGeneration) and "pixel_values" not in inputs:
        model = model.language_model
    return model(**inputs, use_cache=False).logits[0].numpy()


def _logits_with_a_generated_image_token(model, inputs, image_token, generated):
    ids, spare = inputs["input_ids"].clone(), model.get_input_embeddings().num_embeddings - 1
    stand_ins = (ids == image_token) & (torch.arange(ids.shape[1]) >= ids.shape[1] - generated)
    embedding = model.get_input_embeddings()(torch.tensor(image_token))
    with model.get_input_embeddings().register_forward_hook(
        lambda _module, _ids, rows: torch.where(stand_ins[..., None], embedding, rows)
    ):
        return model(**inputs | {"input_ids": ids.masked_fill(stand_ins, spare)}, use_cache=False).logits[0].numpy()


def mixed_prompts(family, folder):
    """Text alone among prompts of one and several image files, of which BLIP-2 takes only one."""
    files = [folder / f"{index}.png" for index in range(4)]
    for seed, (file, size) in enumerate(zip(files, [(41, 29), (20, 70), (9, 9), (64, 25)], strict=True)):
        random_image(seed, *size).save(file)
    prompts = [
        Prompt(text="What is on the table in the picture, and what is it made of?", images=files[:1]),
        Prompt(text="No picture goes with this text, which is longer than one block of the cache.", images=[]),
        Prompt(text="A", images=files[1:2]),
    ]
    if not family.startswith("blip-2"):
        prompts.append(Prompt(text="First<image>, then two more: <image><image>Which is the cat?", images=files[1:]))
    return prompts


def assert_matches_transformers(engines, model, processor, prompts, new_tokens=6):
    """Logits within 2e-5 of the largest, and equal greedy tokens, for the prompts as one batch."""
    params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True)
    answers = [zip(engine.logits(prompts), engine.generate(prompts, params), strict=True) for engine in engines]
    for prompt, *each_engine in zip(prompts, *answers, strict=True):
        tokens = each_engine[0][1].token_ids
        inputs = reference_inputs(processor, prompt.text, prompt.images)
        length = inputs["input_ids"].shape[1]
        # If each token is the oracle's best after those before it, the greedy sequences are equal.
        expected = reference_image_logits(model, inputs, tokens[:-1])
        for engine, (logits, result) in zip(engines, each_engine, strict=True):
            assert relative_error(logits, expected[:length]) < 2e-5, (engine.info.backend, prompt.text)
            assert result.token_ids == tokens == expected[length - 1 :].argmax(-1).tolist()
