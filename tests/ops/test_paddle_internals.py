import re

from tests.support.command import ROOT

PRIVATE = re.compile(
    r"\bpaddle\.(base|framework|original_init|(\w+\.)*_(?!_(version|path)__))|\._(copy_to|slice|equals|is_init\w*)\("
)


def test_only_one_module_uses_paddle_s_private_names():
    users = {path.name for path in (ROOT / "paddle_infer").rglob("*.py") if PRIVATE.search(path.read_text("utf-8"))}
    assert users == {"paddle_internals.py", "bundled_script.py"}  # The script runs without this package.
