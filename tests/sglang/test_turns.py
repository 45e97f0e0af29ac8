"""What a sleep keeps of the server's KV cache."""

import subprocess

import pytest

from tests.sglang.servers import BIN
from tests.support.servers import PROJECT
from tests.support.suspending import check_conversations, check_pause_between_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def test_a_sleep_keeps_the_newest_conversations_that_fit(restore):
    check_conversations(restore(), length=400)


def test_a_generation_goes_on_after_a_sleep_with_the_same_tokens(restore):
    check_pause_between_tokens(restore())


def test_every_slot_has_memory_before_a_request_gets_it(installed):
    command = [BIN / "python", "-m", "tests.sglang.lazy_slots"]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
