"""The loopback store answers Paddle's client as Paddle's own store does."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle.base.core import TCPStore

from paddle_infer.runtime.parallel.rendezvous import Rendezvous

_CALLS = st.tuples(st.just("add"), st.sampled_from("ab"), st.integers(-(2**40), 2**40)) | st.tuples(
    st.just("set"), st.sampled_from(["c", "d/é"]), st.text(max_size=200)
)


@pytest.fixture
def rendezvous():
    store = Rendezvous()
    yield store
    store.close()


def connect(rendezvous):
    host, port = rendezvous.address.split(":")
    assert host == "127.0.0.1"
    return TCPStore(host, int(port), False, 2, 10)


def test_it_answers_as_paddles_store(rendezvous):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    ours, theirs = connect(rendezvous), TCPStore("127.0.0.1", port, True, 1, 10)

    @settings(max_examples=20)
    @given(_CALLS)
    def check(call):
        name, key, value = call
        assert getattr(ours, name)(key, value) == getattr(theirs, name)(key, value)
        assert ours.get(key) == theirs.get(key)

    check()


def test_a_reader_waits_for_a_writer_after_the_port_has_closed(rendezvous):
    reader, writer = connect(rendezvous), connect(rendezvous)
    rendezvous.stop_listening()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(rendezvous.address.split(":"))
    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(reader.get, "key")
        writer.set("key", "value")
        assert read.result() == b"value"
