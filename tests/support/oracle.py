"""Transformers as the oracle: eager attention, float32."""

import numpy as np
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

TINY_LLAMA = {
    "vocab_size": 211,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 512,
}


def random_model(model_type, seed=0, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    return randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval(), seed)


def randomize(model, seed=0):
    """Every parameter is random, norms and biases too, so that none can be misplaced unnoticed."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * 1.5 / parameter.shape[1] ** 0.5
        else:
            parameter.data = 0.2 * noise + name.endswith("weight")
    return model


def load_reference(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def reference_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].numpy()


def reference_greedy(model, token_ids, count):
    """`count` tokens, EOS or not."""
    tokens = list(token_ids)
    for _ in range(count):
        tokens.append(int(reference_logits(model, tokens)[-1].argmax()))
    return tokens[len(token_ids) :]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def random_prompts(lengths, vocab_size=TINY_LLAMA["vocab_size"], seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(vocab_size, size=length).tolist() for length in lengths]
