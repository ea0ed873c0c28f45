"""Small random T5 checkpoints with a tokenizer, and Transformers' answers for them."""

import random
import string
from itertools import repeat

import numpy as np
import torch
import transformers

from paddle_infer.batch import ModelInputs, Run, blocks_for

# The heads together are wider than the model, and the buckets end well within a test's prompts.
TINY_T5 = {
    "model_type": "t5",
    "d_model": 42,
    "d_kv": 10,
    "num_heads": 5,
    "d_ff": 67,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 12,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 0,
}
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def t5_tokenizer():
    words = ["▁the", "▁a", "▁is", "▁of", "▁cat", "in", "on", "at", "▁yes", "▁no"]
    pieces = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, *words]
    specials = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    scored = [(piece, -3 - index / 100) for index, piece in enumerate(pieces)]
    return transformers.T5Tokenizer(
        vocab=[*specials, *scored, ("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)], extra_ids=2
    )


def randomise_t5(model, seed=0):
    """Scores are not scaled, so the queries are small. A model whose output is not scaled gets a head of its own."""
    if not model.config.scale_decoder_outputs:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.data = 1 + 0.2 * noise
        elif name == "shared.weight" or "relative_attention_bias" in name:
            parameter.data = noise
        else:
            parameter.data = noise * (0.5 if name.endswith(".q.weight") else 1.5) / parameter.shape[1] ** 0.5


def save_t5(folder, **options):
    """The first T5, or with `**FLAN` a Flan-T5. Returns Transformers' (model, tokenizer)."""
    tokenizer = t5_tokenizer()
    config = transformers.AutoConfig.for_model(**TINY_T5 | {"vocab_size": len(tokenizer) + 3} | options)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    randomise_t5(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def reference_t5_logits(model, prompt, decoder_ids):
    """`prompt` is token ids, or what BLIP-2's processor gives. `decoder_ids` begin with the start token."""
    inputs = {"input_ids": torch.tensor([prompt])} if isinstance(prompt, list) else prompt
    if isinstance(model, transformers.Blip2ForConditionalGeneration) and "pixel_values" not in inputs:
        model = model.language_model
    return model(**inputs, decoder_input_ids=torch.tensor([decoder_ids])).logits[0].float().numpy()


def runner_logits(runner, prompts, answers, embeds=None):
    """Encodes the prompts as one pack, and feeds the answers in two steps, of which the second has one token each."""
    lengths = [len(tokens) for tokens in (*prompts, *answers)]
    free = list(range(sum(map(blocks_for, lengths))))
    cache = runner.new_cache(len(free))
    random.Random(0).shuffle(free)
    tables = [[free.pop() for _ in range(blocks_for(length))] for length in lengths]
    cross_tables, tables = tables[: len(prompts)], tables[len(prompts) :]
    encoded = [Run(*each, 0, ModelInputs(embeds)) for each in zip(prompts, repeat(0), cross_tables)]
    runner.encode(encoded, cache)
    runs = [
        Run(answer[:-1], 0, table, len(answer) - 1, cross_blocks=prompt.blocks, cross_length=len(prompt.token_ids))
        for answer, table, prompt in zip(answers, tables, encoded, strict=True)
    ]
    first = np.split(runner.run(runs, cache).copy(), np.cumsum([run.logit_rows for run in runs[:-1]], dtype=int))
    runs = [
        run._replace(token_ids=answer[-1:], past_length=len(answer) - 1, logit_rows=1)
        for run, answer in zip(runs, answers, strict=True)
    ]
    return [np.vstack(rows) for rows in zip(first, runner.run(runs, cache), strict=True)]
