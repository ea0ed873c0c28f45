import pytest

from tests.support.private_network import private_network


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    with private_network():
        yield
