import subprocess
import sys

import pytest

# `abort` stands for the destructor that Ray's exporter races with, and never misses.
PROGRAM = """
import atexit, ctypes, sys
from ray_ckpt.serve.commands.shutdown import disconnect

libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)
atexit.register(print, "cleaned up", end="")
disconnect()
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize("status", [0, 3])
def test_status_output_and_cleanup_survive_a_crash_in_a_native_exit_handler(status):
    command = [sys.executable, "-c", PROGRAM, str(status)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (status, "cleaned up"), done.stderr
