"""Clients that leave or stall, engines that fail, metrics, and the process from its port to its end."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from unittest import mock

import openai
import pytest

from paddle_infer import Engine, RankError
from paddle_infer.engine.engine import core_of
from paddle_infer.serving import endpoints
from tests.support.command import assert_refused, run_command
from tests.support.server import (
    CHAT,
    COMPLETIONS,
    MODEL,
    PATIENCE,
    Brake,
    LocalServer,
    Remote,
    assert_error,
    events_of,
    reply_on,
    user,
    wait_for,
)

SHORT = {"prompt": "ab", "max_tokens": 4, "ignore_eos": True, "seed": 1}
LONG = SHORT | {"max_tokens": 400}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks_running_or_queued(folder, engine, stream):
    small = Engine.from_pretrained(folder, "float32", cache_bytes=14 * engine._runner.block_bytes)
    with LocalServer(small) as server, Brake(small) as brake:
        running = server.start(COMPLETIONS, LONG | {"prompt": [5] * 300, "max_tokens": 100, "stream": stream, "n": 2})
        brake.wait_for_step(1)
        queued = server.start(COMPLETIONS, LONG | {"prompt": [6] * 300, "max_tokens": 100, "stream": stream})
        server.wait_for_submissions(2)
        brake.allow(1)
        brake.wait_for_step(2)
        assert server.metric("sequences_waiting") == 1 and server.metric("cache_blocks_held") >= 10
        for steps, connection in enumerate((queued, running), 2):
            brake.wait_for_step(steps)
            connection.close()
            wait_for(lambda: server.service.thread._departures)
            brake.allow(1)
        server.wait_until_idle()
        assert (brake.batches, server.metric("requests_total", status="499")) == ([1, 2, 2], 2)


def test_a_client_may_leave_or_stall_in_its_body(engine):
    with LocalServer(engine, client_timeout=0.2) as server:
        leaving, stalling = (server.start(COMPLETIONS, b"{", headers={"Content-Length": "9"}) for _ in range(2))
        leaving.close()
        assert_error(reply_on(stalling), 408, "--client-timeout")
        server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_is_sent_no_more_and_then_dropped(engine, stream):
    with LocalServer(engine, client_timeout=0.3) as server, contextlib.closing(server.connect()) as connection:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        body = {"model": MODEL, "prompt": [5] * 300, "echo": True, "logprobs": 20, "n": 6, "stream": stream}
        connection.request("POST", COMPLETIONS, json.dumps(body))
        wait_for(lambda: server.service._in_flight)
        (transport,) = (each.transport for each in server.uvicorn.server_state.connections)
        assert server.ask(COMPLETIONS, SHORT)[0] == 200
        server.wait_until_idle()
        assert 0 < transport.get_write_buffer_size() < 200_000  # Of more than a megabyte.
        assert server.metric("requests_total", status="499") == 1


def test_slow_preparation_stalls_no_one_and_is_dropped_with_its_client(server):
    started, may_go_on, prepare = [], threading.Event(), endpoints.prepare

    def slow(fields, *others):
        if len(fields.prompt) > 1000:
            started.append(fields)
            assert may_go_on.wait(PATIENCE)
        return prepare(fields, *others)

    with mock.patch.object(endpoints, "prepare", slow):
        running = [server.start(COMPLETIONS, {"prompt": "?" * 5000}) for _ in range(2)]
        wait_for(lambda: len(started) == 2)
        waiting = server.start(COMPLETIONS, {"prompt": "?" * 5000})
        wait_for(lambda: server.service._in_flight == 3)
        waiting.close()
        wait_for(lambda: server.service._in_flight == 2)
        assert server.ask(COMPLETIONS, SHORT)[0] == 200
        may_go_on.set()
        assert [reply_on(each)[0] for each in running] == [400, 400]
    assert len(started) == 2


def failing_at(engine, step, error):
    answer, steps = engine._runner.answer, iter(range(1, 10**6))

    def fail_once(*arguments):
        if next(steps) == step:
            raise error
        return answer(*arguments)

    return mock.patch.object(engine._runner, "answer", fail_once)


def test_a_failed_step_is_an_error_that_hides_its_cause_and_passes(server, client, engine, caplog):
    with failing_at(engine, 2, OSError("/secret")):
        reply = server.ask(COMPLETIONS, SHORT)
    assert_error(reply, 500, type="server_error")
    assert b"secret" not in reply[1] and "/secret" in caplog.text
    with failing_at(engine, 3, OSError()):
        stream = client.chat.completions.create(model=MODEL, messages=user("a"), seed=1, stream=True)
        assert next(stream).choices[0].delta.role == "assistant"
        with pytest.raises(openai.APIError, match="server failed"):
            list(stream)
    with mock.patch.object(server.service, "check_health", side_effect=KeyError):
        assert_error(server.ask("/health"), 500, type="server_error")
    assert server.ask("/health")[0] == server.ask(COMPLETIONS, SHORT)[0] == 200


def test_non_finite_logits_fail_only_their_own_request(server, engine):
    forward = engine._runner._forward

    def spoil_first(inputs):
        logits = forward(inputs)
        if len(inputs["past_lengths"]) == 2:
            logits[0] = float("nan")
        return logits

    alone = json.loads(server.ask(COMPLETIONS, SHORT)[1])["choices"]
    with mock.patch.object(engine._runner, "_forward", spoil_first):
        with Brake(engine) as brake:
            spoilt = server.start(COMPLETIONS, LONG | {"stream": True})
            brake.wait_for_step(1)
            neighbour = server.start(COMPLETIONS, SHORT)
            server.wait_for_submissions(2)
        assert events_of(reply_on(spoilt)[1])[-1]["error"]["code"] == "non_finite_logits"
        assert json.loads(reply_on(neighbour)[1])["choices"] == alone


@pytest.mark.parametrize("death", ["in a step", "while idle", "in the scheduler"])
def test_a_dead_engine_fails_health_and_every_request(folder, death):
    engine, lost = Engine.from_pretrained(folder), RankError("Rank 1 has died.")
    dying = {
        "in a step": failing_at(engine, 2, lost),
        "while idle": mock.patch.object(engine._runner, "check_alive", side_effect=lost),
        "in the scheduler": mock.patch.object(core_of(engine).scheduler, "schedule", side_effect=IndexError),
    }
    with LocalServer(engine) as server:
        assert server.ask("/health")[0] == 200
        with dying[death]:
            assert_error(server.ask("/health") if death == "while idle" else server.ask(COMPLETIONS, SHORT), 503)
        assert_error(server.ask("/health"), 503, code="engine_failed")
        assert_error(server.ask(CHAT, {"messages": user("a")}), 503, code="engine_failed")
        server.wait_until_idle()


def test_metrics_count_what_happened_under_fixed_labels(engine):
    with LocalServer(engine) as server:
        server.ask(COMPLETIONS, SHORT | {"prompt": [4, 5, 6], "n": 2})
        server.ask(COMPLETIONS, SHORT | {"prompt": [4, 5], "stream": True})
        server.ask(COMPLETIONS, SHORT | {"model": "chosen-by-a-client"})
        server.ask("/chosen-by-a-client")
        server.wait_until_idle()
        assert b"chosen" not in server.ask("/metrics")[1]
        counts = [(COMPLETIONS, "200"), (COMPLETIONS, "404"), ("other", "404")]
        assert [server.metric("requests_total", endpoint=path, status=status) for path, status in counts] == [2, 1, 1]
        expected = {"prompt_tokens_total": 5, "generated_tokens_total": 12, "step_seconds_count": 8}
        expected |= {f"{name}_seconds_count": 2 for name in ("request", "first_token", "per_token")}
        expected |= {"cache_bytes_used": engine.info.cache_bytes_used, "requests_in_flight": 0}
        assert {name: server.metric(name) for name in expected} == expected


@pytest.mark.parametrize(("timeout", "interrupts"), [(0.01, 1), (300, 2)])
def test_a_request_that_outlasts_a_shutdown_is_told_so(engine, timeout, interrupts):
    with LocalServer(engine, shutdown_timeout=timeout) as server, Brake(engine) as brake:
        connection = server.start(COMPLETIONS, LONG)
        brake.wait_for_step(1)
        for _ in range(interrupts):
            server.uvicorn.handle_exit(signal.SIGINT, None)
        wait_for(lambda: server.service.thread.given_up)
        brake.allow()
        assert_error(reply_on(connection), 503, code="shutting_down")


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_finishes_the_requests_in_flight(folder):
    flags = ["--model", folder, "--served-model-name", MODEL, "--port", 0, "--threads", 1, "--max-body-bytes", "1K"]
    command = [sys.executable, "-m", "paddle_infer", "serve", *map(str, flags)]
    variables = os.environ | {"PADDLE_INFER_API_KEY": "sesame"}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            server = Remote(int(re.fullmatch(rf"Serving {MODEL} at http://127.0.0.1:(\d+)/v1\n", ready)[1]), "sesame")
            assert_error(server.ask("/v1/models", headers={}), 401)
            assert_error(server.ask(COMPLETIONS, b" " * 1025), 413)
            # One is sure to be in flight, as its last byte comes only after the signal.
            body = json.dumps(SHORT | {"model": MODEL}).encode()
            unfinished = server.start(COMPLETIONS, body, headers=server.headers | {"Content-Length": len(body) + 1})
            wait_for(lambda: server.metric("requests_in_flight") == 1)
            stream = server.start(COMPLETIONS, LONG | {"stream": True, "return_token_ids": True}).getresponse()
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: refuses_connections(server.port))
            unfinished.send(b" ")
            assert json.loads(reply_on(unfinished)[1])["usage"]["completion_tokens"] == 4
            *events, last = events_of(stream.read())
            assert (sum(len(event["choices"][0]["token_ids"]) for event in events), last) == (400, "[DONE]")
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_bad_flags_are_refused_before_the_model_is_looked_for(server):
    def serve(*flags):
        return run_command("serve", "--model", "/no/such/model", "--port", 0, *flags)

    assert_refused(serve("--port", server.port), server.port, "in use", "--port")
    assert_refused(serve("--port", 70000), "port")
    assert_refused(serve("--max-queue", 0), "max_queue")
    assert_refused(serve("--max-body-bytes", "big"), "--max-body-bytes")
    with mock.patch.dict(os.environ, PADDLE_INFER_API_KEY=""):
        assert_refused(serve(), "API key")
    with mock.patch.dict(sys.modules, fastapi=None):
        assert_refused(serve(), "pip install", "paddle-infer[serve]")
