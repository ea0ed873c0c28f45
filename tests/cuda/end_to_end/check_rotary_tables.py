"""Both of Phi-3's rotary tables on the backend `cuda`, in prompts and in replayed decoding steps."""

from paddle_infer import Engine
from tests.cuda.emulation_counts import graph_launches
from tests.support.phi3 import assert_follows_the_switch, save_phi3


def test_each_sequence_takes_its_own_table(tmp_path):
    reference, before = save_phi3(tmp_path), graph_launches()
    engine = Engine.from_pretrained(tmp_path, "float32", "cuda", cache_bytes=1 << 20)
    assert_follows_the_switch(engine, reference)
    assert graph_launches() > before
