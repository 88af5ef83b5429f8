import re

import pytest

from ovserve.cli.main import main


def help_of(capsys, *command):
    with pytest.raises(SystemExit) as caught:
        main([*command, "--help"])
    assert caught.value.code == 0
    return capsys.readouterr().out


def test_every_command_has_its_help(capsys):
    commands = re.findall(r"^    ([a-z]+) ", help_of(capsys), re.MULTILINE)
    assert {"bench", "serve"} < set(commands)
    for command in commands:
        assert help_of(capsys, command).startswith(f"usage: ovserve {command}")
