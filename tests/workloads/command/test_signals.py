"""A signal ends the launcher, whichever thread takes it, and whenever it comes."""

import os
import signal
import subprocess
import sys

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


IN_A_FINALIZER = """
from ray_ckpt.workloads.command.workload import CommandServer

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def initialize(*_):
    Garbage()
    time.sleep(20)

CommandServer.initialize = initialize
"""
WHILE_EXITING = "atexit.register(signal.raise_signal, signal.SIGTERM)"


@pytest.mark.parametrize("setup", [IN_A_FINALIZER, WHILE_EXITING], ids=["finalizer", "exit"])
def test_a_signal_ends_the_launcher_where_python_drops_exceptions(port, setup):
    program = f"import atexit, signal, time\n{setup}\nfrom ray_ckpt.cli.main import main\nmain()"
    words = ["launch", "--mode=off", f"--port={port}", "--", "false"]
    ended = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == -signal.SIGTERM, ended.stderr
    assert "Traceback" not in ended.stderr
