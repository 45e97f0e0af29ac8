"""The classes of test_actors.py and test_ray_data.py. The tests decorate them."""

import asyncio
import decimal
import os
import socket
import sys
import threading
from pathlib import Path

import numpy
import ray

from ray_ckpt import CheckpointMixin, checkpointable

LARGE = 1 << 20  # numbers, which is far more than a socket's buffer takes


class Refused(Exception):
    def __init__(self, code):
        super().__init__(f"refused with {code}")
        self.code = code


def mapped_file(array):
    """The name of the file that contains this array's memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line.partition("/")[2]


class Base(CheckpointMixin):
    def __init__(self):
        self.token = os.urandom(8).hex()

    def started(self):
        return self.checkpoint_info.origin, self.token

    def reason(self):
        return self.checkpoint_info.reason


class Sync(Base):
    LIMIT = 3
    calls = 0
    farewell = None

    def __init__(self, start=0):
        super().__init__()
        decimal.getcontext().prec = 5
        self.count = start
        self.state = numpy.zeros(LARGE)
        self.kept = []
        self.words = iter(["only"])
        self.tries = 0
        self.thread = threading.get_ident()
        self.meeting = threading.Barrier(70)

    def __del__(self):
        if self.farewell:
            Path(self.farewell).write_text(self.last_words)

    def __ray_shutdown__(self):
        self.last_words = "after the hook"

    def __len__(self):
        return self.count

    def add(self, amount=1, *, times=1):
        self.count += amount * times
        return self.count

    def thread_state(self):
        return threading.get_ident() == self.thread, str(decimal.Decimal(1) / 3)

    @classmethod
    def count_calls(cls):
        cls.calls += 1
        return cls.calls

    @staticmethod
    def double(value):
        return 2 * value

    @ray.method(num_returns=2)
    def pair(self):
        return decimal.Decimal(1), "two"

    def count_to(self, end):
        for number in range(end):
            self.state[:] = number
            yield self.state
        raise Refused(end)

    def fail(self):
        raise Refused(7)

    @ray.method(max_task_retries=3, retry_exceptions=[Refused])
    def flaky(self):
        self.tries += 1
        if self.tries < 3:
            raise Refused(self.tries)
        return self.tries

    def next_word(self):
        return next(self.words)

    def fill(self, value):
        self.state[:] = value
        return self.state

    def keep(self, array):
        self.kept.append(array)
        return array.flags.writeable, "plasma" in mapped_file(array)

    def kept_sums(self):
        return [float(array.sum()) for array in self.kept]

    def echo(self, value):
        return value

    def meet(self):
        return self.meeting.wait(120)

    def surroundings(self):
        context = ray.get_runtime_context()
        variables = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "FLAVOUR")]
        return variables, ray.get_gpu_ids(), context.get_actor_name()

    def use_ray(self):
        return ray.put(1)

    def task_id(self):
        return ray.get_runtime_context().get_task_id()

    def leave(self, farewell):
        self.farewell = farewell
        ray.actor.exit_actor()

    def quit(self):
        sys.exit(3)

    def crash(self):
        os.kill(os.getpid(), 9)


class Async(Base):
    async def __init__(self):
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self.opened = asyncio.Event()
        self.cancelled = asyncio.Event()
        self.waiting = asyncio.Event()
        self.unblocked = threading.Event()

    async def wait(self):
        await self.opened.wait()
        return "opened"

    def open(self):
        self.opened.set()
        return asyncio.get_running_loop() is self.loop

    async def hang(self):
        try:
            self.waiting.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise

    async def until(self, event):
        return await getattr(self, event).wait()

    async def letters(self, word):
        task = asyncio.current_task()
        for letter in word:
            yield letter, asyncio.current_task() is task

    async def fail(self):
        raise Refused(8)

    async def block(self):
        return self.unblocked.wait(120)

    @ray.method(concurrency_group="side")
    async def unblock(self):
        self.unblocked.set()
        return asyncio.get_running_loop() is self.loop


@checkpointable
class Importable(Base):
    def itself(self):
        return self


class UsesRay(Base):
    def __init__(self, name):
        super().__init__()
        try:
            self.peer = ray.get_actor(name)
        except Exception:
            self.peer = None

    def ask(self):
        return ray.get(self.peer.add.remote())


class GivenPeer(UsesRay):
    def __init__(self, peers):
        self.peer = peers[0]


class Asks(Base):
    def __init__(self, question):
        super().__init__()
        answer = getattr(ray.get_runtime_context(), question)
        self.answer = answer() if callable(answer) else answer

    def told(self):
        return self.answer

    crash = Sync.crash


class Gated(Base):
    """Its initialisation waits until the test, which listens on this port, hangs up."""

    def __init__(self, port):
        super().__init__()
        with socket.create_connection(("127.0.0.1", port)) as gate:
            gate.recv(1)


class Scale(Base):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def scale(self, ids):
        return {"id": ids * self.factor, "origin": [self.checkpoint_info.origin] * len(ids)}

    def __call__(self, batch):
        return self.scale(numpy.asarray(batch["id"]))


class ScaleInParts(Scale):
    def __call__(self, batch):
        for part in numpy.array_split(batch["id"], 2):
            yield self.scale(part)


class ScaleAsync(Scale):
    async def __call__(self, batch):
        await asyncio.sleep(0)
        yield self.scale(batch["id"])


class ScaleRow(Scale):
    def __call__(self, row):
        return {"id": row["id"] * self.factor, "origin": self.checkpoint_info.origin}


class Formats(Base):
    """Returns its batch, in whatever format, with a column that says how it was started."""

    def __call__(self, batch, fail=False):
        if fail:
            raise Refused(9)
        label = ray.data.DataContext.get_current().get_config("label")
        if hasattr(batch, "append_column"):
            size = len(batch)
            batch = batch.append_column("origin", [[self.checkpoint_info.origin] * size])
            return batch.append_column("label", [[label] * size])
        size = len(batch["id"])
        batch["origin"] = [self.checkpoint_info.origin] * size
        batch["label"] = [label] * size
        return batch
