"""Writes the result files of commands that were cut short, and what each would have become."""

import contextlib
import itertools
import json
import resource
import shlex
from pathlib import Path

import pytest

from tests.release.frozen_sets import NEW_TOKENS
from tests.release.scripts import run_script
from tests.release.writer.checkpoints import save_checkpoint
from tests.release.writer.examples import clear_examples

_ROWS = 4
_LIMIT = f"--max-new-tokens {NEW_TOKENS}"


def write_jobs(root, scratch):
    """Each runs in ./jobs, with relative paths."""
    (folder := root / "jobs").mkdir()
    llama = save_checkpoint("llama", root / "checkpoint")
    blip2 = save_checkpoint("blip-2", scratch / "captions")
    plain, chats, captions = (
        list(itertools.islice(examples, _ROWS))
        for examples in (
            clear_examples(llama, 4),
            clear_examples(llama, 4, chat=True),
            clear_examples(blip2, 0, with_image=True),
        )
    )
    rows = [{"prompt": example.prompt, "id": f"é{index}", "score": index / 2} for index, example in enumerate(plain)]
    rows.insert(1, {"prompt": [9999], "settings": "a user's own"})  # It fails, and has a field named as ours is.
    _write_rows(folder / "prompts.jsonl", rows)
    _write_rows(folder / "dev.json", [{"src": example.prompt, "tgt": "x"} for example in chats])
    table = [f"00{index},{example.prompt}\n" for index, example in enumerate(chats)]
    (folder / "questions.csv").write_text("".join(["id,prompt\n", *table]))
    (folder / "images").mkdir()
    for index, example in enumerate(captions):
        example.image.save(folder / "images" / f"{index}.png")
    # top-k 1 makes the draws immaterial, and yet puts sampling's settings into the file.
    sampling = "--temperature 0.7 --top-k 1 --seed 3 --stop 0 --stop-token-ids 2"
    jobs = {
        "generate-export": (f"generate --model ../exports/cpu-float32-llama --input prompts.jsonl {_LIMIT}", plain),
        "generate-checkpoint": (
            f"generate --model ../checkpoint --weights float16 --chat --input questions.csv {sampling} {_LIMIT}",
            chats,
        ),
        "predictor": (
            "predictor.py --model_name_or_path ../checkpoint --data_file dev.json --decode_strategy greedy_search "
            f"--max_length {NEW_TOKENS} --src_length 64",
            chats,
        ),
        "caption": (f"caption images --model ../exports/cpu-float16-blip-2 {_LIMIT}", captions),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        written = {name: _write_job(name, *job) for name, job in jobs.items()}
    (folder / "jobs.json").write_text(json.dumps(written, indent=2) + "\n")


def _write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")


def _write_job(name, command, examples):
    output = Path(f"{name}.jsonl")
    command += f" --device cpu {'--output_file' if name == 'predictor' else '--output'} {output}"
    code = run_script(*shlex.split(command)).code
    rows = [json.loads(line) for line in output.read_text("utf-8").splitlines()]
    assert [row.get("text", row.get("output")) for row in rows if "error" not in row] == [e.text for e in examples]
    output.rename(f"{name}.finished.jsonl")
    unfinished = output if name == "caption" else Path(f"{output}.partial")
    for limit in itertools.count(100, 100):
        with _full_disk_after(limit):
            assert run_script(*shlex.split(command)).code == 2
        if unfinished.read_bytes().count(b"\n") >= 2:
            break
        unfinished.unlink()
    return {"command": command, "code": code, "output": output.name, "unfinished": unfinished.name}


@contextlib.contextmanager
def _full_disk_after(size):
    """Stops a command in the middle of a line, as a kill may."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
