"""The process that starts engines in a fault run. It speaks in lines of JSON.

python -m tests.faults.owner DATA MODE [--pause-at PHASE] [--starts N]
"""

import argparse
import gc
import hashlib
import json
import mmap
import os
import sys
import threading
import time
from contextlib import suppress

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.timing import Phases


class Model:
    """It has no canary, which would hide a wrong restore from the run."""

    def __init__(self, data):
        with open(data, "rb") as file:
            self.weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.heap = bytearray(os.urandom(4 << 20))
        self.token = hashlib.sha256(self.heap).hexdigest()

    def answer(self):
        weights, heap = (hashlib.sha256(part).hexdigest() for part in (self.weights, self.heap))
        return {"weights": weights, "heap": heap, "token": self.token}


def say(**message):
    print(json.dumps(message), flush=True)


def pause_at(phase):
    enter, waiting = Phases.__call__, [phase]

    def entering(self, name):
        if name in waiting:
            waiting.clear()
            say(paused=name)
            sys.stdin.readline()
        return enter(self, name)

    Phases.__call__ = entering


def held():
    """Open descriptors, less the connections and event loop that an S3 client keeps."""
    gc.collect()
    targets = []
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}"))
    kept = ("socket:", "anon_inode:[eventpoll]") if "s3fs" in sys.modules else ()
    return {target for target in targets if not target.startswith(kept)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("mode")
    parser.add_argument("--pause-at")
    parser.add_argument("--starts", type=int, default=1)
    options = parser.parse_args()
    pause_at(options.pause_at)
    before = held()
    for _ in range(options.starts):
        try:
            with Engine.start(f"{__spec__.name}:Model", (options.data,), mode=options.mode) as one:
                outcome = {"origin": one.info.origin, "reason": one.info.reason}
                outcome |= one.call("answer")
        except CheckpointError as error:
            outcome = {"origin": "error", "reason": f"{type(error).__name__}: {error}"}
        say(outcome=outcome)
    deadline = time.monotonic() + 30  # threads that wait for a silent store need a moment
    while held() - before and time.monotonic() < deadline:
        time.sleep(0.05)
    say(descriptors=sorted(held() - before), threads=threading.active_count())


if __name__ == "__main__":
    main()
