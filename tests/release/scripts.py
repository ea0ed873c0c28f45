"""Runs a command of `paddle-infer`, or a script of tools/, in this process."""

import runpy
from unittest import mock

from tests.support import command


def run_script(name, *arguments):
    if not name.endswith(".py"):
        return command.run_command(name, *arguments)

    def main(words):
        with mock.patch("sys.argv", [name, *words]):
            runpy.run_path(str(command.ROOT / "tools" / name), run_name="__main__")

    with mock.patch.object(command, "main", main):
        return command.run_command(*arguments)
