from unittest import mock

import pytest

from paddle_infer.runtime import program


@pytest.fixture(scope="module", autouse=True)
def quick_tracing():
    """Paddle records the Python stack for each op that it traces, which under pytest takes most of an export's time."""
    with mock.patch.object(program, "_save", mock.patch("sys.tracebacklimit", 1, create=True)(program._save)):
        yield
