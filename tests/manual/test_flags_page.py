import typer

from paddle_infer.cli.app import app
from tools.flags_page import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "A flag has changed. Run `python -m tools.flags_page`."


def test_the_page_has_every_flag():
    commands = [each for each in typer.main.get_command(app).commands.values() if not each.hidden]
    flags = {flag for command in commands for each in command.params for flag in each.opts if flag.startswith("--")}
    text = page()
    assert flags and [flag for flag in flags if f"`{flag} " not in text and f"`{flag}`" not in text] == []
