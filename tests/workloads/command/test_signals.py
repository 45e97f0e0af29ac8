"""The kernel may give a process's signal to any of its threads."""

import os
import signal

import psutil
import pytest

from tests.support.waiting import eventually
from tests.workloads.command.launches import Launch


@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_a_signal_that_another_thread_takes_ends_the_launcher(port, server, moment):
    command = ["sleep", "600"] if moment == "starting" else [server, "127.0.0.1", port]
    launch = Launch("--port", port, "--", *command)
    try:
        eventually(lambda: ("Starting" if moment == "starting" else "origin=") in launch.log)
        process = psutil.Process(launch.process.pid)
        eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
        oldest = next(thread.id for thread in process.threads() if thread.id != process.pid)
        os.kill(oldest, signal.SIGTERM)  # Linux prefers the thread that is named
        assert launch.process.wait(30) == -signal.SIGTERM
    finally:
        launch.__exit__()
