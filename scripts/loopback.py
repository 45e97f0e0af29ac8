#!/usr/bin/env python3
"""loopback.py COMMAND...: run a command that can reach nothing but this machine.

Ray asks cloud metadata addresses even with usage statistics off, and S3 clients do too. Root gets
a network namespace with only `lo`; anyone else gets the settings alone.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def main() -> int:
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        with socket.socket() as sock:
            fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    models = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    with tempfile.TemporaryDirectory(prefix="home-") as home:
        # With this file present, Ray does not look for a cloud provider.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {**os.environ, **SETTINGS, "HOME": home, "HF_HOME": models, "LOOPBACK_ONLY": "1"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # install.sh leaves compiling to the first import
        child = subprocess.Popen(sys.argv[1:], env=env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
