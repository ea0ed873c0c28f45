"""Stand-ins for paddlepaddle-gpu."""

import venv
from unittest import mock


def environment_with_gpu_paddle(folder, version, name="paddlepaddle-gpu"):
    """Returns its interpreter and its site-packages."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    record = packages / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder / "bin" / "python", packages


def tf32_switch():
    """Patches in the switch that only a GPU build has. It starts on, as it does there."""
    settings = [True]
    return mock.patch.multiple(
        "paddle.base.core", create=True, get_cublas_switch=lambda: settings[-1], set_cublas_switch=settings.append
    )
