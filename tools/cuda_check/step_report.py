"""Runs --steps: the program, then Torch on the same steps, and then the table of both."""

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from tools.cuda_check.libraries import environment
from tools.cuda_check.step_results import Results
from tools.cuda_check.step_table import table

WARNING = "paddle-infer: warning:"


def report_steps(program: Path, words: Sequence[str]) -> int:
    """Returns the exit status. Whatever was measured before a failure is still printed."""
    start = time.monotonic()
    results = Results()
    status, lines = run_program(program, words, results)
    if not results.runs:
        return status
    notes = [line for line in lines if line.startswith(("skipped ", "FAILED", "cuda-check:", WARNING, "held "))]
    if not any(line.startswith(WARNING) for line in lines):
        notes.append("No fast kernel failed its first-use check, and no graph its capture.")
    notes += time_torch(results) if results.card and results.card.rate else ["Torch was not timed: this is no card."]
    print("", lines[0], table(results), "", *notes, f"It took {time.monotonic() - start:.0f} s.", sep="\n")
    return status


def run_program(program: Path, words: Sequence[str], results: Results) -> tuple[int, list[str]]:
    """Returns its status, and the lines that are not results, which it also prints as they come."""
    lines = []
    command = [str(program), "--steps", *words]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout or ():
            if not line.startswith("{"):
                lines.append(line.rstrip())
                print(lines[-1], flush=True)
            elif line.endswith("}\n"):  # A crash can cut the last one short.
                results.read(line)
    if run.returncode >= 0:
        return run.returncode, lines
    lines.append(f"cuda-check: ended by signal {-run.returncode}")
    print(lines[-1], flush=True)
    return 2, lines


def time_torch(results: Results) -> list[str]:
    """Adds Torch's times for the shapes that ran in bfloat16, and returns notes on it."""
    try:
        import torch

        from tools.cuda_check.torch_step import time_steps
    except (ImportError, OSError) as error:
        return [f"Torch was not timed: it does not import ({error})."]
    if not torch.cuda.is_available():
        return [f"Torch was not timed: release {torch.__version__}, as installed, cannot use the card."]
    notes = [f"Torch is {torch.__version__}, in bfloat16, uncompiled, as a CUDA graph, without rotary or biases."]
    for shape, runs in results.runs.items():
        if "bfloat16" not in runs:
            continue
        print(f"running {shape} in Torch", flush=True)
        seconds = results.torch_seconds[shape] = {}
        try:
            for load, time_taken in time_steps(results.shapes[shape], runs["bfloat16"].steps):
                seconds[load] = time_taken
        except Exception as error:  # Whatever Torch does, our own figures must not be lost.
            notes.append(f"Torch stopped on {shape}: {error!r:.200}")
    return notes
