"""What the tests snapshot. It calls CUDA through ctypes, so it runs on either driver."""

import ctypes as C
import gc
import hashlib
import importlib
import multiprocessing
import os
import signal
import threading
import time

from ray_ckpt.gpu import driver
from ray_ckpt.gpu.inside import device_files

MIB = 1 << 20
U64 = C.c_uint64


class Cuda:
    def __init__(self):
        self.driver = C.CDLL("libcuda.so.1")
        self._runtime = C.CDLL(os.environ["TEST_CUDA_RUNTIME"])  # RTLD_LOCAL, as torch loads it

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    def malloc(self, size):
        pointer = U64()
        assert self.cudaMalloc(C.byref(pointer), U64(size)) == 0
        return pointer.value

    def free(self, address):
        assert self.cudaFree(U64(address)) == 0

    def write(self, address, data):
        assert self.driver.cuMemcpyHtoD_v2(U64(address), data, U64(len(data))) == 0

    def read(self, address, size):
        data = C.create_string_buffer(size)
        assert self.driver.cuMemcpyDtoH_v2(data, U64(address), U64(size)) == 0
        return data.raw


def reshape(module, threads, constants):
    """Change the transfer engine's threads and slots in this process."""
    vars(importlib.import_module(module)).update(constants, thread_count=lambda *_: threads)


def driver_stage():
    return driver.state(os.getpid())


class Buffers:
    """Random bytes on each of `gpus` GPUs. Every third 2 MiB of the large buffers is zero."""

    def __init__(self, sizes=(12 * MIB, 2 * MIB, 5 * MIB + 24, 4096), gpus=1):
        self.cuda, self.buffers = Cuda(), []
        for gpu in range(gpus):
            for size in sizes:
                self.add(size, gpu)

    def add(self, size, gpu=0):
        assert self.cuda.cudaSetDevice(gpu) == 0
        address = self.cuda.malloc(size)
        for index, at in enumerate(range(0, size, 2 * MIB)):
            length = min(2 * MIB, size - at)
            page = bytes(4096) if index % 3 == 1 else os.urandom(4096)
            self.cuda.write(address + at, (page * 512)[:length])
        self.buffers.append((gpu, address, size))

    def drop(self):
        """Free the first buffer, and return its size."""
        gpu, address, size = self.buffers.pop(0)
        assert self.cuda.cudaSetDevice(gpu) == 0
        self.cuda.free(address)
        return size

    def digest(self):
        digest = hashlib.sha1()
        for gpu, address, size in self.buffers:
            assert self.cuda.cudaSetDevice(gpu) == 0
            digest.update(self.cuda.read(address, size))
        return digest.hexdigest()

    def scribble(self):
        gpu, address, _ = self.buffers[0]
        assert self.cuda.cudaSetDevice(gpu) == 0
        self.cuda.write(address + 2 * MIB - 8, os.urandom(8))

    def uuids(self):
        return driver.uuids()

    def scribble_past_the_gate(self):
        with driver.Context(0):
            driver.call("cuMemcpyHtoD_v2", U64(self.buffers[0][1]), os.urandom(8), U64(8))


class Checked(Buffers):
    quiesced = False

    def warmup(self):
        self.first = self.digest()

    def canary(self):
        return self.digest()

    def before_snapshot(self):
        self.quiesced = True

    def survived_a_capture(self):
        """False in a process that was started again."""
        return self.quiesced and self.digest() == self.first


class Loaded(Buffers):
    """A file's bytes on each of `gpus` GPUs, after an allocation of `before` random ones."""

    def __init__(self, path, before=0, gpus=1):
        super().__init__([before] * bool(before))
        with open(path, "rb") as file:
            data = file.read()
        for gpu in range(gpus):
            assert self.cuda.cudaSetDevice(gpu) == 0
            self.buffers.append((gpu, address := self.cuda.malloc(len(data)), len(data)))
            self.cuda.write(address, data)

    def keep_checksum(self):
        """Change two words in such a way that the 64-bit sum stays."""
        from tests.support.snapshots import same_checksum

        address = self.buffers[-1][1]
        self.cuda.write(address, same_checksum(self.cuda.read(address, 16)))


class Tuned:
    """Sets its stack limit, and has a cache whose content it can give up."""

    def __init__(self, stack_limit):
        self.cuda = Cuda()
        self.address = self.cuda.malloc(8 * MIB)
        self.fill_cache()
        assert self.cuda.driver.cuCtxSetLimit(0, U64(stack_limit)) == 0

    def stack_limit(self):
        assert self.cuda.cudaSetDevice(0) == 0
        found = U64()
        assert self.cuda.driver.cuCtxGetLimit(C.byref(found), 0) == 0
        return found.value

    def fill_cache(self):
        assert self.cuda.cudaSetDevice(0) == 0
        self.cuda.write(self.address, data := os.urandom(8 * MIB))
        return data

    def cache(self):
        assert self.cuda.cudaSetDevice(0) == 0
        return self.cuda.read(self.address, 8 * MIB)

    def digest(self):
        return hashlib.sha1(self.cache()).hexdigest()

    def declare_unused(self, offset, size):
        """What is left out of that range, and of one that our allocator does not know."""
        from ray_ckpt.gpu.inside import unused

        ours, foreign = unused.declare([(self.address + offset, size), (1 << 30, size)])
        return [(ours[0] - self.address, ours[1]), foreign[1]]


