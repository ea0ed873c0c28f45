"""What only a real process shows: imports, Paddle's own logging, signals and terminals."""

import io
import itertools
import signal

import pytest

from paddle_infer import progress
from paddle_infer.runtime.export import writing as export
from tests.support.command import ROOT, run_command, run_python


def test_help_does_not_import_paddle():
    outcome = run_python("-X", "importtime", "-m", "paddle_infer", "generate", "--help")
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert outcome.code == 0 and "--max-new-tokens" in outcome.out
    assert "typer" in imported and not imported & {"paddle", "huggingface_hub"}


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_the_scripts_export_and_predict_without_noise(model, tmp_path, backend):
    def script(name, *flags):
        return run_python(ROOT / "tools" / name, *flags, cwd=tmp_path, OMP_NUM_THREADS="2")

    exported = script("export_model.py", "--model", model, "--backend", backend, "--output", "export")
    assert (exported.code, exported.out) == (0, ""), exported.err
    assert exported.err.startswith("Exported ") and exported.err.count("\n") == 1, exported.err
    flags = ("Hi", "--max-new-tokens", 4, "--backend", backend)
    assert script("predictor.py", "--model", "export", *flags) == run_command("generate", "--model", model, *flags)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_export_leaves_nothing(tiny_folder, tmp_path, monkeypatch, number):
    monkeypatch.setattr(export, "write_manifest", lambda *_: signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        outcome = run_command("export", "--model", tiny_folder, "--output", tmp_path / "export")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert outcome.code == 128 + number and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("terminal", "seconds", "shown"), [(True, 1, True), (True, 0, False), (False, 1, False)])
def test_a_bar_shows_only_for_long_work_on_a_terminal(monkeypatch, terminal, seconds, shown):
    stream, clock = io.StringIO(), itertools.count(0, seconds)
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.progress_bar("Loading", 4) as advance:
        advance(1)
    assert ("Loading" in stream.getvalue()) == shown
