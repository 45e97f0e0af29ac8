"""After a failed capture, the original serves only if its canary still gives the same result."""

import pytest

from tests.support.scripted import Script

LOSES_STATE = """
    state = {"constant": 7}
    def canary(): return state["constant"]
    def before_snapshot(): state["constant"] = 0
"""
KEEPS_STATE = """
    state = {"constant": 7}
    def canary(): return state["constant"]
    def after_restore(): state["resumed"] = True
"""


@pytest.fixture
def uncapturable(tmp_path):
    return f"    held = open({str(tmp_path / 'out')!r}, 'w')\n"


@pytest.mark.parametrize("reason", ["canary", "open for writing"])
def test_an_original_that_lost_state_is_started_again(reason, uncapturable):
    source = LOSES_STATE if reason == "canary" else LOSES_STATE + uncapturable
    with Script(source).start() as engine:
        assert engine.info.origin == "cold" and reason in engine.info.reason
        assert engine.call("get", "state") == {"constant": 7}


def test_an_original_that_passes_its_canary_goes_on(uncapturable):
    with Script(KEEPS_STATE + uncapturable).start() as engine:
        assert engine.info.origin == "cold"
        assert engine.call("get", "state") == {"constant": 7, "resumed": True}
