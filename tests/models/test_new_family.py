"""Runs the example of docs/contributing.md."""

import re
from pathlib import Path

from paddle_infer import Engine
from paddle_infer.models.loader import FAMILIES
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts, reference_logits, relative_error


def test_the_example_gives_transformers_logits(tmp_path, monkeypatch):
    [example] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/contributing.md").read_text(), re.S
    )
    exec(example, names := {})
    monkeypatch.setitem(FAMILIES, "smollm3", names["smollm3"])
    reference = random_model("smollm3", **TINY_LLAMA, no_rope_layer_interval=2, pad_token_id=0)
    reference.save_pretrained(tmp_path)
    [prompt] = random_prompts([40])
    [logits] = Engine.from_pretrained(tmp_path, "float32", threads=1).logits([prompt])
    assert relative_error(logits, reference_logits(reference, prompt)) < 2e-5
