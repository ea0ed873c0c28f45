"""The soak's requests: good ones with their right answers, bad ones, and clients that hang up."""

import json
import random
import socket
import struct
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any, Protocol

from paddle_infer import Engine, Result, SamplingParams
from paddle_infer.verification.passage import built_in_prose

from .answers import EVENT, Answer, Choice, read_answer
from .server import CHAT, COMPLETIONS, HOST, PATIENCE_SECONDS, encode_body, encode_post

MAX_BODY_BYTES = 1 << 18
ABANDONED_TOKENS = 1000  # what a client asks for before it hangs up
WORDS = built_in_prose().split()
SAMPLERS: tuple[dict[str, Any], ...] = (  # fields that the API and `SamplingParams` name alike
    {"temperature": 0},
    {"temperature": 0, "stop": [" the", "."], "ignore_eos": True},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 20, "min_p": 0.05},
    {"temperature": 0.7, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"temperature": 1, "n": 3},
)


class Visit(Protocol):
    kind: str

    def pay(self, connection: HTTPConnection) -> None:
        """Raises if the server does wrong. The connection is kept for the client's next visit."""


def _post(connection: HTTPConnection, path: str, body: bytes) -> tuple[int, bytes]:
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


@dataclass(frozen=True)
class Good:
    kind: str
    path: str
    fields: dict[str, Any]
    expected: Answer

    def pay(self, connection: HTTPConnection) -> None:
        answer = read_answer(*_post(connection, self.path, encode_body(self.fields)), self.fields["stream"])
        if answer != self.expected:
            raise ValueError(f"{self.fields} gave {answer}, not {self.expected}")


@dataclass(frozen=True)
class Bad:
    kind: str
    path: str
    body: bytes
    status: int

    def pay(self, connection: HTTPConnection) -> None:
        status, body = _post(connection, self.path, self.body)
        if status != self.status or not json.loads(body)["error"]["message"]:
            raise ValueError(f"status {status}, not {self.status} with a message: {body[:300]!r}")


@dataclass(frozen=True)
class HangUp:
    kind: str
    sent: bytes
    resets: bool  # rather than close in good order
    events: int = 0  # to read first
    seconds: float = 0  # to wait first

    def pay(self, connection: HTTPConnection) -> None:
        connection.close()  # Or the server might time it out meanwhile. It opens again when it is next used.
        with socket.create_connection((HOST, connection.port), PATIENCE_SECONDS) as own:
            own.sendall(self.sent)
            received = b""
            while received.count(EVENT) < self.events:
                if not (data := own.recv(1 << 16)):
                    raise ValueError(f"the server hung up first, after {received[-300:]!r}")
                received += data
            time.sleep(self.seconds)
            if self.resets:
                own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _text(rng: random.Random) -> str:
    """Half start as others do, so that requests share blocks of the cache. None is repeated whole."""
    opening = WORDS[:40] if rng.random() < 0.5 else []
    return " ".join(opening + rng.choices(WORDS, k=rng.randint(3, 24)))


def _chat(content: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}]}


def _expected(result: Result, params: SamplingParams, path: str) -> Answer:
    candidates, choices = result.candidates or [result], []
    for each in candidates:
        # In a chat, a final EOS counts but has no score.
        unscored = path == CHAT and each.finish_reason == "stop" and not params.ignore_eos
        choices.append(Choice(each.text, each.finish_reason, (each.logprobs or [])[: -1 if unscored else None]))
    return Answer(choices, result.prompt_tokens, sum(len(each.token_ids) for each in candidates))


