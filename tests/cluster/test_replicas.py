"""Two replicas on Ray Serve with the real client, and a `caption` job that joins their cluster."""

import os
import re
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from paddle_infer import Engine, SamplingParams
from paddle_infer.errors import RequestError
from paddle_infer.ray_serve import build_app
from tests.support.command import run_command
from tests.support.pdf_files import scanned_pdf
from tests.support.ray_processes import PATIENCE, public_listeners, started, wait_until
from tests.support.vision import random_image

KEY = "sesame"
PAGE = "http://localhost:3000"
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
GREEDY = {"model": "tiny", "temperature": 0}


@pytest.fixture(scope="module")
def server(captioner, loopback_only):
    flags = ["--model", captioner, "--served-model-name", "tiny", "--api-key", KEY, "--port", 0, "--threads", 1]
    flags += ["--allow-origin", PAGE]
    with started("serve", "--replicas", 2, *flags, RAY_OVERRIDE_RESOURCES='{"CPU": 3}', **TOKEN) as command:
        command.url = command.wait_for(lambda: re.search(r"(http://127\.0\.0\.1:\d+)/v1", command.err))[1]
        yield command


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def engine(captioner):
    return Engine.from_pretrained(captioner)


def test_concurrent_streams_equal_the_engine_alone(server, client, engine):
    def streamed(prompt):
        chunks = client.completions.create(prompt=prompt, max_tokens=8, stream=True, **GREEDY)
        return "".join(chunk.choices[0].text for chunk in chunks)

    prompts = ["a photo of " * count for count in range(1, 9)]
    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(streamed, prompts))
    assert texts == [result.text for result in engine.generate(prompts, SamplingParams(max_new_tokens=8))]
    assert any(texts) and len(server.processes("ray::ServeReplica")) == 2


def test_the_key_is_required_and_all_ports_are_on_loopback(client):
    assert not public_listeners()
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()


def test_an_allowed_page_passes_the_preflight_and_reads_the_answer(server, client):
    headers = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    preflight = urllib.request.Request(f"{server.url}/v1/completions", headers=headers, method="OPTIONS")
    with urllib.request.urlopen(preflight) as response:
        assert response.headers["access-control-allow-origin"] == PAGE
    raw = client.completions.with_raw_response
    answer = raw.create(prompt="a", max_tokens=1, extra_headers={"Origin": PAGE}, **GREEDY)
    assert answer.headers["access-control-allow-origin"] == PAGE


def test_a_client_that_leaves_frees_its_blocks(server, client):
    def has_left():
        request = urllib.request.Request(f"{server.url}/metrics", headers={"Authorization": f"Bearer {KEY}"})
        with urllib.request.urlopen(request) as response:  # From either replica.
            metrics = response.read().decode()
        return 'status="499"' in metrics and "paddle_infer_cache_blocks_held 0.0" in metrics

    long = {"prompt": ["a"] * 32, "n": 8, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
    with client.completions.create(model="tiny", stream=True, **long) as chunks:
        next(chunks)
    wait_until(has_left)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's, on import.
def test_the_builder_takes_flags_as_strings():
    app = build_app({"replicas": "3", "threads": "2", "device": "gpu", "max-queue": "7", "api_key": 1234})
    deployment = app._bound_deployment
    assert (deployment.num_replicas, deployment.ray_actor_options) == (3, {"num_cpus": 2, "num_gpus": 1})
    assert (deployment.init_args[1].max_queue, deployment.init_args[1].api_key) == (7, "1234")
    for origins in (f"{PAGE},https://a.example", [PAGE, "https://a.example"]):
        settings = build_app({"allow-origin": origins})._bound_deployment.init_args[1]
        assert settings.allow_origins == (PAGE, "https://a.example")
    for name, value in (("replicas", "0"), ("threads", "many"), ("modle", "x")):
        with pytest.raises(RequestError, match=name):
            build_app({name: value})


def test_caption_joins_the_cluster_and_gives_the_single_process_files(server, captioner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The cluster's processes have another folder, so these paths are not theirs.
    Path("photos").mkdir()
    for seed in range(7):
        random_image(seed).save(f"photos/{seed}.png")
    Path("photos/3b.png").write_text("Not an image")
    Path("scan.pdf").write_bytes(scanned_pdf([random_image(7), random_image(8)]))
    flags = ["caption", "photos", "scan.pdf", "missing.png", "--model", os.path.relpath(captioner), "--threads", 1]
    flags += ["--max-new-tokens", 5, "--temperature", 1, "--seed", 2, "--output", "out.jsonl", "--html", "out.html"]
    alone = run_command(*flags)
    rows, gallery = Path("out.jsonl").read_bytes(), Path("out.html").read_bytes()
    assert alone.code == 1 and rows.count(b"\n") == 11

    Path("out.html").unlink()
    Path("out.jsonl").write_bytes(rows[: rows.index(b"\n") + 20])  # As a kill leaves it.
    address = re.search(r"--gcs-address=(\S+)", " ".join(server.processes("raylet").values()))[1]
    with started(*flags, "--workers", 1, "--batch-rows", 3, "--ray-address", address, **TOKEN) as job:
        assert job.finish() == 1, job.err
        cut_off, totals = job.err.splitlines()[-2:]
        assert cut_off == alone.err.splitlines()[-2] and "Resuming" in job.err and "in an earlier run" in totals
    assert (Path("out.jsonl").read_bytes(), Path("out.html").read_bytes()) == (rows, gallery)
    wait_until(lambda: not server.processes("ray::MapWorker"))


def test_ctrl_c_finishes_the_stream_in_flight_and_leaves_no_process(server, client):
    body = {"ignore_eos": True}
    chunks = client.completions.create(prompt="a", max_tokens=100, stream=True, extra_body=body, **GREEDY)
    os.killpg(server.process.pid, signal.SIGINT)
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert server.finish() == 0 and not server.processes()
    assert [line for line in server.err.splitlines() if "Waiting for Ray" not in line] == [
        f"Serving tiny at {server.url}/v1"
    ]
