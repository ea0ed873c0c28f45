"""A real server on loopback, in a thread of this process, and ways to talk to it."""

import base64
import contextlib
import http.client
import io
import json
import math
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from paddle_infer.serving.app import create_app
from paddle_infer.serving.listener import Server, bound_socket
from paddle_infer.serving.settings import ServerSettings

MODEL = "tiny/model"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE = 120  # Seconds, after which a test that would hang fails.


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def data_url(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def user(content):
    return [{"role": "user", "content": content}]


def events_of(body):
    *events, rest = body.decode("ascii").split("\n\n")
    assert rest == "" and all(event.startswith("data: ") for event in events)
    return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]


def assert_error(reply, status, *words, **fields):
    """OpenAI's shape, with this status, these words in its message, and these fields."""
    assert reply[0] == status, reply
    error = json.loads(reply[1])["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert all(word in error["message"] for word in words) and fields.items() <= error.items(), error


class Remote:
    def __init__(self, port, key=None):
        self.port = port
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._key = key

    def client(self, **options):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            **{"api_key": self._key or "none", "max_retries": 0, "timeout": PATIENCE} | options,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),  # Loading certificates is slow.
        )

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def start(self, path, body=None, method=None, headers=None):
        """Sends a request, and returns the connection. A dict is sent as JSON, with the model's name."""
        body = json.dumps({"model": MODEL} | body).encode() if isinstance(body, dict) else body
        connection = self.connect()
        connection.request(
            method or ("GET" if body is None else "POST"), path, body, self.headers if headers is None else headers
        )
        return connection

    def ask(self, *arguments, **options):
        return reply_on(self.start(*arguments, **options))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"paddle_infer_{name}" and labels.items() <= sample.labels.items()
        )


def reply_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read()


class LocalServer(Remote):
    def __init__(self, engine, **settings):
        self.engine, self.settings = engine, ServerSettings(MODEL, **settings)
        app = create_app(engine, self.settings)
        self.service, self.uvicorn = app.state.service, Server(app, self.settings)
        self.listener = bound_socket("127.0.0.1", 0)
        self.listener.listen(128)
        super().__init__(self.listener.getsockname()[1], self.settings.api_key)
        self._thread = threading.Thread(target=self.uvicorn.run, args=([self.listener],), daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_for(lambda: self.uvicorn.started)
        return self

    def __exit__(self, *_):
        self.uvicorn.should_exit = True
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()

    def wait_for_submissions(self, count):
        thread = self.service.thread
        wait_for(lambda: len(thread._submissions) + len(thread._arrivals) == count)

    def wait_until_idle(self):
        scheduler = self.service.core.scheduler
        wait_for(lambda: not (self.service._in_flight or self.service.thread._submissions))
        wait_for(lambda: not (scheduler.blocks.held or scheduler.waiting))


class Brake:
    """Within its block, the engine runs only the steps that are allowed."""

    def __init__(self, engine):
        self._runner, self._allowed = engine._runner, 0
        self.batches = []  # How many sequences each step had.

    def __enter__(self):
        answer = self._runner.answer

        def braked(runs, cache, query):
            self.batches.append(len(runs))
            wait_for(lambda: len(self.batches) <= self._allowed)
            return answer(runs, cache, query)

        self._runner.answer = braked
        return self

    def allow(self, steps=math.inf):
        self._allowed += steps

    def wait_for_step(self, number):
        wait_for(lambda: len(self.batches) >= number)

    def __exit__(self, *_):
        del self._runner.answer
        self.allow()
