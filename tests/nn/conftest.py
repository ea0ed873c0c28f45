import pytest

from paddle_infer import FusedCausalLM


@pytest.fixture(scope="module", params=["cpu", "portable"])
def layer(request, tiny_folder):
    return FusedCausalLM.from_pretrained(tiny_folder, backend=request.param, threads=1)
