"""A failed capture is remembered only while what the engine read stays the same."""

import re
import shutil

import pytest

from ray_ckpt import Engine

MODULE = """
import os

class Model:
    def __init__(self):
        self.out = open(os.path.join(os.path.dirname(__file__), "../out"), "w")

    def before_snapshot(self):
        if os.environ.get("CLOSE_IT"):
            self.out.close()
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (path := tmp_path / "code/holds_a_file.py").write_text(MODULE)
    monkeypatch.syspath_prepend(path.parent)
    assert "open for writing" in start().reason
    assert "a short while ago" in start().reason
    return path


def start():
    with Engine.start("holds_a_file:Model") as engine:
        return engine.info


def test_an_edit_ends_it(module):
    module.write_text(MODULE.replace("if os", "if not os"))
    assert start().origin == "captured"


def test_so_does_a_variable(module, monkeypatch):
    monkeypatch.setenv("CLOSE_IT", "1")
    assert start().origin == "captured"


def test_the_message_says_how_to_clear_it(module):
    advice = r"reopen it in after_restore\(\)\. To try again now, remove (.*/notes)\.$"
    shutil.rmtree(re.search(advice, start().reason)[1])
    reason = start().reason
    assert "open for writing" in reason and "a short while ago" not in reason
