"""Makes the test process look as if it ran in another pod of the same deployment."""

import contextlib
import ctypes
import os
import socket

import pytest

NEW_UTS_NAMESPACE = 0x04000000
NAME = "model-5c7f9-x2k4q"
VARIABLES = {
    "HOSTNAME": NAME,
    "POD_NAME": NAME,
    "KUBERNETES_SERVICE_HOST": "10.96.0.2",
    "KUBERNETES_PORT": "tcp://10.96.0.2:443",
    "REDIS_SERVICE_HOST": "10.96.3.4",
    "REDIS_SERVICE_PORT": "6379",
    "REDIS_PORT": "tcp://10.96.3.4:6379",
    "REDIS_PORT_6379_TCP_ADDR": "10.96.3.4",
}


@contextlib.contextmanager
def second_pod(tmp_path):
    """With another host name, other Services and empty caches, for this thread and its children."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/uts") as first, pytest.MonkeyPatch.context() as patch:
        assert libc.unshare(NEW_UTS_NAMESPACE) == 0
        try:
            socket.sethostname(NAME)
            for name, value in VARIABLES.items():
                patch.setenv(name, value)
            for name in ("HOME", "HF_HOME", "RAY_CKPT_CACHE_DIR"):
                patch.setenv(name, os.path.join(tmp_path, "second pod", name))
            yield
        finally:
            assert libc.setns(first.fileno(), NEW_UTS_NAMESPACE) == 0
