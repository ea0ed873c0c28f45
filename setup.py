"""Builds the native ops at install time. If they cannot be built, the package installs without them."""

import re
import runpy
import shutil
import site
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OLDEST_PADDLE, NEWEST_PADDLE = "3.2.2", "3.3.1"

builder: dict[str, Any] = runpy.run_path(str(Path(__file__).parent / "custom_ops" / "build.py"))


def import_folders() -> list[str]:
    """Those of the environment being installed into come first. pip hides them from sys.path while it builds."""
    own = sysconfig.get_path("platlib")
    user = [site.getusersitepackages()] if sys.base_prefix in site.PREFIXES else []
    nearest = [*user, own] if sys.prefix == sys.base_prefix else [own, *user]
    return [*nearest, *site.getsitepackages(), *sys.path]


def find_paddle() -> metadata.Distribution | None:
    for folder in import_folders():
        for name in ("paddlepaddle-gpu", "paddlepaddle"):
            for found in metadata.distributions(name=name, path=[folder]):
                # A build from source is numbered 0.0.0. For the GPU, pip could not even find a later release.
                if (0, 0, 0) < release(found.version) < release(OLDEST_PADDLE):
                    sys.exit(
                        f"paddle-infer needs Paddle {OLDEST_PADDLE} or later, and will not replace {name} "
                        f"{found.version}. Upgrade that first, as Paddle's install guide says."
                    )
                return found
    return None


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


PADDLE = find_paddle()
CAN_COMPILE = sys.platform == "linux" and shutil.which(builder["default_compiler"]()[0]) is not None
# The ops load only into the Paddle that they were built against. Naming the distribution that is installed
# also keeps pip from putting paddlepaddle over paddlepaddle-gpu.
PADDLE_REQUIREMENT = (
    f"{PADDLE.name}=={PADDLE.version}" if PADDLE else f"paddlepaddle>={OLDEST_PADDLE},<={NEWEST_PADDLE}"
)


class BuildOps(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """A plain shared library, not a Python extension."""
        return str(Path(*fullname.split("."))) + f"-{PADDLE.version if PADDLE else ''}.so"

    def run(self) -> None:
        """pip hides a build's warnings, so the package gets a log of what failed, for its own messages."""
        self.failure = ""
        # For an editable install this is the source tree's, into which the library is copied.
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        for stale in [*folder.glob("libpaddle_infer_ops-*.so"), *folder.glob("build.log")]:
            stale.unlink()
        super().run()
        if self.failure:
            self.warn(self.failure)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "build.log").write_text(self.failure, "utf-8")

    def build_extension(self, extension: Extension) -> None:
        library = Path(self.get_ext_fullpath(extension.name))
        library.unlink(missing_ok=True)
        if not CAN_COMPILE or PADDLE is None:
            self.warn("The native ops need Linux and a C++ compiler; installing the portable backend only.")
            return
        build = builder["build_library" if PADDLE.name == "paddlepaddle" else "build_gpu_paddle_library"]
        try:
            error = build(Path(str(PADDLE.locate_file("paddle"))), library, Path("build/objects"))
        except builder["BuildError"] as raised:
            error = raised
        if error:
            self.failure = f"{error.cause()}\n\n{error}\n"


setup(
    ext_modules=[Extension("paddle_infer.ops.libpaddle_infer_ops", sources=[], optional=True)],
    cmdclass={"build_ext": BuildOps},
    setup_requires=[PADDLE_REQUIREMENT] if CAN_COMPILE and PADDLE is None else [],
    install_requires=[
        PADDLE_REQUIREMENT,
        "filelock>=3.30",  # It can lock a file that is already open.
        "gguf>=0.17",
        "huggingface_hub>=1.24",  # It caches the listing that shows a download to be whole.
        "jinja2>=3.1.6",
        "llguidance>=1.9,<2",
        "ml_dtypes>=0.4",
        "numpy>=1.24",
        "protobuf>=3.20.2",
        "pillow>=11.3",
        "rich>=13",
        "safetensors>=0.6",
        "sentencepiece>=0.2",
        "setuptools",  # Paddle imports it without declaring it.
        "threadpoolctl>=3.5",  # It finds the OpenBLAS of NumPy 2.
        "tokenizers>=0.20,<1",
        "tqdm>=4.66",
        "typer>=0.15",
        "xxhash>=3.0",
    ],
)
