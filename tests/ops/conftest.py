import pytest

from paddle_infer.ops.library import load_native_ops


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    """The count would otherwise be whatever the last engine left, which is mostly one."""
    load_native_ops(threads=2)
