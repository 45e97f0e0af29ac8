"""Starts engines as in another Kubernetes pod than the one that took the snapshot."""

import ctypes
import os
import socket
from contextlib import closing, contextmanager
from unittest import mock

from tests.support.servers import MODEL, Launched

_NEW_UTS_NAMESPACE = 0x04000000
_COMPILE_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


def pod_variables(name, subnet, services):
    """What the kubelet sets in a pod whose namespace has these Services."""
    variables = {"HOSTNAME": name, "POD_NAME": name}
    for number, service in enumerate(["KUBERNETES", *services], 1):
        host = f"127.96.{subnet}.{number}"
        variables |= {
            f"{service}_SERVICE_HOST": host,
            f"{service}_SERVICE_PORT": "443",
            f"{service}_SERVICE_PORT_HTTPS": "443",
            f"{service}_PORT": f"tcp://{host}:443",
            f"{service}_PORT_443_TCP": f"tcp://{host}:443",
            f"{service}_PORT_443_TCP_ADDR": host,
            f"{service}_PORT_443_TCP_PORT": "443",
            f"{service}_PORT_443_TCP_PROTO": "tcp",
        }
    return variables


FIRST_POD = pod_variables("model-7d4b9-x2k8p", 0, ["FOO", "RETIRED"])
SECOND_POD = pod_variables("model-7d4b9-m5q7z", 1, ["FOO", "VLLM", "SGLANG"])


@contextmanager
def in_second_pod(folder):
    """With another host name, other Services and empty caches, for this thread and its children."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/uts") as first, mock.patch.dict(os.environ, SECOND_POD):
        assert libc.unshare(_NEW_UTS_NAMESPACE) == 0
        try:
            socket.sethostname(SECOND_POD["HOSTNAME"])
            for name in ("HOME", "HF_HOME", "RAY_CKPT_CACHE_DIR"):
                os.environ[name] = str(folder / "second pod" / name)
            yield
        finally:
            assert libc.setns(first.fileno(), _NEW_UTS_NAMESPACE) == 0


@contextmanager
def second_pod(program, flags, capture, folder):
    """Yields the ready server. It must ask the hub once, and download nothing."""
    env = {key: value for key, value in capture.env.items() if key not in FIRST_POD}
    env |= SECOND_POD
    empty = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "RAY_CKPT_CACHE_DIR", *_COMPILE_CACHES)
    env |= {variable: str(folder / variable) for variable in empty}
    env["HF_TOKEN"] = capture.hub.token
    rename = 'echo "$0" > /proc/sys/kernel/hostname && exec "$@"'
    renamed = ["unshare", "--uts", "sh", "-c", rename, SECOND_POD["HOSTNAME"]]
    asked_before = len(capture.hub.requests)

    with closing(Launched(program, flags, env, folder, renamed)) as server:
        yield server.ready()
        assert "origin=restored" in server.log
    assert capture.hub.requests[asked_before:] == [f"/api/models/{MODEL}/revision/main"]
    assert not list(folder.rglob("models--*"))