class Counting(Checked):
    """A thread of its own keeps adding 1 to a number on the GPU, whatever else goes on.

    The thread blocks all signals, and keeps Python's global lock during its writes.
    """

    def __init__(self):
        super().__init__()
        self.address, self.count, self.errors = self.cuda.malloc(2 * MIB), 0, []
        self.cuda.write(self.address, bytes(8))
        threading.Thread(target=self._count, daemon=True).start()
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self):
        """As JAX does."""
        assert self.cuda.cudaSetDevice(0) == 0
        while self.cuda.driver.cuStreamQuery(None) in (0, driver.NOT_READY):
            time.sleep(0.001)
        self.errors.append("cuStreamQuery")

    def _count(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        assert self.cuda.cudaSetDevice(0) == 0
        write, number = C.PyDLL("libcuda.so.1").cuMemcpyHtoD_v2, U64()
        while True:
            self.count += 1
            status = write(U64(self.address), C.byref(U64(self.count)), U64(8))
            status |= self.cuda.driver.cuMemcpyDtoH_v2(C.byref(number), U64(self.address), U64(8))
            if status or number.value != self.count:
                self.errors.append((status, number.value, self.count))

    def findings(self):
        """The calls that have failed and the writes that were lost, once it has counted on."""
        count = self.count
        while self.count < count + 2:
            time.sleep(0.01)
        return self.errors


class Sparse(Buffers):
    """Many allocations, of which a few bytes are written and read."""

    def __init__(self, count):
        self.cuda = Cuda()
        self.buffers = [(0, self.cuda.malloc(2 * MIB), 16) for _ in range(count)]
        for index, (_, address, _) in enumerate(self.buffers):
            self.cuda.write(address, index.to_bytes(16))


class Managed(Buffers):
    def __init__(self):
        super().__init__()
        assert self.cuda.cudaMallocManaged(C.byref(U64()), U64(MIB), 1) == 0


class Sharing(Buffers):
    def __init__(self, size):
        super().__init__([size])
        status = self.cuda.cudaIpcGetMemHandle(C.create_string_buffer(64), U64(self.buffers[0][1]))
        if status:
            raise RuntimeError(f"cudaIpcGetMemHandle: {status}")


class Unseen(Buffers):
    """Memory that the allocator library does not see, like that of a program's textures."""

    def __init__(self, size):
        super().__init__([2 * MIB])
        driver.call("cuMemAlloc_v2", C.byref(pointer := U64()), U64(size))
        self.cuda.write(pointer.value, os.urandom(MIB) * (size // MIB))
        self.buffers.append((0, pointer.value, size))


def _child(kind, connection):
    if kind == "cuda":
        buffers = Buffers([4 * MIB])
    elif kind == "nvml":
        assert C.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
    connection.send(None)
    while connection.recv():
        connection.send(buffers.digest() if kind == "cuda" else kind)


class Family(Buffers):
    """Has children that hold the GPU's device files in different ways."""

    def __init__(self, kinds):
        super().__init__([4 * MIB])
        self.connections = []
        for kind in kinds:
            context = multiprocessing.get_context("fork" if kind == "fork" else "spawn")
            ours, theirs = context.Pipe()
            context.Process(target=_child, args=(kind, theirs), daemon=True).start()
            ours.recv()
            self.connections.append(ours)

    def digest(self):
        for connection in self.connections:
            connection.send(True)
        return [super().digest(), *(connection.recv() for connection in self.connections)]


class ForksAfterNvml:
    """As vllm.LLM does. The child's checkpoint leaves the parent's descriptors open."""

    def __init__(self):
        assert C.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
        # The simulated driver has one descriptor for NVML and CUDA, and would close it itself.
        copies = list(map(os.dup, device_files.descriptors()))
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        context.Process(target=_child, args=("cuda", theirs), daemon=True).start()
        self.connection.recv()
        for fd in copies:
            os.close(fd)

    def digest(self):
        self.connection.send(True)
        return self.connection.recv()


class Model(Checked):
    """Stands in for ray_ckpt.bench.model.Weights, which needs torch's CUDA build."""

    def __init__(self, size):
        super().__init__([max(size // 4, 2 * MIB)] * 4)

    infer = Buffers.digest

    def inference_seconds(self):
        began = time.perf_counter()
        self.infer()
        return time.perf_counter() - began

    def allocates(self):
        self.cuda.free(self.cuda.malloc(4 * MIB))
        return True

    def trim(self):
        pass

    def drop_half(self):
        return self.drop() + self.drop()


class Hog:
    """Takes all of the GPU's free memory but `spare` bytes."""

    def __init__(self, spare):
        from ray_ckpt.gpu.devices import Devices

        cuda = Cuda()
        assert cuda.cudaSetDevice(0) == 0
        cuda.free(0)
        cuda.malloc((Devices(os.environ).free()[0] - spare) // (2 * MIB) * (2 * MIB))


class Untidy(Checked):
    """Leaves garbage whose finalizer frees GPU memory, and has the collector run very often."""

    def litter(self):
        class Garbage:
            def __del__(garbage):
                self.cuda.cudaFree(U64(garbage.address))
                if self.litters:
                    leave()

        def leave():
            garbage = Garbage()
            garbage.cycle, garbage.address = garbage, self.cuda.malloc(2 * MIB)

        self.litters = True
        leave()
        gc.set_threshold(50, 1, 1)

    def is_collecting(self):
        self.litters = False
        return gc.isenabled()
