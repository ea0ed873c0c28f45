"""What one client does must not hold up the others. The tests count steps, tokens and tiles, not seconds."""

import contextlib
import errno
import json
import shutil
import signal
import socket
import threading
from unittest import mock

import pytest

from paddle_infer import Engine
from paddle_infer.processing import tokenizer
from paddle_infer.serving import connections, endpoints
from tests.serving.conftest import TEMPLATE
from tests.support.server import (
    CHAT,
    COMPLETIONS,
    PATIENCE,
    Brake,
    LocalServer,
    assert_error,
    reply_on,
    user,
    wait_for,
)

SHORT = {"prompt": "ab", "max_tokens": 4, "ignore_eos": True, "seed": 1}
CONTEXT = 131_072


@pytest.fixture(scope="module")
def long_context(folder, tmp_path_factory):
    """Its template loops almost for ever on the message "loop"."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("long") / "model")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'loop' %}" + loops + "{% endif %}" + TEMPLATE
    (copy / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return Engine.from_pretrained(copy, "float32", "cpu")


@contextlib.contextmanager
def preparation_held(is_held):
    """Within the block, the requests whose fields satisfy `is_held` stay in their thread. Gives the list of them."""
    held, released, prepare = [], threading.Event(), endpoints.prepare

    def holding(fields, *others):
        if is_held(fields):
            held.append(fields)
            assert released.wait(PATIENCE)
        return prepare(fields, *others)

    with mock.patch.object(endpoints, "prepare", holding):
        try:
            yield held
        finally:
            released.set()


def test_a_short_request_shares_the_steps_of_a_wide_one(server, engine):
    wide_body = {"prompt": [[5, 6 + n] for n in range(64)], "n": 16, "max_tokens": 8, "ignore_eos": True, "seed": 1}
    with Brake(engine) as brake:
        wide = server.start(COMPLETIONS, wide_body)
        brake.allow(1)
        brake.wait_for_step(2)
        short = server.start(COMPLETIONS, SHORT)
        server.wait_for_submissions(2)
        brake.allow(1 + SHORT["max_tokens"])  # The step that had begun, and one for each token.
        assert json.loads(reply_on(short)[1])["usage"]["completion_tokens"] == 4
        server.wait_for_submissions(1)
    assert json.loads(reply_on(wide)[1])["usage"]["completion_tokens"] == 64 * 16 * 8


def test_the_prefix_cache_keeps_the_prompts_of_users_who_take_turns(long_context):
    with LocalServer(long_context) as server:
        computed = []
        for turn in range(2):
            before = server.metric("computed_tokens_total")
            for name in range(6):
                server.ask(COMPLETIONS, {"prompt": [10 + name] * 900 + [5 + turn], "max_tokens": 1})
            computed.append(server.metric("computed_tokens_total") - before)
    assert computed == [6 * 901, 6 * (901 - 900 // 32 * 32)]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, lambda: {"prompt": "the cat " * 1_000_000}),
        (COMPLETIONS, lambda: {"prompt": [100] * 900_000}),
        (COMPLETIONS, lambda: {"prompt": ["the cat " * 8000] * 63 + ["the cat " * 500_000]}),
        (CHAT, lambda: {"messages": user("the cat " * 1_000_000)}),
        (CHAT, lambda: {"messages": user("the cat " * 250) * 2000}),
    ],
    ids=["text", "ids", "the last of many", "one message", "many messages"],
)
def test_megabytes_of_prompt_are_refused_after_about_one_context_is_tokenized(long_context, path, body):
    tokens, encoding = [], tokenizer._encoding

    def counting(*arguments, **options):
        tokens.append(len(encoded := encoding(*arguments, **options)))
        return encoded

    with LocalServer(long_context) as server, mock.patch.object(tokenizer, "_encoding", counting):
        assert_error(server.ask(path, body()), 400, str(CONTEXT), code="context_length_exceeded")
    assert sum(tokens) < 2 * CONTEXT


def test_no_smaller_body_waits_for_huge_ones(server):
    with preparation_held(lambda fields: len(fields.prompt) > 1000) as held:
        huge = [server.start(COMPLETIONS, {"prompt": "?" * 4_000_000}) for _ in range(3)]
        wait_for(lambda: len(held) >= 2)
        for size in (5000, 1_000_000):
            assert server.ask(COMPLETIONS, SHORT | {"user": "?" * size})[0] == 200
    assert [reply_on(each)[0] for each in huge] == [400] * 3


def test_a_template_that_loops_fails_only_its_own_request(long_context):
    with LocalServer(long_context) as server:
        with preparation_held(lambda fields: fields.messages == user("loop")) as held:
            looping = server.start(CHAT, {"messages": user("loop")})
            wait_for(lambda: held)
            assert server.ask("/health")[0] == server.ask(CHAT, {"messages": user("a"), "max_tokens": 1})[0] == 200
        assert_error(reply_on(looping), 400, "chat template", "limit of 1,000,", "loop iterations")
        assert server.ask(CHAT, {"messages": user("a"), "max_tokens": 1})[0] == 200


def test_a_shutdown_does_not_wait_for_a_template(engine):
    server = LocalServer(engine, shutdown_timeout=0.01, client_timeout=1)
    with preparation_held(lambda _: True) as held, server:
        connection = server.start(CHAT, {"messages": user("a")})
        wait_for(lambda: held)
        server.uvicorn.handle_exit(signal.SIGTERM, None)
        assert_error(reply_on(connection), 503, code="shutting_down")


def raw_connection(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


def test_connections_that_never_finish_their_headers_are_ended(engine):
    with LocalServer(engine, client_timeout=0.3) as server, contextlib.ExitStack() as stack:
        brake = stack.enter_context(Brake(engine))
        answered = server.start(COMPLETIONS, SHORT)
        brake.wait_for_step(1)
        reused = stack.enter_context(contextlib.closing(server.start("/health")))
        reused.getresponse().read()
        reused.sock.sendall(b"\r\n")
        silent, stalled, trickling = (stack.enter_context(raw_connection(server)) for _ in range(3))
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost:")
        trickling.sendall(b"GET /health HTTP/1.1\r\nName: ")
        with pytest.raises(ConnectionError):
            wait_for(lambda: trickling.sendall(b"a"))
        assert [each.recv(1) for each in (silent, stalled, reused.sock)] == [b""] * 3
        brake.allow()
        assert reply_on(answered)[0] == 200  # It was open for longer than any of them.


def test_a_shortage_of_descriptors_costs_idle_connections_and_one_line(engine, caplog):
    connections._warn_of_descriptors.cache_clear()
    with mock.patch.object(connections, "max_connections", lambda: 4), LocalServer(engine) as server:
        with contextlib.ExitStack() as stack:
            brake = stack.enter_context(Brake(engine))
            busy = server.start(COMPLETIONS, SHORT)
            brake.wait_for_step(1)
            idle = [stack.enter_context(raw_connection(server)) for _ in range(20)]
            assert idle[0].recv(1) == b"" and server.ask("/health")[0] == 200
            wait_for(lambda: len(server.uvicorn.server_state.connections) <= 4)
        assert reply_on(busy)[0] == 200
    exhausted = mock.patch.object(socket.socket, "accept", side_effect=OSError(errno.EMFILE, "Too many open files"))
    with exhausted, connections.ListeningSocket() as listener, pytest.raises(BlockingIOError):
        listener.accept()
    assert ["ulimit -n" in record.message for record in caplog.records] == [True]
