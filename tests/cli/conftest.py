import shutil

import pytest

from paddle_infer.checkpoint.source import find_folder
from tests.support.checkpoints import save_tiny
from tests.support.oracle import SMOLLM2


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Random weights behind SmolLM2's tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("talker")
    save_tiny(folder, "llama", vocab_size=49152, max_position_embeddings=128, tie_word_embeddings=False)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_folder(SMOLLM2) / name, folder / name)
    return folder
