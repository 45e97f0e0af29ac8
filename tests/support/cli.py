"""Runs the ray-ckpt command in the test's own process."""

import json
import sys

import msgspec
import pytest

from ray_ckpt.cli.main import main


class Result(msgspec.Struct):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ray-ckpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code, *capsys.readouterr())

    return run
