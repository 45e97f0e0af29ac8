"""Classes for the tests of Engine. The engine imports this module, so it imports little."""

import asyncio
import os
import threading
import time

from ray_ckpt import CheckpointMixin


class Refusal(Exception):
    def __init__(self, who, code):
        super().__init__(f"{who} says {code}")
        self.code = code


class Model(CheckpointMixin):
    def __init__(self, greeting="hello"):
        self.greeting, self.token = greeting, os.urandom(8).hex()
        self.events, self.yielded = ["init"], 0
        self.thread = threading.get_ident()
        self.gate = threading.Event()
        self.barrier = threading.Barrier(4, timeout=60)

    def warmup(self):
        self.events.append("warmup")

    def canary(self):
        return {"greeting": self.greeting, "set": {"a", "b"}}

    async def before_snapshot(self):
        self.events.append("before_snapshot")

    async def after_restore(self):
        self.events.append("after_restore")

    def get(self, name):
        return getattr(self, name)

    def echo(self, *args, **kwargs):
        return args, kwargs

    async def shout(self, text):
        await asyncio.sleep(0)
        return text.upper()

    def on_init_thread(self):
        return threading.get_ident() == self.thread

    def meet(self):
        return self.barrier.wait()

    def block(self):
        self.events.append("blocked")
        self.gate.wait(60)
        return "released"

    def release_later(self, seconds):
        threading.Timer(seconds, self.gate.set).start()

    async def wait_for_ever(self):
        self.events.append("waiting")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise

    def throw(self, kind):
        lock_holder = ValueError("holds a lock")
        lock_holder.lock = threading.Lock()
        errors = {
            "custom": Refusal("model", 7),
            "missing file": FileNotFoundError(2, "No such file", "weights.bin"),
            "lock": lock_holder,
            "exit": SystemExit(3),
            "stop": StopIteration(),
        }
        raise errors[kind] from KeyError("deeper")

    def unpicklable(self):
        return threading.Lock()

    def count(self, limit=None):
        self.yielded = 0
        try:
            while self.yielded != limit:
                self.yielded += 1
                yield self.yielded
        finally:
            self.events.append("count ended")

    async def acount(self, limit=None):
        self.yielded = 0
        try:
            while self.yielded != limit:
                self.yielded += 1
                yield self.yielded
        finally:
            self.events.append("acount ended")

    def break_midway(self):
        yield "first"
        raise KeyError("midway")

    def refill(self, size):
        import numpy

        array = numpy.empty(size, "uint8")
        for value in range(3):
            array[:] = value
            yield array

    def die(self):
        if not os.fork():
            time.sleep(60)
        os._exit(7)


class Mortal:
    async def __init__(self, path):
        await asyncio.sleep(0)
        self.path = path

    def warmup(self, steps):
        raise AssertionError("this is no hook")

    async def __del__(self):
        with open(self.path, "a") as file:
            file.write("ended\n")


class Failing(Model):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook
        self.fail("__init__")

    def fail(self, hook):
        if hook == self.hook:
            raise Refusal(hook, 1)

    def warmup(self):
        self.fail("warmup")

    def canary(self):
        return os.urandom(8) if self.hook == "canary" else 0

    async def before_snapshot(self):
        await super().before_snapshot()
        self.fail("before_snapshot")


class Forking:
    def __init__(self):
        import multiprocessing

        self.pool = multiprocessing.get_context("fork").Pool(1)

    def magnitude(self, number):
        return self.pool.apply(abs, (number,))
