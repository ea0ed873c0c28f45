import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.selection import select_backend
from paddle_infer.specs import CrossAttentionSpec


def attend(backend_name, spec, queries, memory, spans):
    backend = select_backend(backend_name)
    op = backend.cross_attention(spec, backend.new_weights("float32"))
    return op(as_tensor(queries), as_tensor(memory), as_tensor(np.array(spans, np.int32))).numpy()


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@given(
    heads=st.integers(1, 3),
    head_size=st.sampled_from([5, 16, 96]),
    runs=st.lists(st.tuples(st.integers(1, 110), st.integers(0, 40), st.integers(0, 150)), min_size=1, max_size=3),
)
def test_each_token_attends_to_its_own_span(backend, heads, head_size, runs):
    spans = [(first, count) for tokens, first, count in runs for _ in range(tokens)]
    random = np.random.default_rng(0)
    queries = random.normal(size=(len(spans), heads, head_size)).astype(np.float32)
    memory = random.normal(size=(190, 2, heads, head_size)).astype(np.float32)
    expected = np.zeros(queries.shape)
    for token, (first, count) in enumerate(spans):
        keys, values = memory[first : first + count].swapaxes(0, 1)
        weights = np.exp(np.einsum("hd,khd->kh", queries[token], keys) / head_size**0.5)
        expected[token] = np.einsum("kh,khd->hd", weights / weights.sum(0), values)
    spec = CrossAttentionSpec(heads, head_size)
    actual = attend(backend, spec, queries.reshape(len(spans), -1), memory.reshape(190, -1), spans)
    np.testing.assert_allclose(actual, expected.reshape(len(spans), -1), atol=1e-5)


@pytest.mark.parametrize("span", [(-1, 2), (0, -1), (2, 2), (2**31 - 1, 2)])
def test_a_span_outside_the_memory_is_refused(span):
    with pytest.raises(Exception, match="span 0 is outside the memory"):
        attend("cpu", CrossAttentionSpec(1, 4), np.ones((1, 4), np.float32), np.ones((3, 8), np.float32), [span])
