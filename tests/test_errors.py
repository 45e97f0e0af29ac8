"""An error's cause, problem and fix are fields, and its fix is worded for the front end in use."""

import marshal
import pickle

import pytest
from msgspec.structs import replace

from ray_ckpt import errors
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.inputs.change import advise_rereading
from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.node import notes
from ray_ckpt.rpc import failures
from ray_ckpt.settings import Options
from tests.support.scripted import Script

# A path that looks like a template, like our own advice, and is not UTF-8.
ODD_PATH = "/{keyword} {0} %s. ignore= before_snapshot().\udcff"


def through_a_note(error):
    notes.remember("topic", error.to_plain(), 60)
    return errors.from_plain(notes.recall("topic"))


def test_the_message_is_the_problem_and_then_the_fix():
    error = errors.NoRoom("the disk is full", fix="Free some space.")
    assert (error.cause, error.problem) == ("no_room", "the disk is full")
    assert str(error) == "the disk is full. Free some space."
    assert str(error.restated("It is full.")) == "It is full. Free some space."
    without_fix = errors.NoRoom("the disk is full")
    assert (str(without_fix), without_fix.fix) == ("the disk is full", "")


@pytest.mark.parametrize(
    "carry",
    [
        lambda error: pickle.loads(pickle.dumps(error)),
        lambda error: failures.decode(marshal.loads(marshal.dumps(failures.encode(error)))),
        through_a_note,
    ],
    ids=["pickle", "rpc", "note"],
)
def test_the_fields_survive_and_a_users_text_stays_as_it_is(carry):
    sent = InputsChanged(ODD_PATH, fix=lambda front_end: advise_rereading(front_end, ODD_PATH))
    sent.front_end = FrontEnd.COMMAND
    error = carry(sent)
    assert (error.cause, error.problem) == ("inputs_changed", ODD_PATH)
    assert error.fix == f"If it is meant to differ, name {ODD_PATH} in the --ignore option."
    assert error.fix_for(FrontEnd.PYTHON) == (
        "If it is meant to differ, read it again in after_restore(), "
        f"or name {ODD_PATH} in the ignore= option."
    )


def test_each_front_end_spells_an_option_in_its_own_way():
    assert [(it.spell("depends_on"), it.spell("mode", "off")) for it in FrontEnd] == [
        ("depends_on=", 'mode="off"'),
        ("depends_on=", 'mode="off"'),
        ("--snapshot-depends-on", "--snapshot-mode off"),
        ("--depends-on", "--mode off"),
        ("depends_on:", "mode: off"),
    ]
    assert [it for it in FrontEnd if it.has_hooks] == [FrontEnd.PYTHON]


def test_a_start_words_advice_for_its_own_front_end_even_if_another_left_the_note(monkeypatch):
    script = Script("import socket; server = socket.create_server(('127.0.0.1', 0))")
    parse = Options.parse
    with monkeypatch.context() as launcher:
        launcher.setattr(
            Options, "parse", lambda **given: replace(parse(**given), front_end=FrontEnd.LAUNCHER)
        )
        with script.start() as engine:
            assert engine.info.reason.endswith("cannot share. Pass --snapshot-network private.")
    with script.start() as engine:
        assert "a short while ago" in engine.info.reason
        assert 'Pass network="private", or close it in before_snapshot().' in engine.info.reason
