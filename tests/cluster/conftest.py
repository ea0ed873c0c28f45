import pytest

from tests.support.private_network import private_network
from tests.support.vision import build


@pytest.fixture(scope="session")
def captioner(tmp_path_factory):
    """Random weights, with a tokenizer and a chat template. It continues plain text too."""
    folder = tmp_path_factory.mktemp("captioner")
    build("idefics3", folder)
    return folder


@pytest.fixture(scope="module")
def loopback_only(captioner):
    with private_network():
        yield
