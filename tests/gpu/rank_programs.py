"""Programs with several ranks, beside the plain one in tests/support/cuda/ranks.py."""

import ctypes as C
import multiprocessing
import os
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu.programs import MIB, U64, Cuda
from tests.support.cuda.ranks import Rank, Ranks, UniqueId
from tests.support.waiting import eventually

SYS_FUTEX = "202"
_replays = []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def has_loaders_memory():
    from ray_ckpt.gpu.inside import steps

    return steps.state.has_loaders_memory


def start_replay():
    """In a sleeping rank, start a thread that replays the graph. Returns when that waits."""
    rank = Rank.of_this_process

    def replay():
        assert rank.cuda.cudaSetDevice(rank.gpu) == 0
        return rank.replay_graph()

    pool = ThreadPoolExecutor(1)
    thread = pool.submit(threading.get_native_id).result()
    _replays.append(future := pool.submit(replay))
    pool.shutdown(wait=False)
    system_call = Path(f"/proc/self/task/{thread}/syscall")
    eventually(lambda: future.running() and system_call.read_text().split()[0] == SYS_FUTEX)


def replayed():
    return _replays.pop().result()


class Grouped(Ranks):
    """As a server has: several communicators, of which one has a single rank and one is gone."""

    def __init__(self, count, is_linked=False):
        super().__init__(range(count), is_linked=is_linked)
        for size in (2, 1, 2):
            self.each("split", size)
        assert self.each("destroy") == [0] * count

    def canary(self):
        return super().canary() + self.each("all_reduce", 1)

    @staticmethod
    def expected(count):
        pairs = [4.0 * (rank // 2) + 3 for rank in range(count)]
        return [count * (count + 1) / 2] * 2 * count + pairs


class Prepared(Ranks):
    """Each rank evaluates `expression` before it joins the others, or if it joins none."""

    def __init__(self, gpus, expression, join=True):
        super().__init__(gpus, join=False)
        self.each("evaluate", expression)
        if join:
            self.join()
            self.each("capture_graph")

    def canary(self):
        has_joined = self.one(0, "evaluate", "bool(self.communicators)")
        return self.each("all_reduce") if has_joined else None


class SharingResources(Ranks):
    """Beside its plain communicator, it has two that NCCL refuses to suspend."""

    def __init__(self):
        super().__init__()
        config = struct.pack("QIIiiiiPi", 48, 0xCAFEBEEF, 0, 1, 0, 0, 0, 0, 1)  # splitShare is 1
        for parent, settings in ((0, config), (1, None)):
            split = (
                f"self.communicators[{parent}], 0, self.rank, C.byref(made := U64()), {settings}"
            )
            self.each("evaluate", f"self._keep(self.nccl('ncclCommSplit', {split}), made)")


class Mapping:
    """Shares GPU memory as the servers' own all-reduce does, and has weights from "PyTorch".

    `torch` is a library that calls cudaMalloc, under the name of PyTorch's allocator.
    """

    def __init__(self, torch):
        self.ranks = Ranks(join=False)
        self.ranks.each("evaluate", f"setattr(self, 'torch', C.CDLL({torch!r}))")
        self.weights = [self._allocate(rank, 8 * MIB) for rank in range(2)]
        self.ranks.one(1, "map_peer", self.ranks.one(0, "export", b"own buffer", 4 * MIB))
        self._evaluate(1, "self.cuda.cudaStreamBeginCapture(self.stream, 2)")
        self.in_graph = self._allocate(1, 2 * MIB)
        self._evaluate(1, "self.cuda.cudaStreamEndCapture(self.stream, C.byref(U64()))")
        export = f"self.cuda.cudaIpcGetMemHandle(C.byref(h := IpcHandle()), U64({self.in_graph}))"
        status, handle = self._evaluate(1, f"{export}, bytes(h)")
        assert status == 0, f"cudaIpcGetMemHandle: {status}"
        self.ranks.one(0, "map_peer", handle)
        for rank, address in enumerate(self.weights):
            self._evaluate(rank, f"self.cuda.write({address}, b'weights {rank}')")

    def exchange(self, data):
        """What each rank reads of the other's memory, after rank 1 has written `data`."""
        self._evaluate(1, f"self.cuda.write({self.in_graph}, {data!r})")
        return self.ranks.one(0, "read_peer", len(data)), self.ranks.one(1, "read_peer", 10)

    def read_weights(self):
        pairs = enumerate(self.weights)
        return [self._evaluate(rank, f"self.cuda.read({address}, 9)") for rank, address in pairs]

    def _allocate(self, rank, size):
        call = f"self.torch.allocate(C.byref(address := U64()), U64({size})), address.value"
        return self._evaluate(rank, call)[1]

    def _evaluate(self, rank, expression):
        return self.ranks.one(rank, "evaluate", expression)


def _alone(connection):
    """Use a communicator of one rank, as a server on one GPU does."""
    cuda = Cuda()
    cuda.write(address := cuda.malloc(2 * MIB), os.urandom(8))
    nccl = C.CDLL("libnccl.so.2")
    assert nccl.ncclGetUniqueId(C.byref(unique := UniqueId())) == 0
    assert nccl.ncclCommInitRank(C.byref(U64()), 1, unique, 0) == 0
    while connection.recv():
        connection.send(cuda.read(address, 8))


class Unconnected:
    """Two processes on one GPU that have NCCL, but no communicator in common."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.connections = []
        for _ in range(2):
            ours, theirs = context.Pipe()
            context.Process(target=_alone, args=(theirs,), daemon=True).start()
            self.connections.append(ours)

    def canary(self):
        for connection in self.connections:
            connection.send(True)
        return [connection.recv() for connection in self.connections]


def bind_as_nccl(rank):
    """Make the socket that NCCL has for each communicator, which is all that shows a static one."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sock.bind(f"\0tmp/nccl-socket-{rank}-{os.urandom(8).hex()}")
    return sock.detach()
