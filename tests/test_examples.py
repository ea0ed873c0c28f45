"""Runs the scripts in examples/ and the manual's Python, and parses the commands of the README and the guides."""

import ast
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import skimage.data
import typer
from PIL import Image

from paddle_infer import Engine
from paddle_infer.cli.app import app
from paddle_infer.options import options_from
from tests.support.command import ROOT
from tests.support.oracle import SMOLLM2

GUIDES = ROOT / "docs/guides"
# Patterns for what each script prints.
SCRIPTS = {
    "async_chat.py": r".*Paris.*\n.*Rome.*\n.*Tokyo.*\n",
    "caption.py": r"cat\.png: .*\bcat.*\n",
    "generate.py": r"The capital of France is Paris\nWater boils at .+\n.*Tokyo.*\n",
    "label_tickets.py": r"(payment .*\ndelivery .*\nsoftware .*\n){3}",
    "search.py": r"Refunds .*\n",
}


@pytest.fixture
def shared_models(smollm2, monkeypatch):
    """The examples get the session's SmolLM2, and leave it open. Their options are still checked."""
    load, close = Engine.from_pretrained, Engine.close

    def from_pretrained(source, **options):
        options_from((), options)
        return smollm2 if source == SMOLLM2 else load(source, **options)

    monkeypatch.setattr(Engine, "from_pretrained", from_pretrained)
    monkeypatch.setattr(Engine, "close", lambda engine: None if engine is smollm2 else close(engine))


def run_python_of(page: Path) -> dict:
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(block, names)
    return names


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_script(script, shared_models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(skimage.data.chelsea()).save("cat.png")
    monkeypatch.setattr("sys.argv", [str(script), "cat.png"])
    runpy.run_path(str(script), run_name="__main__")
    assert re.fullmatch(SCRIPTS[script.name], capsys.readouterr().out)


def test_the_readmes_python(shared_models, capsys):
    run_python_of(ROOT / "README.md")
    assert re.fullmatch(r" Paris.*return.*Tokyo.*", capsys.readouterr().out, re.S)


def test_the_python_of_the_guide_to_generating(shared_models, capsys):
    names = run_python_of(GUIDES / "generate.md")
    assert "Rome" in capsys.readouterr().out
    assert json.loads(names["reply"].text) == {"city": "Paris"}


def test_the_python_of_the_guide_to_labels(shared_models):
    assert run_python_of(GUIDES / "label-a-table.md")["result"].label == "payment"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(GUIDES.glob("*.md"))], ids=lambda path: path.name)
def test_a_pages_commands_have_real_flags_and_files(page):
    text, commands = page.read_text().replace("\\\n", ""), typer.main.get_command(app).commands
    for line in re.findall(r"^(?:\$ )?paddle-infer (.*)", text, re.M):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)  # Raises for an unknown flag or a bad value.
    assert all((ROOT / path).is_file() for path in re.findall(r"\b(?:examples|tools)/[\w.]+\.\w+", text))


def test_the_page_of_errors_quotes_real_messages():
    """Each fixed part of a quotation is in some string of the package."""
    trees = (ast.parse(path.read_text()) for path in (ROOT / "paddle_infer").rglob("*.py"))
    strings = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/errors.md").read_text(), re.M)
    parts = [part.strip() for quote in re.findall(r"`(.*?)`", " ".join(cells)) for part in quote.split("…")]
    assert parts and [part for part in parts if part not in strings] == []
