"""Published weights against Transformers."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from paddle_infer import Engine, SamplingParams
from tests.support.devices import native
from tests.support.oracle import GPT2, SMOLLM2, load_reference, reference_logits, relative_error

TEXTS = [
    "The lighthouse keeper climbed the stairs each night, trimmed the wick, wound the clockwork that turned the "
    "lens, and wrote the wind and the passing ships into a book that nobody had ever asked to read. One morning",
    "def fibonacci(n):",
    "Hi",
]
TOLERANCE = 2e-5
PHI = "microsoft/phi-1_5"


def assert_matches(engine, reference, name, as_text=True):
    prompts = AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    given = TEXTS if as_text else prompts
    results = engine.generate(given, SamplingParams(max_new_tokens=12, ignore_eos=True))
    for prompt, logits, result in zip(prompts, engine.logits(given), results, strict=True):
        # If each token is the oracle's best after those before it, the greedy sequences are equal.
        expected = reference_logits(reference, prompt + result.token_ids[:-1])
        assert relative_error(logits, expected[: len(prompt)]) < TOLERANCE
        assert result.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()


@pytest.fixture(scope="module")
def gpt2():
    return load_reference(GPT2)


def test_smollm2(smollm2, device):
    reference = load_reference(SMOLLM2)
    assert_matches(
        smollm2 if device == "cpu" else Engine.from_pretrained(SMOLLM2, "float32", "cuda"), reference, SMOLLM2
    )
    assert_matches(Engine.from_pretrained(SMOLLM2, "float32", "portable"), reference, SMOLLM2)


def test_gpt2(gpt2):
    assert_matches(Engine.from_pretrained(GPT2, "float32", native()), gpt2, GPT2)


@pytest.mark.skipif(
    not os.environ.get("PADDLE_INFER_TEST_LARGE"), reason="set PADDLE_INFER_TEST_LARGE=1: 2.8 GB to get"
)
def test_phi_1_5():
    assert_matches(Engine.from_pretrained(PHI, "float32", native()), load_reference(PHI), PHI)


def test_gpt2_rekeyed_as_opt(gpt2, tmp_path):
    source = gpt2.transformer.state_dict()
    state = {
        "embed_tokens.weight": source["wte.weight"],
        "embed_positions.weight": torch.cat([torch.ones(2, 768), source["wpe.weight"]]),
    }
    names = {"ln_1": "self_attn_layer_norm", "ln_2": "final_layer_norm", "attn.c_proj": "self_attn.out_proj"}
    names |= {"mlp.c_fc": "fc1", "mlp.c_proj": "fc2"}
    for kind in ("weight", "bias"):
        state[f"final_layer_norm.{kind}"] = source[f"ln_f.{kind}"]
        for layer in range(12):
            state |= {
                f"layers.{layer}.{new}.{kind}": source[f"h.{layer}.{old}.{kind}"].t() for old, new in names.items()
            }
            parts = source[f"h.{layer}.attn.c_attn.{kind}"].t().chunk(3)
            state |= {f"layers.{layer}.self_attn.{x}_proj.{kind}": p.clone() for x, p in zip("qkv", parts, strict=True)}
    weights = tmp_path / "model.safetensors"
    save_file({f"model.decoder.{key}": value.contiguous() for key, value in state.items()}, weights)
    config = {"vocab_size": 50257, "max_position_embeddings": 1024, "activation_function": "gelu_new"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "opt", **config}))
    engine = Engine.from_pretrained(tmp_path, "float32", native())
    weights.unlink()  # pytest keeps the folders of past runs.
    assert_matches(engine, gpt2, GPT2, as_text=False)
