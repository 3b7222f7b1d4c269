import json

import pytest

from qlayers.cli import main


class Command:
    """Runs `qlayers` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        self.capsys.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        output = self.capsys.readouterr()
        assert code == status, output.out + output.err
        return output

    def report(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)

    def error(self, *arguments, status=1):
        output = self(*arguments, status=status)
        assert not output.out and output.err.startswith("qlayers: error: ") and output.err.count("\n") == 1
        return output.err


@pytest.fixture
def qlayers(capsys):
    return Command(capsys)
