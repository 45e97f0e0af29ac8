"""Fixtures for the tests of a launcher, whose conftest.py supplies `program` and `capture`."""

from contextlib import ExitStack, closing

import pytest

from tests.support.servers import Launched


@pytest.fixture
def launch(program, tmp_path):
    with ExitStack() as stack:
        yield lambda flags, env: stack.enter_context(
            closing(Launched(program, flags, env, tmp_path))
        )


@pytest.fixture
def restore(capture, launch):
    """Starts a server from the shared snapshot. It cannot fall back to a cold start."""

    def start(*flags, **env):
        return launch([*capture.flags, "--snapshot-mode=require", *flags], {**capture.env, **env})

    return start
