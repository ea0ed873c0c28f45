"""Copies of this project to compare: the one that runs the benchmark, and another commit."""

import sys
from dataclasses import dataclass
from pathlib import Path

from .environments import EngineError, run_checked
from .processes import mapped_files
from .storage import CACHE, REPOSITORY, build_once

COMMITS = CACHE / "commits"
OP_LIBRARY = "paddle_infer/ops/libpaddle_infer_ops-*.so"


@dataclass(frozen=True)
class Checkout:
    label: str
    folder: Path

    def require_ops(self) -> None:
        if not any(self.folder.glob(OP_LIBRARY)):
            raise EngineError(f"{self.folder} has no op library; run `python setup.py build_ext --inplace` there")

    def require_loaded_by(self, process: int) -> None:
        """The package loads the op library that lies inside it, so the library also tells whose Python runs."""
        loaded = {path for path in mapped_files(process) if path.match(OP_LIBRARY)}
        if not loaded & {path.resolve() for path in self.folder.glob(OP_LIBRARY)}:
            found = ", ".join(map(str, loaded)) or "no op library"
            raise EngineError(f"the process for {self.label} should run the ops in {self.folder}, but loaded {found}")


THIS_CHECKOUT = Checkout("This checkout", REPOSITORY)


def find_checkout(name: str) -> Checkout:
    """Takes a folder as it is. A commit is unpacked and built on first use."""
    if Path(name, "paddle_infer").is_dir():
        checkout = Checkout(name, Path(name).resolve())
        checkout.require_ops()
        return checkout
    try:
        commit = run_checked(["git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"]).strip()
    except EngineError:
        raise EngineError(f"{name!r} is neither a commit nor a folder of this project") from None
    return Checkout(commit[:7], build_once(COMMITS / commit, lambda draft: _build(commit, draft)))


def _build(commit: str, folder: Path) -> None:
    print(f"Building the ops of {commit[:7]}; this can take several minutes", file=sys.stderr)
    archive = folder.with_suffix(".tar")
    folder.mkdir()
    run_checked(["git", "archive", "--output", archive, commit])
    run_checked(["tar", "--extract", "--file", archive], folder=folder)
    run_checked([sys.executable, "setup.py", "build_ext", "--inplace"], folder=folder)
    if not any(folder.glob(OP_LIBRARY)):  # setup.py succeeds without them.
        causes = [log.read_text().partition("\n")[0] for log in folder.rglob("build.log")]
        raise EngineError(f"the ops of {commit[:7]} did not build: {causes[0] if causes else 'no C++ compiler'}")
