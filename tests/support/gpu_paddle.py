"""An environment in which paddlepaddle-gpu seems to be installed."""

import venv


def environment_with_gpu_paddle(folder, version):
    """Returns its interpreter and its site-packages."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    record = packages / f"paddlepaddle_gpu-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: paddlepaddle-gpu\nVersion: {version}\n")
    return folder / "bin" / "python", packages
