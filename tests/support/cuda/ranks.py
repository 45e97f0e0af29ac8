"""A program whose ranks use NCCL through ctypes. `Ranks` can be the class of an Engine.

As with the real NCCL, each rank listens on a port, so a snapshot needs `network="private"`.
"""

import ctypes as C
import multiprocessing
import os
import struct

from tests.gpu.programs import MIB, U64, Cuda

FLOAT32 = 7
SUM = 0


class UniqueId(C.Structure):
    _fields_ = [("bytes", C.c_ubyte * 128)]


class IpcHandle(C.Structure):
    _fields_ = [("bytes", C.c_ubyte * 64)]


class Rank:
    """One process's part. Its methods raise AssertionError, or return NCCL's or CUDA's status."""

    def __init__(self, rank, count, gpu, library, is_linked):
        Rank.of_this_process = self
        self.rank = rank
        self.gpu = gpu
        self.count = count
        self.cuda = Cuda()
        self.library = C.CDLL(library)
        self.is_linked = is_linked
        self.communicators = []
        assert self.cuda.cudaSetDevice(gpu) == 0
        self.numbers = self.cuda.malloc(2 * MIB)
        self.sums = self.cuda.malloc(2 * MIB)
        self.cuda.write(self.numbers, struct.pack("f", rank + 1))
        self.stream = C.c_void_p()
        assert self.cuda.driver.cuStreamCreate(C.byref(self.stream), 1) == 0

    def nccl(self, name, *args):
        """Linked code gets a preloaded library's function first. Through ctypes, it never does."""
        preloaded = getattr(C.CDLL(None), name, None) if self.is_linked else None
        return (preloaded or getattr(self.library, name))(*args)

    def unique_id(self):
        unique = UniqueId()
        assert self.nccl("ncclGetUniqueId", C.byref(unique)) == 0
        return bytes(unique)

    def join(self, unique):
        made = C.c_void_p()
        unique = UniqueId.from_buffer_copy(unique)
        self._keep(
            self.nccl("ncclCommInitRank", C.byref(made), self.count, unique, self.rank), made
        )

    def split(self, size):
        """Make a further communicator with each `size` neighbouring ranks."""
        made = C.c_void_p()
        arguments = [self.communicators[0], self.rank // size, self.rank, C.byref(made), None]
        self._keep(self.nccl("ncclCommSplit", *arguments), made)

    def all_reduce(self, index=0):
        """The sum of rank + 1 over the ranks of a communicator."""
        return self._result(self._enqueue, index)

    def capture_graph(self):
        driver = self.cuda.driver
        graph = C.c_void_p()
        self.graph = C.c_void_p()
        assert driver.cuStreamBeginCapture_v2(self.stream, 2) == 0
        assert self._enqueue(0) == 0
        assert driver.cuStreamEndCapture(self.stream, C.byref(graph)) == 0
        assert driver.cuGraphInstantiateWithFlags(C.byref(self.graph), graph, U64(0)) == 0

    def replay_graph(self):
        return self._result(self.cuda.driver.cuGraphLaunch, self.graph, self.stream)

    def suspend(self, index=0):
        return self.nccl("ncclCommSuspend", self.communicators[index], 1)

    def resume(self, index=0):
        return self.nccl("ncclCommResume", self.communicators[index])

    def destroy(self):
        """Destroy the newest communicator."""
        return self.nccl("ncclCommDestroy", self.communicators.pop())

    def driver_step(self, step):
        """`step` is Lock, Checkpoint, Restore or Unlock."""
        return getattr(self.cuda.driver, f"cuCheckpointProcess{step}")(os.getpid(), None)

    def export(self, data, size=4096):
        """Put `data` in new memory, and return its CUDA IPC handle."""
        address = self.cuda.malloc(size)
        self.cuda.write(address, data)
        status = self.cuda.cudaIpcGetMemHandle(C.byref(handle := IpcHandle()), U64(address))
        assert status == 0, f"cudaIpcGetMemHandle: {status}"
        return bytes(handle)

    def map_peer(self, handle):
        self.peer = U64()
        handle = IpcHandle.from_buffer_copy(handle)
        assert self.cuda.cudaIpcOpenMemHandle(C.byref(self.peer), handle, 1) == 0

    def read_peer(self, size):
        return self.cuda.read(self.peer.value, size)

    def unmap_peer(self):
        return self.cuda.cudaIpcCloseMemHandle(self.peer)

    def evaluate(self, expression):
        return eval(expression, globals(), {"self": self})

    def _keep(self, status, communicator):
        assert status == 0, f"NCCL status {status}"
        self.communicators.append(communicator)

    def _enqueue(self, index):
        buffers = [U64(self.numbers), U64(self.sums), U64(1)]
        communicator = self.communicators[index]
        return self.nccl("ncclAllReduce", *buffers, FLOAT32, SUM, communicator, self.stream)

    def _result(self, launch, *args):
        self.cuda.write(self.sums, bytes(4))
        status = launch(*args) or self.cuda.driver.cuStreamSynchronize(self.stream)
        assert status == 0, f"all-reduce status {status}"
        return struct.unpack("f", self.cuda.read(self.sums, 4))[0]


def _serve(connection, *arguments):
    rank = Rank(*arguments)
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send(getattr(rank, method)(*args))
        except AssertionError as error:
            connection.send(error)


class Ranks:
    """Starts one child for each of `gpus`, which are CUDA's numbers, and uses no GPU itself.

    With `join`, the ranks have a communicator, and a graph with an all-reduce on it.
    """

    def __init__(self, gpus=(0, 1), library="libnccl.so.2", is_linked=False, join=True):
        self.token = os.urandom(8).hex()
        self.connections = []
        self.children = []
        context = multiprocessing.get_context("spawn")
        for rank, gpu in enumerate(gpus):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, len(gpus), gpu, library, is_linked)
            self.children.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.children[-1].start()
            theirs.close()
            self.connections.append(ours)
        if join:
            self.join()
            self.each("capture_graph")

    def join(self):
        self.each("join", self.one(0, "unique_id"))

    def each(self, method, *args):
        """Call a method of Rank in all ranks at once."""
        return self._call(self.connections, method, args)

    def one(self, rank, method, *args):
        return self._call([self.connections[rank]], method, args)[0]

    def canary(self):
        """What each rank gets from an all-reduce, and from the one in its graph."""
        return self.each("all_reduce") + self.each("replay_graph")

    def get_token(self):
        """A random value, which only a restored copy has in common with the original."""
        return self.token

    def close(self):
        for child in self.children:
            child.kill()
            child.join()

    @staticmethod
    def _call(connections, method, args):
        for connection in connections:
            connection.send((method, args))
        results = [connection.recv() for connection in connections]
        for result in results:
            if isinstance(result, AssertionError):
                raise result
        return results
