"""Runs the command in this process, in an empty folder."""

import json

import pytest

from abut.cli import main


class Command:
    def __init__(self, capsys):
        self._capsys = capsys

    def text(self, *arguments):
        status, printed = main(arguments), self._capsys.readouterr()
        assert status == 0, printed.err
        self.notes = printed.err
        return printed.out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"), parse_constant=pytest.fail)

    def error(self, *arguments):
        status, printed = main(arguments), self._capsys.readouterr()
        assert status != 0 and not printed.out
        (line,) = printed.err.splitlines()
        assert line.startswith("abut: error: ")
        return line


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
