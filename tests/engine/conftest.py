import pytest

from paddle_infer import Engine
from paddle_infer.engine.engine import core_of
from tests.support.chat_model import save_chat_model


@pytest.fixture
def load(tiny_folder):
    """Loads an engine, by default on the tiny model. None may hold a block when the test ends."""
    engines = []

    def load(weights="float32", backend="cpu", source=tiny_folder, blocks=None, **options):
        if blocks:
            options["cache_bytes"] = blocks * Engine.from_pretrained(source, weights, backend)._runner.block_bytes
        engines.append(Engine.from_pretrained(source, weights, backend, **options))
        return engines[-1]

    yield load
    assert not any(engine.info.cache_blocks_held or core_of(engine).scheduler.waiting for engine in engines)


@pytest.fixture
def engine(load):
    return load()


@pytest.fixture
def watch(monkeypatch):
    """Records the runs of each step that reaches an engine's runner. `before` gets the step's number."""

    def watch(engine, before=lambda number: None):
        steps, answer = [], engine._runner.answer

        def recording(runs, cache, query):
            steps.append([each._replace(blocks=list(each.blocks)) for each in runs])
            before(len(steps))
            return answer(runs, cache, query)

        monkeypatch.setattr(engine._runner, "answer", recording)
        return steps

    return watch


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_model(folder)
    return folder
