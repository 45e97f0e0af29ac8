"""`inspect` and `explain` let users check what their own Engine depends on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

MODULE = """
import os

class Model:
    def __init__(self, name, scale=1):
        self.text = open(name).read()
        self.variables = os.getenv("FLAVOUR"), os.getenv("HF_TOKEN"), os.getenv("X")
        os.makedirs("out", exist_ok=True)
"""
START = "Engine.start({}, ('c',), dict(scale=2), version=3, ignore='X').close()"
SAME = ["--args", '["c"]', "--kwargs", '{"scale": 2}', "--version", "3", "--ignore", "X"]


def cli(*words):
    command = [Path(sys.executable).with_name("ray-ckpt"), *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(params=["model.Model", "'model:Model'"])
def captured(request, folder, monkeypatch):
    monkeypatch.setenv("FLAVOUR", "vanilla-bean"), monkeypatch.setenv("HF_TOKEN", "hf_abcdef")
    Path("model.py").write_text(MODULE), Path("c").write_text("one")
    script = f"import model; from ray_ckpt import Engine; {START.format(request.param)}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_inspect_lists_inputs_and_exclusions_by_name_only(captured):
    key = json.loads(cli("ls", "--json").stdout)[0]["key"]
    as_json, text = cli("inspect", key, "--json").stdout, cli("inspect", key).stdout
    inputs = json.loads(as_json)[0]["inputs"]
    assert (inputs["files"]["./c"], inputs["variables"]["FLAVOUR"]) == (["read"], "set")
    assert (inputs["variables"]["HF_TOKEN"], inputs["excluded"]["X"]) == ("set", "named in ignore")
    assert inputs["outputs"] == {"./out": "folder"}
    assert ["./c", "read"] in [line.split() for line in text.splitlines()]
    assert "named in ignore" in text
    assert "vanilla-bean" not in as_json + text and "hf_abcdef" not in as_json + text


def test_explain_takes_an_engine_class(captured):
    done = cli("explain", "model:Model", *SAME)
    assert done.returncode == 0 and "are unchanged" in done.stdout
    Path("c").write_text("two")
    done = cli("explain", "model:Model", *SAME)
    assert done.returncode == 3 and "/c changed" in done.stdout


def test_explain_refuses_arguments_that_are_not_json_or_not_for_a_class(folder):
    Path("model.py").write_text(MODULE)
    assert "--args must be JSON" in cli("explain", "model:Model", "--args", "c").stderr
    assert "model:Absent is no class" in cli("explain", "model:Absent", *SAME).stderr
