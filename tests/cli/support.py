import sys

import pytest

from fastrl.cli import main

TINY = "--no-preset --hidden 8 --population 8 --noise-table-size 1e5"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process: (exit status, standard output, standard error)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *whole_words):
        try:
            main([*line.split(), *whole_words])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def refusal(result):
    """The one line with which a command refused its input."""
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), result
    return err