def draw_good(rng: random.Random, count: int, engine: Engine) -> list[Good]:
    """On the CPU a batch changes no bit of an answer, so `engine` tells exactly what the server must say."""
    drafts, prompts, params = [], [], []
    for _ in range(count):
        sampler = rng.choice(SAMPLERS) | {"seed": rng.randrange(1 << 31)}
        new_tokens, streamed, scored = rng.randint(1, 16), rng.random() < 0.5, rng.random() < 0.25
        fields = sampler | {"max_tokens": new_tokens, "stream": streamed}
        form = rng.choice(("text", "token ids", "chat"))
        if form == "chat":
            fields |= _chat(_text(rng)) | ({"logprobs": True, "top_logprobs": 2} if scored else {})
            prompts.append(engine.chat_prompt(fields["messages"]))
        else:
            ids = rng.choices(range(engine.info.vocab_size), k=rng.randint(1, 64))
            prompts.append(_text(rng) if form == "text" else ids)
            fields |= {"prompt": prompts[-1]} | ({"logprobs": 2} if scored else {})
        params.append(SamplingParams(max_new_tokens=new_tokens, logprobs=scored, **sampler))
        drafts.append((form + (", streamed" if streamed else ""), CHAT if form == "chat" else COMPLETIONS, fields))
    answers = map(_expected, engine.generate(prompts, params), params, (path for _, path, _ in drafts))
    return [Good(*draft, answer) for draft, answer in zip(drafts, answers, strict=True)]


def draw_bad(rng: random.Random, context_length: int) -> Bad:
    text = _text(rng)
    sound = {"prompt": text, "max_tokens": 4, "stream": rng.random() < 0.5}
    broken_image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,bm90IGFuIGltYWdl"}}
    faults: dict[str, tuple[str, dict[str, Any] | bytes, int]] = {
        "empty body": (COMPLETIONS, b"", 400),
        "unfinished JSON": (COMPLETIONS, encode_body(sound)[:-5], 400),
        "not UTF-8": (CHAT, b"\xff" + rng.randbytes(200), 400),
        "not an object": (CHAT, json.dumps([text]).encode(), 400),
        "nested too deep": (COMPLETIONS, b"[" * 20_000, 400),
        "half a surrogate pair": (COMPLETIONS, sound | {"prompt": text + "\ud800"}, 400),
        "no prompt": (COMPLETIONS, {"max_tokens": 4}, 400),
        "no messages": (CHAT, {"messages": []}, 400),
        "wrong type": (COMPLETIONS, sound | {"max_tokens": text}, 400),
        "negative temperature": (CHAT, _chat(text) | {"temperature": -1}, 400),
        "NaN": (COMPLETIONS, sound | {"top_p": float("nan")}, 400),
        "too many choices": (COMPLETIONS, sound | {"n": 100_000, "temperature": 1}, 400),
        "token outside the vocabulary": (COMPLETIONS, sound | {"prompt": [5, 1 << 40]}, 400),
        "one bad prompt of two": (COMPLETIONS, sound | {"prompt": [[5, 6], [-1]]}, 400),
        "prompt too long": (COMPLETIONS, sound | {"prompt": [5] * (context_length + 1)}, 400),
        "broken image": (CHAT, _chat([broken_image]), 400),
        "unknown model": (COMPLETIONS, sound | {"model": text}, 404),
        "unknown path": (f"/v1/{rng.randrange(1 << 31)}", sound, 404),
        "body too large": (COMPLETIONS, sound | {"prompt": "a" * MAX_BODY_BYTES}, 413),
    }
    kind, (path, body, status) = rng.choice(list(faults.items()))
    return Bad(kind, path, body if isinstance(body, bytes) else encode_body(body), status)


def draw_hang_up(rng: random.Random) -> HangUp:
    fields = {"max_tokens": ABANDONED_TOKENS, "ignore_eos": True, "temperature": 1, "n": rng.choice((1, 1, 2))}
    path, question = rng.choice(((COMPLETIONS, {"prompt": _text(rng)}), (CHAT, _chat(_text(rng)))))
    whole, streamed = (encode_post(path, encode_body(fields | question | {"stream": each})) for each in (False, True))
    moments: dict[str, dict[str, Any]] = {
        "within the headers": {"sent": whole[:40]},
        "within the body": {"sent": whole[:-20], "seconds": 0.01},
        "before the first token": {"sent": rng.choice((whole, streamed))},
        "at the first token": {"sent": streamed, "events": 1},
        "within the stream": {"sent": streamed, "events": rng.randint(2, 12)},
        "while waiting for a whole answer": {"sent": whole, "seconds": rng.uniform(0.001, 0.2)},
    }
    kind, moment = rng.choice(list(moments.items()))
    return HangUp(kind, resets=rng.random() < 0.5, **moment)
