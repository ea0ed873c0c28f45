"""Freezes what this checkout writes: exports, unfinished result files, and a listing of the interface.

When a release changes a stored format or adds to the interface, run this in a clean checkout of it, with its ops built:

    python -m tests.release.writer tests/release/frozen/COMMIT

Then commit the folder, which the tests find by themselves. Never edit or rewrite a set: users hold such files.
Add to RECIPES in exports.py whatever the new format stores that no recipe has. If nothing else has changed,
`--only` keeps the set small.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from paddle_infer import Engine
from tests.release.interface import list_interface
from tests.release.writer.exports import RECIPES, write_export, write_gpu_exports
from tests.release.writer.jobs import write_jobs
from tests.support.private_network import private_network


def write_set(root, scratch, only=None):
    root.mkdir(parents=True)
    recipes = [recipe for recipe in RECIPES if not only or str(recipe) in only]
    with private_network():
        for recipe in recipes:
            if recipe.backend != "cuda":
                write_export(recipe, root, scratch)
    if for_gpu := [recipe for recipe in recipes if recipe.backend == "cuda"]:
        # A process cannot hold both the real ops and the emulated ones.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            apart.submit(write_gpu_exports, for_gpu, root, scratch).result()
    if not only:
        write_jobs(root, scratch)
        interface = list_interface(Engine.from_pretrained(root / "checkpoint"))
        (root / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    places = [bytes(place) for place in (root, scratch, Path.cwd(), Path(sys.prefix))]
    for file in filter(Path.is_file, root.rglob("*")):
        assert not any(place in file.read_bytes() for place in places), f"{file} holds a path of this machine"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="A new folder for the set.")
    parser.add_argument("--only", nargs="+", choices=[*map(str, RECIPES)], help="These exports, and nothing else.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_set(flags.folder.resolve(), Path(scratch), flags.only)
