"""One run at a time writes an output, and its lock leaves no file."""

import errno
import fcntl
import os

import pytest

from paddle_infer.errors import RequestError
from paddle_infer.jobs.outputs.resumable import open_resumable

ROW = {"image": "a", "text": "b"}


def test_a_second_run_is_refused_under_any_name_until_the_first_ends(tmp_path):
    path = tmp_path / "out"
    with open_resumable(path, "image", {}) as output:
        output.append(ROW)
        os.link(path, tmp_path / "link")
        for name in ("out", "link"):
            with pytest.raises(RequestError, match="Another run"), open_resumable(tmp_path / name, "image", {}):
                pass
        assert sorted(os.listdir(tmp_path)) == ["link", "out"]
    with open_resumable(path, "image", {}) as output:
        assert list(output.earlier_rows()) == [ROW | {"settings": {}}]


def test_a_run_of_the_first_release_keeps_this_one_out(tmp_path):
    with open(tmp_path / "out", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(RequestError, match="Another run"), open_resumable(tmp_path / "out", "image", {}):
            pass


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_still_written(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with open_resumable(tmp_path / "out", "image", {}) as output:
        output.append(ROW)
    assert (tmp_path / "out").read_text() == '{"image": "a", "text": "b", "settings": {}}\n'
