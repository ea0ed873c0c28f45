import shutil

import pytest

from paddle_infer import Engine


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return Engine.from_pretrained(tiny_folder, backend="cpu")


@pytest.fixture(scope="module")
def original(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    engine.export(folder)
    return folder


@pytest.fixture
def exported(original, tmp_path):
    return shutil.copytree(original, tmp_path / "export")
