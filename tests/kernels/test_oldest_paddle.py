"""The ops on the oldest Paddle that setup.py accepts, which `make test` puts into the environment's folder."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from custom_ops import build
from tests.support.command import ROOT, run_python
from tests.support.oracle import random_prompts, reference_greedy, reference_logits, relative_error

[OLDEST] = re.findall(r'^OLDEST_PADDLE, \w+ = "(.+?)"', (ROOT / "setup.py").read_text(), re.MULTILINE)
PACKAGES = Path(sys.prefix) / "oldest-paddle"
OBJECTS = ROOT / "build" / "objects"

# min_new_tokens edits the logits in place, which this Paddle hands over as read-only.
GENERATE = """
import json, pathlib, sys
import paddle
from paddle_infer import Engine, SamplingParams
from paddle_infer.ops import library

checkpoint, folder, prompt = sys.argv[1], pathlib.Path(sys.argv[2]), json.loads(sys.argv[3])
library._FOLDER = folder
loaded = Engine.from_pretrained(checkpoint, "float32", "cpu", threads=1)
loaded.export(folder / "export")
answers = [
    (engine.generate([prompt], SamplingParams(max_new_tokens=4, min_new_tokens=4))[0].token_ids,
     engine.logits([prompt])[0].tolist())
    for engine in (loaded, Engine.from_pretrained(folder / "export", threads=1))
]
print(json.dumps([paddle.__version__, answers]))
"""


@pytest.mark.skipif(not PACKAGES.exists(), reason="`make test` installs the oldest Paddle")
def test_the_ops_build_and_give_transformers_answers(tiny_folder, tiny_reference, tmp_path):
    build.build_library(PACKAGES / "paddle", tmp_path / f"libpaddle_infer_ops-{OLDEST}.so", OBJECTS)
    for_a_gpu = [build.Unit(unit.source, (*unit.flags, "-O0")) for unit in build.gpu_glue_units(PACKAGES / "paddle")]
    build.compile_units(build.default_compiler(), for_a_gpu, OBJECTS)
    [prompt] = random_prompts([35])
    outcome = run_python("-c", GENERATE, tiny_folder, tmp_path, json.dumps(prompt), PYTHONPATH=str(PACKAGES))
    assert outcome.code == 0, outcome.err
    version, answers = json.loads(outcome.out)
    assert version == OLDEST and len(answers) == 2
    for tokens, logits in answers:
        assert tokens == reference_greedy(tiny_reference, prompt, 4)
        assert relative_error(np.array(logits), reference_logits(tiny_reference, prompt)) < 2e-5
