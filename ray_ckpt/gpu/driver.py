"""The CUDA driver, through ctypes: NVIDIA's bindings would add their import to every restore."""

import ctypes as C
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ray_ckpt.errors import CheckpointError, DriverRefusedRestore, NoRoom, Unsupported
from ray_ckpt.gpu import process, structures

OUT_OF_MEMORY, NOT_READY = 2, 600
RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)
CHECKPOINT_LIMITS = "Managed memory, and GPU memory that processes share, cannot be checkpointed."

_PINNED = _ON_DEVICE = _POSIX_FD = 1
_READ, _READ_WRITE = 1, 3
_VIRTUAL_RDMA = 110  # CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED

U64 = C.c_uint64  # also size_t, device pointers and allocation handles


class DriverError(Exception):
    """A call that the driver refused. Callers outside this package see a CheckpointError."""

    def __init__(self, name: str, code: int) -> None:
        text = C.c_void_p()
        process.call("cuGetErrorName", code, C.byref(text), library=process.DRIVER)
        meaning = process.read_text(text.value) if text.value else "an error"
        super().__init__(f"{name} failed with {meaning} ({code})")
        self.name = name
        self.code = code


@contextmanager
def reported_as(kind: type[CheckpointError], doing: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if error.name == "cuCheckpointProcessRestore":
            kind = DriverRefusedRestore
        raise kind(f"{doing}: {error}.", fix=advice) from None


@contextmanager
def needing_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if error.code != OUT_OF_MEMORY:
            raise
        raise NoRoom(f"{doing}: {error}.", fix="Free some GPU memory and try again.") from None


def call(name: str, *args: object) -> None:
    """Call a driver function. A plain int is passed as a C int, so wrap wider values in U64."""
    try:
        code = process.call(name, *args, library=process.DRIVER)
    except process.NoSuchFunction:
        raise Unsupported(
            f"The NVIDIA driver lacks {name}.", fix="Install version 570 or later."
        ) from None
    if code:
        raise DriverError(name, code)


def uuids() -> list[str]:
    """This process's GPUs by ordinal, named as NVML names them."""
    call("cuInit", 0)
    count = C.c_int()
    raw = C.create_string_buffer(16)
    found = []
    call("cuDeviceGetCount", C.byref(count))
    for ordinal in range(count.value):
        call("cuDeviceGetUuid_v2", raw, ordinal)
        text = raw.raw.hex()
        found.append(f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}")
    return found


def bus_id(ordinal: int) -> str:
    text = C.create_string_buffer(32)
    call("cuDeviceGetPCIBusId", text, len(text), ordinal)
    return text.value.decode().lower()


class Context:
    """A reference to a GPU's primary context, which is the one that the CUDA runtime uses.

    For a program that has made a context of its own instead, it is that one.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = C.c_void_p()
        with suppress(process.NoSuchFunction):
            self._handle.value = process.call_for_address("rc_alloc_own_context", ordinal)
        self._is_primary = not self._handle
        if self._is_primary:
            call("cuDevicePrimaryCtxRetain", C.byref(self._handle), ordinal)

    def use(self) -> None:
        """Make it current on this thread."""
        call("cuCtxSetCurrent", self._handle)

    def __enter__(self) -> "Context":
        self.use()
        return self

    def __exit__(self, *_: object) -> None:
        call("cuCtxSetCurrent", None)
        if self._is_primary:
            call("cuDevicePrimaryCtxRelease_v2", self.ordinal)


@contextmanager
def pushed(ordinal: int) -> Iterator[None]:
    """Use a GPU's primary context on one of the engine's threads, which then gets its own back."""
    call("cuDevicePrimaryCtxRetain", C.byref(context := C.c_void_p()), ordinal)
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", C.byref(context))
        call("cuDevicePrimaryCtxRelease_v2", ordinal)


def reserve(size: int) -> int:
    address = U64()
    call("cuMemAddressReserve", C.byref(address), U64(size), U64(0), U64(0), U64(0))
    return address.value


def unreserve(address: int, size: int) -> None:
    call("cuMemAddressFree", U64(address), U64(size))


def allocate(ordinal: int, size: int) -> int:
    """Return the handle of new physical memory, which another process can import."""
    handle = U64()
    location = structures.MemLocation(_ON_DEVICE, ordinal)
    properties = structures.MemAllocationProp(_PINNED, _POSIX_FD, location)
    properties.allocFlags.gpuDirectRDMACapable = _allows_rdma(ordinal)
    call("cuMemCreate", C.byref(handle), U64(size), C.byref(properties), U64(0))
    return handle.value


def release(handle: int) -> None:
    """The memory stays allocated while any process has it mapped."""
    call("cuMemRelease", U64(handle))


def map_handle(ordinal: int, address: int, size: int, handle: int) -> None:
    call("cuMemMap", U64(address), U64(size), U64(0), U64(handle), U64(0))
    _allow(ordinal, address, size, _READ_WRITE)


def map_repeated_for_reading(ordinal: int, address: int, size: int, handle: int, each: int) -> None:
    """Fill a range with read-only mappings of one handle, whose size is `each`."""
    for at in range(address, address + size, each):
        call("cuMemMap", U64(at), U64(each), U64(0), U64(handle), U64(0))
    _allow(ordinal, address, size, _READ)


def _allow(ordinal: int, address: int, size: int, flags: int) -> None:
    access = structures.MemAccessDesc(structures.MemLocation(_ON_DEVICE, ordinal), flags)
    call("cuMemSetAccess", U64(address), U64(size), C.byref(access), U64(1))


def unmap(address: int, size: int) -> None:
    """The range may consist of several whole mappings."""
    call("cuMemUnmap", U64(address), U64(size))


def create(ordinal: int, address: int, size: int) -> int:
    """Map new physical memory, and return its handle."""
    map_handle(ordinal, address, size, handle := allocate(ordinal, size))
    return handle


def clear(address: int, size: int) -> None:
    """Begin to fill memory with zeros, on the default stream."""
    call("cuMemsetD32Async", U64(address), 0, U64(size // 4), None)


def copy(to: int, source: int, size: int) -> None:
    """Begin a copy within the GPU, on the default stream."""
    call("cuMemcpyDtoD_v2", U64(to), U64(source), U64(size))


def free_and_total_memory() -> tuple[int, int]:
    call("cuMemGetInfo_v2", C.byref(free := U64()), C.byref(total := U64()))
    return free.value, total.value


@functools.cache
def _allows_rdma(ordinal: int) -> int:
    allowed = C.c_int()
    call("cuDeviceGetAttribute", C.byref(allowed), _VIRTUAL_RDMA, ordinal)
    return allowed.value


def destroy(handle: int, address: int, size: int) -> None:
    """Undo `create`."""
    unmap(address, size)
    release(handle)


def export(handle: int) -> int:
    fd = C.c_int()
    call("cuMemExportToShareableHandle", C.byref(fd), U64(handle), _POSIX_FD, U64(0))
    return fd.value


def import_handle(fd: int) -> int:
    call(
        "cuMemImportFromShareableHandle",
        C.byref(handle := U64()),
        process.Descriptor(fd),
        _POSIX_FD,
    )
    return handle.value


def ordinal_of(handle: int) -> int:
    """The ordinal of the GPU that this physical memory is on."""
    properties = structures.MemAllocationProp()
    call("cuMemGetAllocationPropertiesFromHandle", C.byref(properties), U64(handle))
    return int(properties.location.id)


def state(pid: int) -> int:
    found = C.c_int()
    call("cuCheckpointProcessGetState", pid, C.byref(found))
    return found.value


def milliseconds(seconds: float) -> int:
    """A time limit as the driver takes it. With 0, it would wait for ever."""
    return min(max(round(seconds * 1000), 1), 2**31 - 1)


def lock(pid: int, seconds: float) -> None:
    """Wait for the process's GPU work to end, and block its CUDA calls."""
    arguments = structures.CheckpointLockArgs(milliseconds(seconds))
    call("cuCheckpointProcessLock", pid, C.byref(arguments))


def checkpoint(pid: int) -> None:
    call("cuCheckpointProcessCheckpoint", pid, None)


def restore(pid: int, pairs: Sequence[Sequence[str]] = ()) -> None:
    """`pairs` contains the old and the new UUID of every GPU, or is empty if none changes."""
    if not pairs:
        return call("cuCheckpointProcessRestore", pid, None)
    raw = bytes.fromhex("".join(uuid[4:].replace("-", "") for pair in pairs for uuid in pair))
    with process.copied(len(raw), lambda _: raw) as address:
        table = C.cast(address, C.POINTER(structures.CheckpointGpuPair))
        arguments = structures.CheckpointRestoreArgs(table, len(pairs))
        call("cuCheckpointProcessRestore", pid, C.byref(arguments))


def unlock(pid: int) -> None:
    call("cuCheckpointProcessUnlock", pid, None)
