"""Where our time goes on a region, from `perf`, with the products and the tower's attention against the peaks."""

import re
import signal
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from ..contenders import Contender
from ..environments import run_checked
from ..machine import measure_machine
from ..measuring import markdown_table
from ..storage import scratch_folder
from ..worker import Worker
from .workloads import MERGE, Region, random_checkpoint

TOWER_LAYERS, TOWER_WIDTH = 27, 1152
# The weights that multiply a patch, a row of features, and a token of the prompt, whose last layer is not needed.
TOWER_WEIGHTS = TOWER_LAYERS * TOWER_WIDTH * (4 * TOWER_WIDTH + 2 * 4304)
PROJECTOR_WEIGHTS = 4608 * (4608 + 1024)
DECODER_WEIGHTS = 17 * 1024 * (2 * 2048 + 2 * 256 + 3 * 3072)
# A function belongs to the first part that matches its name. Decoding multiplies one row at a time.
PARTS = {
    "Decoding's products": r"MultiplyTile<.*, 1, false>",
    "Products": r"MultiplyTile|MultiplyAs|FinishTile",
    "Attention": r"coarse::",
    "The rest": r"",
}
HEADINGS = ("Weights", "Products", "GOP/s", "Of the peak", "Attention", "GOP/s", "Of the peak", "Decoding", "The rest")


def seconds_by_part(samples: Path) -> Counter[str]:
    """Processor time, summed over the threads."""
    seconds: Counter[str] = Counter()
    for line in run_checked(["perf", "script", "--input", samples, "--fields", "period,ip,sym"]).splitlines():
        part = next(name for name, pattern in PARTS.items() if re.search(pattern, line))
        seconds[part] += int(line.split()[0]) / 1e9  # cpu-clock counts nanoseconds
    return seconds


def profile_cells(region: Region, seconds: Counter[str], threads: int, peak: float) -> list[str]:
    patches, cells = region.patches, []
    products = patches * TOWER_WEIGHTS + patches // MERGE**2 * PROJECTOR_WEIGHTS
    products += region.prompt_tokens * DECODER_WEIGHTS
    for part, multiply_adds in (("Products", products), ("Attention", TOWER_LAYERS * 2 * patches**2 * TOWER_WIDTH)):
        rate = 2 * multiply_adds * threads / seconds[part]
        cells += [f"{seconds[part] / seconds.total():.0%}", f"{rate / 1e9:,.0f}", f"{rate / peak:.0%}"]
    return cells + [f"{seconds[part] / seconds.total():.0%}" for part in ("Decoding's products", "The rest")]


def _sample(contender: Contender, region: Region, threads: int) -> Counter[str]:
    with closing(Worker(contender, random_checkpoint(), threads)) as worker, scratch_folder() as scratch:
        region.warm_up(worker)
        samples = Path(scratch, "perf.data")
        command = ["perf", "record", "--quiet", "--event=cpu-clock", "--freq=499", f"--pid={worker.pid}"]
        # perf starts its command once it is sampling.
        command += [f"--output={samples}", "--", "sh", "-c", "echo; exec sleep infinity"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as perf:
            try:
                perf.stdout.readline()
                region.run(worker)
            finally:
                perf.send_signal(signal.SIGINT)
        return seconds_by_part(samples)


def measure_profiles(contenders: Iterable[Contender], region: Region, threads: int) -> str:
    machine = measure_machine(threads)
    peaks = {"bfloat16": max(machine.float32, machine.bfloat16), "int8": machine.int8}
    rows = [
        [each.weights, *profile_cells(region, _sample(each, region, threads), threads, peaks[each.weights])]
        for each in contenders
    ]
    listed = ", ".join(f"{peak / 1e9:,.0f} for {weights}" for weights, peak in peaks.items())
    return f"Peaks, in GOP/s: {listed}.\n\n{markdown_table(HEADINGS, rows)}"
