"""Runs the command line: in this process, which is quick, or in its own, for pipes, terminals and signals."""

import json
import subprocess
import sys
from typing import NamedTuple

import pytest

from aiocontainer import cli

COMMAND = [sys.executable, "-m", "aiocontainer"]


class Result(NamedTuple):
    status: int
    out: bytes
    err: str

    @property
    def text(self):
        return self.out.decode()

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def command(capfdbinary, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capfdbinary.readouterr()
        monkeypatch.setattr(sys, "argv", ["aiocontainer", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capfdbinary.readouterr()
        assert ended.value.code == status, (out, err)
        return Result(status, out, err.decode())

    return run


def piped(*arguments, input=b"", status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=input, capture_output=True, timeout=100)
    assert done.returncode == status, done.stderr
    return Result(status, done.stdout, done.stderr.decode())
