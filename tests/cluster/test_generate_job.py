"""`generate --workers` on a cluster of its own, against the same command in one process."""

import json
import os
import signal
import threading
from pathlib import Path

from tests.support.command import run_command, without_speed
from tests.support.ray_processes import public_listeners, started

# What Arrow would change or refuse, and rows that fail here and in the worker.
AWKWARD = [
    json.dumps({"prompt": "a cat", "id": 2**70, "text": [1, "two", None, {"x": 0.1}]}),
    json.dumps({"prompt": [5, 6, 7], "id": "007", "note": "\ud800"}),
    json.dumps({"prompt": [2**70], "id": None}),
    json.dumps({"prompt": ""}),
    '{"prompt": ' + "[" * 400 + "]" * 400 + "}",
    "{cut off",
]


def has_loaded_paddle(pid):
    return "libpaddle" in Path(f"/proc/{pid}/maps").read_text()


def test_two_workers_give_the_single_process_rows_though_one_is_killed(captioner, loopback_only, tmp_path):
    # Padded, as a pipe is read in pieces of many kilobytes.
    lines = [json.dumps({"prompt": "a photo of " * (1 + n % 5) + str(n), "pad": "x" * 4000}) for n in range(90)]
    lines[3:3] = lines[70:70] = AWKWARD
    early, late = ("".join(f"{line}\n" for line in part).encode() for part in (lines[:48], lines[48:]))
    flags = ["generate", "--model", captioner, "--input", "-", "--input-format", "jsonl", "--threads", 1]
    flags += ["--max-new-tokens", 6, "--temperature", 1, "--seed", 5, "--n", 2, "--top-logprobs", 2]
    alone = run_command(*flags, "--output", tmp_path / "alone", stdin=early + late)
    assert alone.code == 1

    output, partial = tmp_path / "shared", Path(tmp_path, "shared.partial")
    two_cpus = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    with started(*flags, "--output", output, "--workers", 2, "--batch-rows", 4, **two_cpus) as job:
        job.write(early)
        job.wait_for(lambda: partial.exists() and partial.stat().st_size)
        # With its input still open, the job cannot be over.
        victim = next(pid for pid in job.processes("ray::MapWorker") if has_loaded_paddle(pid))
        assert not public_listeners()
        assert not job.processes("dashboard.py"), "That process asks cloud metadata services."
        # Frozen, it is still dealt batches, and dies with them.
        os.kill(victim, signal.SIGSTOP)
        threading.Timer(2, os.kill, (victim, signal.SIGKILL)).start()
        job.write(late)
        assert job.finish() == alone.code
        assert not job.processes()
        notes = ("Waiting for Ray", "A worker died")
        lines = [line for line in without_speed(job.err).splitlines() if not line.startswith(notes)]
        assert lines == without_speed(alone.err).splitlines() and "tokens/s" in job.err
        assert job.out == alone.out
    assert output.read_bytes() == (tmp_path / "alone").read_bytes()
