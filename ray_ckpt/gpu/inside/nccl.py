"""Suspends and resumes this process's NCCL communicators, each through the library that made it.

A suspended communicator has unmapped its peers' memory and freed its own buffers. It keeps their
addresses, so CUDA graphs stay valid. Both calls are collective: they wait for the other ranks.
"""

import ctypes as C
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray_ckpt.gpu import driver
from ray_ckpt.gpu.together import together
from ray_ckpt.threads import within

INVALID_USAGE = 5
_IN_PROGRESS = 7
_SUSPEND_MEMORY = 1  # NCCL_SUSPEND_MEM
_SUSPENDABLE_BYTES = 0  # ncclStatGpuMemSuspend
_POLL_SECONDS = 0.001
_WATCHDOG_SECONDS = 5

_freed: dict[int, int] = {}  # the bytes that each suspended communicator has freed, by its handle


class NcclError(Exception):
    def __init__(self, problem: str, code: int) -> None:
        super().__init__(problem)
        self.code = code


class Communicator:
    def __init__(self, handle: int, library_path: str) -> None:
        self.handle = handle
        self._library = _loaded(library_path)
        self.size = self._ask("ncclCommCount")
        self.rank = self._ask("ncclCommUserRank")
        self.ordinal = self._ask("ncclCommCuDevice")

    @property
    def can_suspend(self) -> bool:
        return hasattr(self._library, "ncclCommSuspend")

    @property
    def is_suspended(self) -> bool:
        return self.handle in _freed

    def version(self) -> str:
        self._library.ncclGetVersion(C.byref(code := C.c_int()))
        return show_version(code.value)

    def suspend(self) -> None:
        self._call("ncclCommMemStats", _SUSPENDABLE_BYTES, C.byref(size := driver.U64()))
        self._call("ncclCommSuspend", _SUSPEND_MEMORY)
        _freed[self.handle] = size.value

    def resume(self) -> None:
        """If NCCL cannot map a peer's buffer again, it only logs a warning and reports success.

        The next collective would then fault. NCCL keeps its last warning at any log level.
        """
        earlier = self._text("ncclGetLastError", None)
        self._call("ncclCommResume")
        del _freed[self.handle]
        warning = self._text("ncclGetLastError", None)
        if warning != earlier and warning.startswith("MemManager:"):
            raise NcclError(f"ncclCommResume left out a buffer ({warning})", 0)

    def _ask(self, name: str) -> int:
        self._call(name, C.byref(answer := C.c_int()))
        return answer.value

    def _call(self, name: str, *args: object) -> None:
        code = getattr(self._library, name)(C.c_void_p(self.handle), *args)
        while code == _IN_PROGRESS:  # the communicator was made not to block
            time.sleep(_POLL_SECONDS)
            code = self._ask("ncclCommGetAsyncError")
        if code:
            meaning = self._text("ncclGetErrorString", code)
            raise NcclError(f"{name} failed: {meaning} ({code})", code)

    def _text(self, name: str, argument: int | None) -> str:
        function = getattr(self._library, name)
        function.restype = C.c_char_p
        return os.fsdecode(function(argument))


def show_version(code: int) -> str:
    """Turn the number that ncclGetVersion gives into text such as "2.30.7"."""
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def suspend(communicators: Sequence[Communicator]) -> None:
    """Suspend each one. Only after an error with the code INVALID_USAGE can `resume` undo that."""
    refusals: list[NcclError] = []

    def suspend_one(communicator: Communicator) -> None:
        try:
            communicator.suspend()
        except NcclError as error:
            if error.code != INVALID_USAGE:
                raise
            refusals.append(error)  # go on, since other ranks may wait for us in the next one

    _on_each(communicators, suspend_one)
    if refusals:
        raise refusals[0]


def freed(communicators: Sequence[Communicator]) -> dict[int, int]:
    """The bytes that they have freed, and need in order to resume, by ordinal."""
    sizes: Counter[int] = Counter()
    for communicator in communicators:
        sizes[communicator.ordinal] += _freed.get(communicator.handle, 0)
    return dict(sizes)


def resume(communicators: Sequence[Communicator]) -> None:
    _on_each([it for it in communicators if it.is_suspended], Communicator.resume)


def wait_for_torch_watchdog() -> None:
    """Wait until PyTorch's watchdog threads have seen that the last collectives have ended.

    They ask CUDA about each collective ten times a second. If the driver were locked before that,
    they would take a long sleep for a collective that hangs, and end the process.
    """
    if not (torch := sys.modules.get("torch.distributed.distributed_c10d")):
        return

    def wait() -> None:
        for group in list(torch._world.pg_map):
            with suppress(RuntimeError):  # it does not use NCCL
                group._wait_for_pending_works()

    with suppress(TimeoutError):  # a thread keeps starting collectives, which a later step finds
        within(_WATCHDOG_SECONDS, wait)


def _on_each(communicators: Sequence[Communicator], step: Callable[[Communicator], None]) -> None:
    """Take `step` on the communicators in their order, which must be oldest first.

    That order is the same in all ranks, because making a communicator is collective too. One
    process may be several ranks of a communicator, so each of its GPUs has its own thread.
    """

    def on_gpu(ordinal: int) -> None:
        with driver.Context(ordinal):  # without a current context, NCCL would make one on GPU 0
            for communicator in communicators:
                if communicator.ordinal == ordinal:
                    step(communicator)

    together(on_gpu, sorted({it.ordinal for it in communicators}))


@functools.cache
def _loaded(path: str) -> C.CDLL:
    return C.CDLL(path or None, os.RTLD_NOLOAD)
