"""What a killed export leaves, and who removes it."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import tempfile

import pytest

from paddle_infer import Engine, ExportError
from paddle_infer.runtime.export import writing as export
from paddle_infer.runtime.export.workspace import remove_abandoned, scratch_folder
from tests.support.command import ROOT, run_command

# Replaces the folder `export`, and stops for good before its n-th change to the file system. It imports no Paddle.
REPLACE = """
import sys
from pathlib import Path
from paddle_infer.runtime.export.workspace import move_into_place, scratch_folder

parent, left = Path(sys.argv[1]), int(sys.argv[2])

def stop(event, _):
    global left
    if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and (left := left - 1) == -1:
        print(event, flush=True)
        sys.stdin.read()

sys.addaudithook(stop)
with scratch_folder(parent) as scratch:
    for name in "ab":
        (scratch / name).write_text("new")
    move_into_place(scratch, "export")
"""
BETWEEN_RENAMES = 4


def stopped_replacement(parent, changes):
    command = [sys.executable, "-c", REPLACE, parent, str(changes)]
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stopped = bool(process.stdout.readline())
    return process


def kill_replacement(parent, changes):
    with stopped_replacement(parent, changes) as process:
        process.kill()
    return process.stopped


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_kill_at_any_point_leaves_the_old_or_the_new_folder_whole(tmp_path):
    changes, killed = 0, True
    while killed:
        (folder := tmp_path / str(changes) / "export").mkdir(parents=True)
        for name in "ab":
            (folder / name).write_text("old")
        killed = kill_replacement(folder.parent, changes)
        remove_abandoned(folder.parent)
        content = b"old" if changes <= BETWEEN_RENAMES else b"new"
        assert tree(folder.parent) == {"export": False, "export/a": content, "export/b": content}, changes
        changes += 1
    assert changes > BETWEEN_RENAMES + 4


def test_the_next_export_puts_back_the_only_copy(engine, exported):
    before = tree(exported)
    kill_replacement(exported.parent, BETWEEN_RENAMES)
    assert not exported.exists()
    engine.export(exported.with_name("other"))
    assert sorted(os.listdir(exported.parent)) == ["export", "other"] and tree(exported) == before


def test_the_only_copy_is_kept_in_sight_if_its_name_is_taken(exported, caplog):
    before = tree(exported)
    kill_replacement(exported.parent, BETWEEN_RENAMES)
    exported.write_text("mine")
    remove_abandoned(exported.parent)
    [kept] = set(exported.parent.iterdir()) - {exported}
    assert kept.name[0] != "." and str(kept) in caplog.text
    assert tree(kept) == before and exported.read_text() == "mine"


def test_live_folders_are_left_alone(engine, tmp_path):
    (tmp_path / "export").mkdir()
    with stopped_replacement(tmp_path, 2) as other, scratch_folder(tmp_path) as own:
        engine.export(tmp_path / "third")
        assert own.is_dir()
        other.communicate()
    assert other.returncode == 0 and sorted(os.listdir(tmp_path)) == ["export", "third"]
    assert tree(tmp_path / "export") == {"a": b"new", "b": b"new"}


def test_a_folder_that_is_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    flock = fcntl.flock

    def overtaken(*arguments):
        monkeypatch.undo()
        remove_abandoned(tmp_path)
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", overtaken)
    with scratch_folder(tmp_path) as scratch:
        remove_abandoned(tmp_path)
        assert scratch.is_dir()


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert first.is_dir() and second.is_dir()
    assert not os.listdir(tmp_path)


def test_an_earlier_releases_folder_is_named_and_kept(engine, tmp_path, caplog):
    (left := tmp_path / ".v1.2.k3_x9abc" / "new").mkdir(parents=True)
    engine.export(tmp_path / "v1.2")
    assert left.is_dir() and str(left.parent) in caplog.text


def test_verify_removes_an_abandoned_trial_export(tiny_folder, tmp_path, monkeypatch):
    (parent := tmp_path / os.fsdecode("临时".encode("gbk"))).mkdir()
    assert kill_replacement(parent, 2) and os.listdir(parent)
    monkeypatch.setattr(tempfile, "tempdir", str(parent))
    outcome = run_command("verify", "--model", tiny_folder, "--skip", "backends", "--skip", "quality", "--tokens", 40)
    assert outcome.code == 0 and "a new export agrees" in outcome.out and not os.listdir(parent)


@pytest.mark.parametrize(("handler", "code", "left"), [(signal.SIG_DFL, 129, []), (signal.SIG_IGN, 0, ["export"])])
def test_a_closed_terminal_stops_an_export_except_under_nohup(tiny_folder, tmp_path, monkeypatch, handler, code, left):
    monkeypatch.setattr(export, "_verify", lambda *_: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        outcome = run_command("export", "--model", tiny_folder, "--output", tmp_path / "export")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (outcome.code, os.listdir(tmp_path)) == (code, left)


def test_a_replaced_folder_keeps_its_mode(engine, exported):
    exported.chmod(0o700)
    engine.export(exported)
    assert exported.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "name",
    [os.fsdecode("模型/caf".encode("gbk") + b"\xe9"), "~/ a [1]*?{0}%s\\'\n.v1.pdiparams/", "y" * 255],
    ids=["not UTF-8", "special characters", "longest"],
)
def test_any_path_takes_an_export(engine, tiny_folder, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    engine.export(name, loop=not name.isascii())
    assert Engine.from_pretrained(name).logits([[5, 6]])[0].tolist() == engine.logits([[5, 6]])[0].tolist()
    skipped = ("--skip", "backends", "--skip", "quality", "--tokens", 40)
    assert run_command("verify", "--model", tiny_folder, f"--export={name}", *skipped).code == 0


def test_paths_that_cannot_take_an_export(engine, tmp_path, monkeypatch):
    for name in ("a\0b", "\ud800"):
        with pytest.raises(ExportError, match="cannot be a folder's path"):
            engine.export(tmp_path / name)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path)
    with pytest.raises(ExportError, match=r"mount point\. Name a folder inside"):
        engine.export(tmp_path)
    assert not os.listdir(tmp_path)
