"""What the fleet's replicas run."""

import ctypes
import hashlib
import mmap
import os
import socket
import subprocess


class Token:
    def __init__(self, ballast=0, gate=None):
        self.token = os.urandom(8).hex()
        self.ballast = os.urandom(ballast)
        if gate:  # a socket that keeps every replica here until all have missed
            with socket.create_connection(("127.0.0.1", gate)) as waiting:
                waiting.recv(1)

    def report(self):
        return {"token": self.token, "digest": hashlib.sha256(self.ballast).hexdigest()}


class Compiled(Token):
    """Like a model, it maps weights from the home folder and compiles into a cache there."""

    def __init__(self):
        super().__init__()
        cache = os.path.expanduser("~/.cache")
        with open(f"{cache}/hub/weights.bin", "rb") as file:
            self.weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        os.makedirs(f"{cache}/kernels")
        source = f"int kernel(int x) {{ return x * {int(self.token[:3], 16)}; }}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-o", f"{cache}/kernels/kernel.so", "-"]
        subprocess.run(command, input=source.encode(), check=True)
        self.library = ctypes.CDLL(f"{cache}/kernels/kernel.so")

    def report(self):
        return {
            "token": self.token,
            "digest": f"{hashlib.sha256(self.weights).hexdigest()} {self.library.kernel(3)}",
            "home": os.environ["HOME"],
            "host": socket.gethostname(),
        }
