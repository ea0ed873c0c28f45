"""With the option, a checkpoint's sampling settings replace OpenAI's defaults."""

import json
import shutil

import pytest

from paddle_infer import Engine
from tests.support.server import CHAT, COMPLETIONS, LocalServer, user

SAMPLING = {"temperature": 2.5, "top_k": 3, "repetition_penalty": 1.5}  # Hotter than a request may ask for.


@pytest.mark.parametrize("do_sample", [True, False])
def test_the_checkpoint_sets_what_a_request_leaves_out(folder, engine, tmp_path, do_sample):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text(json.dumps(SAMPLING | {"do_sample": do_sample, "eos_token_id": 2}))
    defaults = SAMPLING if do_sample else SAMPLING | {"temperature": 0}
    with LocalServer(Engine.from_pretrained(copy, "fp32", "cpu", generation_config=True)) as server:

        def answer(path, **body):
            status, reply = server.ask(path, body | {"max_tokens": 12, "seed": 5, "return_token_ids": True})
            assert status == 200, reply
            return json.loads(reply)["choices"][0]["token_ids"]

        def expected(prompt, **fields):
            return engine.generate([prompt], max_new_tokens=12, seed=5, **defaults | fields)[0].token_ids

        assert answer(COMPLETIONS, prompt="ab") == answer(COMPLETIONS, prompt="ab", top_k=None) == expected("ab")
        assert answer(CHAT, messages=user("ab")) == expected(engine.chat_prompt(user("ab")))
        own = {"temperature": 1, "top_k": 0, "repetition_penalty": 1}
        assert answer(COMPLETIONS, prompt="ab", **own) == expected("ab", **own) != expected("ab")
        assert answer(COMPLETIONS, prompt="ab", num_beams=2) == expected("ab", num_beams=2, temperature=0)
