"""What the real PaddleNLP saves, and its live objects, against its own logits, token ids and pixels.

One file, so that only one process imports PaddleNLP.
"""

import json
import shutil
import sys

import numpy as np
import paddle
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import save_file

from paddle_infer import CheckpointError, Engine, Prompt, RequestError, SamplingParams
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.checkpoint.paddlenlp import in_transformers_spelling
from paddle_infer.processing.chat import render_chat
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.checkpoints import ABSENT, edit_json
from tests.support.oracle import random_prompts, relative_error
from tests.support.paddlenlp import (
    LLAMA,
    OPT,
    gpt_tokenizer,
    llama3_tokenizer,
    llama_tokenizer,
    paddlenlp_transformers,
    random_model,
    randomised,
    reference_logits,
)

IDS = [*random_prompts([40], OPT["vocab_size"])[0], 0, 1, 2, 7]  # Pad tokens are tokens like any other.
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(33, 47, 3), dtype=np.uint8))
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


@pytest.fixture(scope="module")
def library():
    return paddlenlp_transformers()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each text family, a folder and the model that is saved in it."""
    models = {family: (tmp_path_factory.mktemp(family), random_model(family)) for family in ("opt", "llama")}
    for folder, model in models.values():
        model.save_pretrained(str(folder))
    return models


def edited(saved, family, folder, **changes):
    shutil.copytree(saved[family][0], folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    return folder


def assert_logits(engine, expected, prompt=IDS):
    assert relative_error(engine.logits([prompt])[0], expected) < 2e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("opt", {}),
        ("opt", {"normalize_before": False}),
        ("opt", {"hidden_act": "gelu"}),
        ("opt", {"hidden_act": "gelu_python"}),
        ("opt", {"hidden_act": "quick_gelu"}),
        ("opt", {"enable_bias": False, "do_layer_norm_before": False, "fuse_attention_qkv": True}),  # All ignored.
        ("llama", {"rope_theta": 500.0, "rms_norm_eps": 1e-3}),
        ("llama", {"hidden_act": "relu", "head_dim": 4, "tie_word_embeddings": True}),  # All ignored.
        ("llama", FUSED),
        ("llama", FUSED | {"num_key_value_heads": 6}),
        ("llama", FUSED | {"num_key_value_heads": 1}),
        ("llama", {"rope_scaling_type": "linear", "rope_scaling_factor": 3, "max_position_embeddings": 16}),
        ("llama", {"rope_scaling_type": "ntk", "rope_scaling_factor": 3, "max_position_embeddings": 16}),
        ("llama", {"rope_scaling_type": "dynamic_ntk", "rope_scaling_factor": 3}),
    ],
    ids=str,
)
def test_saved_and_live_models_give_paddlenlp_logits(tmp_path, monkeypatch, family, options):
    model = random_model(family, **options)
    model.save_pretrained(str(tmp_path))
    expected = reference_logits(model, IDS)
    assert_logits(Engine.from_model(model, backend="portable"), expected)
    monkeypatch.setitem(sys.modules, "paddlenlp", None)  # Importing it would now fail.
    assert_logits(Engine.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("safetensors", [False, True])
@pytest.mark.parametrize(("family", "options", "shard"), [("opt", {}, "10GB"), ("llama", FUSED, "60KB")], ids=str)
def test_every_type_and_kind_of_file(tmp_path, family, options, shard, safetensors, dtype):
    model = random_model(family, **options).to(dtype=dtype)
    model.save_pretrained(str(tmp_path), safe_serialization=safetensors, max_shard_size=shard)
    assert any(tmp_path.glob("*.index.json")) == (shard == "60KB")
    as_stored = [Engine.from_pretrained(tmp_path, backend="portable"), Engine.from_model(model, backend="portable")]
    assert [engine.info.weights for engine in as_stored] == [dtype] * 2
    engines = [Engine.from_pretrained(tmp_path, "float32"), Engine.from_model(model, weights="float32")]
    widened = random_model(family, **options)  # Anew, as `to` has rounded the rotary tables too.
    widened.set_state_dict({key: values.astype("float32") for key, values in model.state_dict().items()})
    expected = reference_logits(widened, IDS)
    for engine in engines:
        assert_logits(engine, expected)


def test_opt_with_fused_attention(library, tmp_path):
    """`OPTModel` turns the option off, so its attention layers are built apart."""
    model = random_model("opt")
    for layer in model.opt.decoder.layers:
        config = library.OPTConfig(**OPT, fuse_attention_qkv=True)
        layer.self_attn = library.opt.modeling.MultiHeadAttention(config, need_weights=True)
    randomised(model).save_pretrained(str(tmp_path))
    assert "opt.decoder.layers.1.self_attn.qkv_proj.bias" in model.state_dict()
    assert_logits(Engine.from_pretrained(tmp_path), reference_logits(model, IDS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("OPT", OPT),
        ("OPT", OPT | {"word_embed_proj_dim": 23, "normalize_before": False}),
        ("Llama", LLAMA | FUSED | {"tie_word_embeddings": True}),
    ],
)
def test_a_tied_model_without_a_head_uses_its_embedding(library, tmp_path, name, options):
    model = randomised(getattr(library, f"{name}Model")(getattr(library, f"{name}Config")(**options)))
    model.save_pretrained(str(tmp_path))
    hidden = model(paddle.to_tensor([IDS]), return_dict=True).last_hidden_state[0]
    expected = hidden.numpy() @ model.get_input_embeddings().weight.numpy().T
    assert_logits(Engine.from_pretrained(tmp_path), expected)
    assert_logits(Engine.from_model(model), expected)


def test_an_untied_model_without_a_head_is_refused(saved):
    with pytest.raises(CheckpointError, match=r"missing tensor lm_head\.weight"):
        Engine.from_model(saved["llama"][1].llama)


def test_an_old_config_of_constructor_arguments(saved, tmp_path):
    (edited(saved, "opt", tmp_path) / "config.json").unlink()
    config = {"init_class": "OPTForCausalLM", "init_args": [OPT | {"init_class": "OPTModel"}]}
    (tmp_path / "model_config.json").write_text(json.dumps(config))
    assert_logits(Engine.from_pretrained(tmp_path), reference_logits(saved["opt"][1], IDS))


@pytest.mark.parametrize("family", ["opt", "llama"])
def test_greedy_tokens_and_eos(saved, tmp_path, family):
    model = saved[family][1]
    ids = paddle.to_tensor([IDS[:9]])
    mask = paddle.ones_like(ids)
    tokens = model.generate(ids, attention_mask=mask, decode_strategy="greedy_search", max_new_tokens=8)[0][0].tolist()
    params = SamplingParams(max_new_tokens=8)
    assert Engine.from_pretrained(saved[family][0]).generate([IDS[:9]], params)[0].token_ids == tokens
    other = random_model(family)
    other.generation_config.eos_token_id = tokens[4]
    other.save_pretrained(str(tmp_path))
    for engine in (Engine.from_pretrained(tmp_path), Engine.from_model(other)):
        assert engine.generate([IDS[:9]], params)[0].token_ids == tokens[: tokens.index(tokens[4]) + 1]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"alibi": True}, "alibi is True"),
        ("llama", {"use_long_sequence_strategies": True}, "use_long_sequence_strategies"),
        ("llama", {"rope_scaling_type": "yarn"}, "rope_scaling_type is 'yarn'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling is"),
        ("llama", {"quantization_config": {"weight_quantize_algo": "nf4"}}, "weight_quantize_algo is 'nf4'"),
        ("llama", {"num_key_value_heads": 3}, r"llama\.layers\.0\.self_attn\.k_proj\.weight has shape"),
        ("llama", {"model_type": "mistral"}, "PaddleNLP checkpoint of the family 'mistral'"),
        ("opt", {"hidden_act": "tanh"}, "hidden_act is 'tanh'"),
        ("opt", {"intermediate_size": "many"}, "intermediate_size is 'many'"),
        ("opt", {"num_hidden_layers": 1}, r"unexpected tensors opt\.decoder\.layers\.1"),
        ("opt", {"model_type": ABSENT, "architectures": ["BloomForCausalLM"]}, "family 'BloomForCausalLM'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(saved, tmp_path, family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        Engine.from_pretrained(edited(saved, family, tmp_path, **changes))


def test_paddlenlp_weights_with_a_transformers_config(saved, tmp_path):
    model = saved["llama"][1]
    theirs = LLAMA | {"model_type": "llama", "transformers_version": "5"}
    (edited(saved, "llama", tmp_path) / "config.json").write_text(json.dumps(theirs))
    assert_logits(Engine.from_pretrained(tmp_path), reference_logits(model, IDS))


def test_a_fused_tensor_that_does_not_split_is_refused():
    model = random_model("llama", **FUSED)
    model.config.num_key_value_heads = 3
    with pytest.raises(CheckpointError, match=r"qkv_proj\.weight has shape \[60, 100\], which does not split"):
        Engine.from_model(model)


def test_another_family_is_refused(library, tmp_path):
    model = library.GPTForCausalLM(library.GPTConfig(**OPT))
    model.save_pretrained(str(tmp_path))
    for load, source in ((Engine.from_model, model), (Engine.from_pretrained, tmp_path)):
        with pytest.raises(CheckpointError, match="PaddleNLP checkpoint of the family 'gpt'"):
            load(source)


def test_blip2_from_a_photograph_and_text(library, tmp_path):
    model = random_model("blip-2")
    pixels = library.BlipImageProcessor(size={"height": 21, "width": 21}, image_std=[0.2, 0.3, 0.4])
    processor = library.Blip2Processor(pixels, gpt_tokenizer(tmp_path))
    inputs = processor(images=PHOTO, text="the keeper of", return_tensors="pd")
    expected = reference_logits(model, inputs["input_ids"][0].tolist(), pixel_values=inputs["pixel_values"])
    before = pixels.to_dict()
    live = Engine.from_model(model, processor)
    assert pixels.to_dict() == before
    for part in (model, processor):
        part.save_pretrained(str(tmp_path / "saved"))
    live.export(tmp_path / "export")
    for engine in (live, Engine.from_pretrained(tmp_path / "saved"), Engine.from_pretrained(tmp_path / "export")):
        assert_logits(engine, expected, Prompt(text="the keeper of", images=[PHOTO]))


def test_a_live_model_is_left_unchanged_and_is_not_needed_afterwards(tmp_path):
    model, tokenizer = random_model("llama", **FUSED), llama_tokenizer(tmp_path)
    tokenizer.add_bos_token = False
    expected = reference_logits(model, tokenizer("the keeper")["input_ids"])
    model.train()

    def state():
        parameters = {key: (it.numpy().tobytes(), it.stop_gradient) for key, it in model.state_dict().items()}
        return parameters, model.config.to_json_string(), model.training, dict(tokenizer.init_kwargs)

    before = state()
    Engine.from_model(model, tokenizer, "int4")
    engine = Engine.from_model(model, tokenizer, step_tokens=2)
    assert state() == before
    for parameter in model.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    engine.export(tmp_path / "export")
    for each in (engine, Engine.from_pretrained(tmp_path / "export")):
        assert_logits(each, expected, "the keeper")


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("opt", {}, {"target_modules": [".*v_proj", ".*linear1"], "trainable_bias": "all"}),
        ("llama", FUSED, {"target_modules": [".*_proj"], "rslora": True, "trainable_modules": [".*norm.*"]}),
    ],
)
def test_a_lora_folder_is_merged(library, tmp_path, family, sizes, options):
    model, peft, random = random_model(family, **sizes), sys.modules["paddlenlp.peft"], np.random.default_rng(1)
    model.save_pretrained(str(tmp_path / "base"))
    config = peft.LoRAConfig(r=3, dtype="float32", base_model_name_or_path=str(tmp_path / "base"), **options)
    lora = peft.LoRAModel(model, config)
    lora.mark_only_lora_as_trainable()
    for parameter in lora.get_trainable_state_dict().values():
        parameter.set_value(parameter.numpy() + 0.1 * random.standard_normal(parameter.shape, np.float32))
    lora.eval()
    lora.save_pretrained(str(tmp_path / "lora"))
    expected = reference_logits(lora.model, IDS)
    assert_logits(Engine.from_pretrained(tmp_path / "lora"), expected)

    base, other = in_transformers_spelling(read_checkpoint(tmp_path / "base")), tmp_path / "as_transformers"
    other.mkdir()
    (other / "config.json").write_text(json.dumps(base.config.values))
    save_file({key: base.tensors.read(key).copy() for key in base.tensors.entries}, other / "model.safetensors")
    assert_logits(Engine.from_pretrained(other, adapter=tmp_path / "lora"), expected)
    edit_json(tmp_path / "lora" / "lora_config.json", pissa=True)
    with pytest.raises(CheckpointError, match="pissa is set"):
        Engine.from_pretrained(tmp_path / "lora")


def test_from_model_names_a_wrong_argument(saved, tmp_path):
    folder, model = saved["llama"]
    with pytest.raises(RequestError, match=r"not str\. Give a name or a folder to from_pretrained"):
        Engine.from_model(str(folder))
    with pytest.raises(RequestError, match=r"The tokenizer must be .* not dict"):
        Engine.from_model(model, {})
    peft = sys.modules["paddlenlp.peft"]
    lora = peft.LoRAModel(random_model("opt"), peft.LoRAConfig(target_modules=[".*q_proj"], dtype="float32"))
    with pytest.raises(RequestError, match="A LoRAModel is not supported"):
        Engine.from_model(lora)
    with pytest.raises(CheckpointError, match=r"unexpected tensors .*lora_A"):
        Engine.from_model(lora.model)
    with pytest.raises(RequestError, match="weights"):
        Engine.from_model(model, weights="int3")
    tokenizer = gpt_tokenizer(tmp_path)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(CheckpointError, match="GPTTokenizer cannot save its files"):
        Engine.from_model(model, tokenizer)


PIECES = [
    " ",
    "  ",
    "\t",
    "\n",
    "\xa0",
    "the",
    " keeper",
    "'s",
    "'S",
    " .",
    "2024",
    "é",
    "e\u0301",
    "日本語",
    "👩‍🔬",
    "▁",
]
PIECES += ["<s>", "</s>", "<pad>", "<unk>", "<tool>", "<|eot_id|>", "<|reserved_special_token_7|>", "[x]"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text("abehkt 0,?", max_size=5), min_size=1, max_size=10).map("".join)


def with_added_tokens(tokenizer):
    tokenizer.add_tokens(["[x]"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    return tokenizer


TOKENIZERS = {
    "opt": gpt_tokenizer,
    "prefix space": lambda folder: with_added_tokens(gpt_tokenizer(folder, add_prefix_space=True, add_bos_token=False)),
    "llama": llama_tokenizer,
    "llama with EOS": lambda folder: with_added_tokens(llama_tokenizer(folder, add_eos_token=True, pad_token="<pad>")),
    "symbols": lambda folder: llama_tokenizer(
        folder, {"user_defined_symbols": ["[x]", "<tool>"], "remove_extra_whitespaces": True}
    ),
    "llama3": llama3_tokenizer,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokenizers_give_paddlenlp_ids(tmp_path, kind):
    made = TOKENIZERS[kind](tmp_path)
    made.save_pretrained(str(tmp_path / "saved"))
    reference, tokenizer = type(made).from_pretrained(str(tmp_path / "saved")), load_tokenizer(tmp_path / "saved")

    @settings(max_examples=100)
    @given(TEXTS.filter(len))
    @example(" the </s> keeper  [x] of<tool> <s>\n")
    def check(text):
        assert tokenizer.encode(text) == reference(text)["input_ids"]

    check()
    assert tokenizer.decode(reference("the café of 日本")["input_ids"]).strip() == "the café of 日本"


TEMPLATE = {
    "system": "{{ system | default('Be kind.') }}\n",
    "conversation": ["<s>[{{ index }}{% if is_first %}!{% endif %}] {{ user }}\n", " {{ bot }}</s>"],
    "query": "<s>[{{ index }}/{{ length }}] {{ query }}{% if not is_training %} Answer:{% endif %}\n",
}


def as_messages(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def test_chat_templates(saved, tmp_path):
    made = llama_tokenizer(tmp_path)
    made.init_chat_template(TEMPLATE)
    made.save_pretrained(str(tmp_path / "saved"))
    reference = type(made).from_pretrained(str(tmp_path / "saved"))
    engine = Engine.from_model(saved["llama"][1], reference)
    system = {"role": "system", "content": "Be brief."}
    for messages, turns, context in [
        (as_messages("a"), [["a"]], {}),
        (as_messages("a", "b", "c {{ 1 }}", "d", "e"), [["a", "b"], ["c {{ 1 }}", "d"], ["e"]], {}),
        ([system, *as_messages("a")], [["a"]], {"system": "Be brief."}),
    ]:
        expected = reference.apply_chat_template(turns, context_data=context)["input_ids"]
        assert engine.chat_prompt(messages).token_ids == expected
    with pytest.raises(RequestError, match="must take turns"):
        engine.chat_prompt(as_messages("a", "b"))
    edit_json(tmp_path / "saved" / "chat_template.json", system="Be kind.", conversation=None)
    tokenizer = load_tokenizer(tmp_path / "saved")
    with pytest.raises(RequestError, match="no place for a system message"):
        render_chat(tokenizer, [system, *as_messages("a")])
    with pytest.raises(RequestError, match="no form for earlier turns"):
        render_chat(tokenizer, as_messages("a", "b", "c"))
