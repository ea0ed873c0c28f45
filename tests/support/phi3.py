"""A small Phi-3 whose switch of rotary tables is near."""

import copy

from paddle_infer import SamplingParams
from tests.support.oracle import (
    TINY_LLAMA,
    random_model,
    random_prompts,
    reference_greedy,
    reference_logits,
    relative_error,
)

SWITCH = 40
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [1.7, 6.0, 30.0],
}
_CONFIG = TINY_LLAMA | {
    "head_dim": 8,
    "original_max_position_embeddings": SWITCH,
    "rope_parameters": LONGROPE,
    "pad_token_id": None,
    "eos_token_id": 2,
}
# As they grow, the first and the third cross the switch in different steps. The last two start beyond it.
PROMPTS = random_prompts([SWITCH - 2, 3, SWITCH, SWITCH + 1, SWITCH + 27])


def save_phi3(folder, **options):
    model = random_model("phi3", **copy.deepcopy(_CONFIG | options))
    model.save_pretrained(folder)
    return model


def greedy(count, **settings):
    return SamplingParams(max_new_tokens=count, ignore_eos=True, **settings)


def assert_follows_the_switch(engine, reference):
    for prompt, logits in zip(PROMPTS, engine.logits(PROMPTS), strict=True):
        assert relative_error(logits, reference_logits(reference, prompt)) < 2e-5
    for prompt, result in zip(PROMPTS, engine.generate(PROMPTS, greedy(6)), strict=True):
        assert result.token_ids == reference_greedy(reference, prompt, 6)
