"""What a sleep keeps of the server's KV cache."""

import pytest

from tests.support.suspending import check_conversations, check_pause_between_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def test_a_sleep_keeps_the_newest_conversations_that_fit(restore):
    check_conversations(restore(), length=400)


def test_a_generation_goes_on_after_a_sleep_with_the_same_tokens(restore):
    check_pause_between_tokens(restore())
