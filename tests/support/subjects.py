"""Classes that hold one kind of resource each."""

import ctypes
import hashlib
import mmap
import multiprocessing
import os
import re
import socket
import subprocess
import sys


class Plain:
    def __init__(self):
        self.token = os.urandom(8).hex()

    def identify(self):
        return self.token

    def run(self, expression):
        return eval(expression, {"self": self, "os": os, "socket": socket})


def _digest(*buffers):
    return [hashlib.sha256(buffer).hexdigest() for buffer in buffers]


class Memory(Plain):
    """Every kind of page that the parallel fill treats differently."""

    def __init__(self):
        super().__init__()
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.striped = mmap.mmap(-1, 8 << 20, flags=private)
        self.striped.write((os.urandom(5000) + bytes(300_000)) * 20)
        self.read_only = mmap.mmap(-1, 1 << 20, flags=private)
        self.read_only.write(os.urandom(1 << 20))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.read_only))
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 1 << 20, mmap.PROT_READ) == 0
        self.shared = mmap.mmap(-1, 1 << 20)
        self.shared.write(os.urandom(1 << 20))
        with open(json_module_path(), "rb") as file:
            self.zeroed_file = mmap.mmap(file.fileno(), 8192, access=mmap.ACCESS_COPY)
        self.zeroed_file.write(bytes(8192))
        self.pipe, theirs = multiprocessing.Pipe()
        forked = multiprocessing.get_context("fork")
        forked.Process(target=self._child, args=(theirs,), daemon=True).start()

    def _child(self, pipe):
        self.striped[:4096] = os.urandom(4096)
        while pipe.recv():
            pipe.send(self._own())

    def _own(self):
        return _digest(self.striped, self.read_only, self.shared, self.zeroed_file)

    def contents(self):
        self.pipe.send(True)
        return self._own(), self.pipe.recv()


def json_module_path():
    import json.decoder

    return json.decoder.__file__


class Holder(Plain):
    def __init__(self, expression):
        super().__init__()
        self.hooks = []
        self.held = eval(expression, {"os": os, "socket": socket, "bound": bound, "daemon": daemon})

    def before_snapshot(self):
        self.hooks.append("before")

    def after_restore(self):
        self.hooks.append("after")


def bound(path):
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(path)
    return sock


def daemon():
    leave = "import os, time\nif not os.fork(): time.sleep(600)"
    subprocess.run([sys.executable, "-c", leave], check=True)


class Moody(Plain):
    """Its canary changes, in every copy, once a file appears."""

    def __init__(self, flag):
        super().__init__()
        self.flag, self.mood = flag, False

    def after_restore(self):
        self.mood = os.path.exists(self.flag)

    def canary(self):
        return self.mood


class Unsteady(Plain):
    def canary(self):
        return os.urandom(8)


class Uncopyable(Plain):
    """Only the original's `after_restore` succeeds."""

    def before_snapshot(self):
        self.home = os.stat("/proc/self/ns/pid").st_ino

    def after_restore(self):
        if os.stat("/proc/self/ns/pid").st_ino != self.home:
            raise RuntimeError("not at home")
        self.resumed = True


class Meddler(Plain):
    def __init__(self, path):
        super().__init__()
        with open(path, "w") as file:
            file.write("new")


class Areas:
    def __init__(self):
        # One mapping, so that no part merges with a neighbour. The parts differ in their flags.
        self.memory, self.size = mmap.mmap(-1, 24 << 20, flags=mmap.MAP_PRIVATE), 8 << 20
        self.memory.madvise(mmap.MADV_DONTDUMP)
        self.memory.madvise(mmap.MADV_RANDOM, self.size, self.size)
        self.memory.madvise(mmap.MADV_NOHUGEPAGE, 2 * self.size, self.size)
        self.memory[: self.size] = self.memory[2 * self.size :] = os.urandom(self.size)
        self.memory[self.size] = 1

    def advised(self):
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        with open("/proc/self/smaps") as smaps:
            flags = dict(re.findall(r"^(\w+)-.*?VmFlags:(.*?)$", smaps.read(), re.M | re.S))
        names = ("dense", "sparse", "declined")
        return {name: "hg" in flags[f"{start + at * self.size:x}"] for at, name in enumerate(names)}
