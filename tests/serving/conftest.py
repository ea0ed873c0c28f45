import json

import pytest

from paddle_infer import Engine
from tests.generation.byte_tokenizers import VOCAB_SIZE, byte_level
from tests.support.oracle import TINY_LLAMA, random_model
from tests.support.server import LocalServer

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}{{ message.name }}:{{ message.content }}\n{% endfor %}"
    "<s>assistant:"
)


@pytest.fixture(scope="session")
def reference():
    return random_model("llama", **TINY_LLAMA | {"vocab_size": VOCAB_SIZE, "eos_token_id": 2})


@pytest.fixture(scope="session")
def folder(reference, tmp_path_factory):
    """Random weights behind a byte-level tokenizer, so that many tokens are parts of characters."""
    folder = tmp_path_factory.mktemp("served")
    reference.save_pretrained(folder)
    byte_level().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return Engine.from_pretrained(folder, "float32", "cpu")


@pytest.fixture(scope="module")
def running_server(engine):
    with LocalServer(engine) as server:
        yield server


@pytest.fixture
def server(running_server):
    yield running_server
    running_server.wait_until_idle()


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
