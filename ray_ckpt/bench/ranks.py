"""The model of the trial with several ranks. It calls NCCL through ctypes, and needs no PyTorch.

As in a server, each rank is a process with a GPU of its own, and their parent uses no GPU.
"""

import ctypes as C
import multiprocessing
import os
import struct
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu import driver
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.inside.nccl import show_version
from ray_ckpt.snapshot.chunks import CHUNK

_FLOAT32 = 7  # ncclFloat32
_SUM = 0  # ncclSum
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
# A rank's numbers are a random pattern, repeated. Its length is a prime, so a piece that NCCL put
# in the wrong place would not match.
_PATTERN_LENGTH = 251
_SHORT = 4  # repeats. NCCL has different protocols for short and long messages
_LONG = CHUNK // (4 * _PATTERN_LENGTH)
_MOST_TIMED_BYTES = 256 << 20
_TIMED_RUNS = 10


def timed_bytes(size: int, count: int) -> int:
    """The size of the all-reduce that is timed, for `count` ranks with `size` bytes of weights."""
    return min(_share(size, count), _MOST_TIMED_BYTES)


def _share(size: int, count: int) -> int:
    return max(size // count // CHUNK, 1) * CHUNK


class Ranks:
    def __init__(self, size: int, count: int, library: str) -> None:
        self._timed_bytes = timed_bytes(size, count)
        self._connections: list[Connection] = []
        context = multiprocessing.get_context("spawn")
        for rank in range(count):
            ours, theirs = context.Pipe()
            context.Process(target=_serve, args=(theirs, rank, library), daemon=True).start()
            theirs.close()
            self._connections.append(ours)
        self._each(_Rank.load, _share(size, count))
        unique_id = self._each(_Rank.unique_id, only_first=True)[0]
        self._each(_Rank.join, count, unique_id)
        self._original_bandwidth = self.bandwidth()

    def infer(self) -> list[str]:
        """Check all-reduces of new numbers. Returns a random value from each rank's weights."""
        patterns = [os.urandom(_PATTERN_LENGTH) for _ in self._connections]
        self._each(_Rank.check_sums, patterns)
        return self._each(_Rank.end_of_weights)

    canary = infer

    def bandwidth(self) -> float:
        """Bytes a second, as the "bus bandwidth" that NVIDIA's nccl-tests report."""
        count = len(self._connections)
        seconds: float = max(self._each(_Rank.time_all_reduce, self._timed_bytes))
        return self._timed_bytes / seconds * 2 * (count - 1) / count

    def original_bandwidth(self) -> float:
        """What `bandwidth` was before the capture."""
        return self._original_bandwidth

    def nccl_version(self) -> str:
        (code,) = self._each(_Rank.version, only_first=True)
        return show_version(code)

    def _each(self, method: Callable[..., Any], *args: Any, only_first: bool = False) -> list[Any]:
        """Call all ranks at once. Raise at the first failure, since the others may never end."""
        called = self._connections[:1] if only_first else self._connections
        results: dict[int, Any] = {}
        for connection in called:
            connection.send((method, args))
        while waiting := [one for rank, one in enumerate(called) if rank not in results]:
            ready = wait(waiting)[0]
            rank = next(rank for rank, one in enumerate(called) if one is ready)
            try:
                problem, results[rank] = called[rank].recv()
            except (EOFError, OSError):
                problem = "its process has ended"
            if problem:
                raise CheckpointError(f"Rank {rank} failed: {problem}.")
        return [results[rank] for rank in range(len(called))]


def _serve(connection: Connection, rank: int, library: str) -> None:
    ours = _Rank(rank, library)
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send((None, method(ours, *args)))
        except Exception as error:
            connection.send((str(error) or repr(error), None))


class _UniqueId(C.Structure):
    _fields_ = [("internal", C.c_ubyte * 128)]


class _Rank:
    def __init__(self, rank: int, library: str) -> None:
        self._rank = rank
        self._library = library
        self._communicator = C.c_void_p()
        self._stream = C.c_void_p()
        self._graph = C.c_void_p()

    def load(self, size: int) -> None:
        """Load NCCL, and put `size` bytes of random weights on this rank's GPU."""
        self._nccl = C.CDLL(self._library)
        self._nccl.ncclGetErrorString.restype = C.c_char_p
        driver.call("cuInit", 0)
        driver.Context(self._rank).use()
        driver.call("cuStreamCreate", C.byref(self._stream), _NON_BLOCKING)
        self._numbers = _allocate(CHUNK)
        self._sums = _allocate(CHUNK)
        weights = _allocate(size)
        self._weights_end = weights + size
        chunk = os.urandom(CHUNK)
        for address in range(weights, self._weights_end, CHUNK):
            _upload(address, chunk)
            _upload(address + CHUNK - 16, os.urandom(16))  # or a store would keep only one chunk

    def version(self) -> int:
        code = C.c_int()
        self._call("ncclGetVersion", C.byref(code))
        return code.value

    def unique_id(self) -> bytes:
        unique_id = _UniqueId()
        self._call("ncclGetUniqueId", C.byref(unique_id))
        return bytes(unique_id)

    def join(self, count: int, unique_id: bytes) -> None:
        """Make the communicator, and a CUDA graph with an all-reduce on it."""
        shared = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", C.byref(self._communicator), count, shared, self._rank)
        self._reduce_numbers(_LONG)  # NCCL connects the ranks at their first collective
        driver.call("cuStreamSynchronize", self._stream)
        graph = C.c_void_p()
        driver.call("cuStreamBeginCapture_v2", self._stream, _RELAXED)
        self._reduce_numbers(_LONG)
        driver.call("cuStreamEndCapture", self._stream, C.byref(graph))
        driver.call("cuGraphInstantiateWithFlags", C.byref(self._graph), graph, U64(0))

    def check_sums(self, patterns: Sequence[bytes]) -> None:
        """`patterns` has the numbers of each rank. Their sums are exact as floats."""
        layout = f"{_PATTERN_LENGTH}f"
        _upload(self._numbers, struct.pack(layout, *patterns[self._rank]) * _LONG)
        expected = struct.pack(layout, *map(sum, zip(*patterns, strict=True)))
        for name, repeats in (("short", _SHORT), ("long", _LONG), ("CUDA graph's", _LONG)):
            _upload(self._sums, bytes(CHUNK))
            driver.call("cuCtxSynchronize")  # an upload may return before its bytes have arrived
            if name == "CUDA graph's":
                driver.call("cuGraphLaunch", self._graph, self._stream)
            else:
                self._reduce_numbers(repeats)
            driver.call("cuStreamSynchronize", self._stream)
            if _download(self._sums, len(expected) * repeats) != expected * repeats:
                raise CheckpointError(f"the {name} all-reduce gave wrong sums")

    def end_of_weights(self) -> str:
        return _download(self._weights_end - 16, 16).hex()

    def time_all_reduce(self, size: int) -> float:
        """Return the seconds for one all-reduce of `size` bytes."""
        buffer = U64()
        driver.call("cuMemAlloc_v2", C.byref(buffer), U64(size))
        driver.call("cuMemsetD32Async", buffer, 0, U64(size // 4), self._stream)
        for runs in (2, _TIMED_RUNS):  # the first two warm up, and bring the ranks in step
            began = time.perf_counter()
            for _ in range(runs):
                self._all_reduce(buffer.value, buffer.value, size // 4)
            driver.call("cuStreamSynchronize", self._stream)
            seconds = (time.perf_counter() - began) / runs
        driver.call("cuMemFree_v2", buffer)
        return seconds

    def _reduce_numbers(self, repeats: int) -> None:
        self._all_reduce(self._numbers, self._sums, _PATTERN_LENGTH * repeats)

    def _all_reduce(self, source: int, target: int, count: int) -> None:
        buffers = U64(source), U64(target), U64(count)
        self._call("ncclAllReduce", *buffers, _FLOAT32, _SUM, self._communicator, self._stream)

    def _call(self, name: str, *args: object) -> None:
        if status := getattr(self._nccl, name)(*args):
            raise CheckpointError(f"{name}: {self._nccl.ncclGetErrorString(status).decode()}")


def _allocate(size: int) -> int:
    """Allocate as a program would. `driver.call` would go past the allocator library."""
    address = U64()
    if C.CDLL("libcuda.so.1").cuMemAlloc_v2(C.byref(address), U64(size)):
        raise CheckpointError(f"cannot allocate {size >> 20} MiB of GPU memory")
    return address.value


def _upload(address: int, data: bytes) -> None:
    driver.call("cuMemcpyHtoD_v2", U64(address), data, U64(len(data)))


def _download(address: int, size: int) -> bytes:
    data = C.create_string_buffer(size)
    driver.call("cuMemcpyDtoH_v2", data, U64(address), U64(size))
    return data.raw
