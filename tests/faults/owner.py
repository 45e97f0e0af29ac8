"""The process that a fault run harms. It speaks in lines of JSON.

Each is forked from one that has imported this module, which saves most of a fault's time.
"""

import gc
import importlib
import itertools
import json
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress

import botocore.session

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.cli.main import main as ray_ckpt
from ray_ckpt.store.local_files import LocalFiles
from ray_ckpt.store.prefetch import Request, fill_cache
from ray_ckpt.store.remote.s3_files import S3Files
from ray_ckpt.timing import Phases
from tests.support.s3 import WRITER, shared_loader

for module in ("s3fs", "ray_ckpt.lifecycle.first_start", "ray_ckpt.store.remote.upload"):
    importlib.import_module(module)
botocore.session.create_loader = shared_loader
botocore.session.get_session().create_client(
    "s3", "us-east-1", aws_access_key_id=WRITER["key"], aws_secret_access_key=WRITER["secret"]
)
_pauses = []


def say(**message):
    os.write(1, f"\n{json.dumps(message)}\n".encode())


def wait_for_run(**message):
    say(**message)
    os.read(0, 1)


def reach(moment):
    if moment in _pauses:
        _pauses.clear()
        wait_for_run(paused=moment)


def main(pipe, env, folder, task, options):
    for fd in (0, 1, 2):
        os.dup2(pipe.fileno(), fd)
    pipe.close()
    os.environ.update(env)
    os.chdir(folder)
    tempfile.tempdir, enter = None, Phases.__call__
    Phases.__call__ = lambda self, name: reach(name) or enter(self, name)
    task(**options)


def engines(model, mode, pause_at=None, starts=1, sleep=None):
    """With `sleep`, which is whether to keep the context, the pause comes after the start."""
    before = held()
    _pauses.extend([pause_at] if sleep is None else [])
    for _ in range(starts):
        try:
            with Engine.start(f"tests.faults.model:{model}", mode=mode, ignore="KERNEL") as engine:
                outcome = {"origin": engine.info.origin, "reason": engine.info.reason}
                if sleep is not None:
                    engine.call("work")
                    _pauses.append(pause_at)
                    twice(lambda: engine.suspend(keep_context=sleep))
                    reach("asleep")
                    twice(engine.resume)
                outcome |= engine.call("answer")
        except CheckpointError as error:
            outcome = {"origin": "error", "reason": f"{type(error).__name__}: {error}"}
        say(outcome=outcome)
    deadline = time.monotonic() + 30  # threads that wait for a silent store need a moment
    while held() - before and time.monotonic() < deadline:
        time.sleep(0.05)
    say(descriptors=sorted(held() - before), threads=threading.active_count())


def twice(step):
    """A failed suspend or resume loses nothing, so it works once the harm has ended."""
    try:
        step()
    except CheckpointError as error:
        wait_for_run(failed=str(error))
        step()


def launch(server, mode, pause_at=None):
    _pauses.append(pause_at)
    flags = [f"--mode={mode}", "--port=8080", "--listen=127.0.0.1:0"]
    command(["launch", *flags, "--", server, "127.0.0.1", "8080"])


def command(words):
    sys.argv[1:] = words
    ray_ckpt()


def prefetch(folder):
    """As a node does when it joins a cluster."""
    store, (key, snapshot_id) = os.environ["RAY_CKPT_STORE"], folder.split("/")
    result = fill_cache(Request(store=store, storage_options={}, key=key, id=snapshot_id))
    origin = "not prefetched" if result.problem else "prefetched"
    say(outcome={"origin": origin, "reason": result.problem})


def collect(writes):
    """A gc of all but the newest snapshot, which is killed after so many writes."""
    count = itertools.count()

    def mortal(method):
        def call(*args, **kwargs):
            if next(count) == writes:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args, **kwargs)

        return call

    for files, name in itertools.product((LocalFiles, S3Files), ("put", "delete", "delete_folder")):
        setattr(files, name, mortal(getattr(files, name)))
    command(["gc", "--keep=1", "--grace=0", "--unfinished-after=0"])


def held():
    """Open descriptors, less the connections and event loop that an S3 client keeps."""
    gc.collect()
    targets = []
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}"))
    is_remote = os.environ["RAY_CKPT_STORE"].startswith("s3:")
    kept = ("socket:", "anon_inode:[eventpoll]") if is_remote else ()
    # NVML is never shut down.
    return {it for it in targets if not it.startswith(kept) and not it.endswith("/dev/nvidiactl")}


gc.freeze()
