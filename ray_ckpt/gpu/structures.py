"""The C structures that we pass to the driver and NVML. A test compares them with NVIDIA's."""

import ctypes as C


class MemLocation(C.Structure):
    _fields_ = (("type", C.c_int), ("id", C.c_int))


class MemAllocationFlags(C.Structure):
    _fields_ = (
        ("compressionType", C.c_ubyte),
        ("gpuDirectRDMACapable", C.c_ubyte),
        ("usage", C.c_ushort),
        ("reserved", C.c_ubyte * 4),
    )


class MemAllocationProp(C.Structure):
    _fields_ = (
        ("type", C.c_int),
        ("requestedHandleTypes", C.c_int),
        ("location", MemLocation),
        ("win32HandleMetaData", C.c_void_p),
        ("allocFlags", MemAllocationFlags),
    )


class MemAccessDesc(C.Structure):
    _fields_ = (("location", MemLocation), ("flags", C.c_int))


class CheckpointLockArgs(C.Structure):
    _fields_ = (("timeoutMs", C.c_uint), ("reserved0", C.c_uint), ("reserved1", C.c_uint64 * 7))


class CheckpointGpuPair(C.Structure):
    _fields_ = (("oldUuid", C.c_ubyte * 16), ("newUuid", C.c_ubyte * 16))


class CheckpointRestoreArgs(C.Structure):
    _fields_ = (
        ("gpuPairs", C.POINTER(CheckpointGpuPair)),
        ("gpuPairsCount", C.c_uint),
        ("reserved", C.c_char * 44),
        ("reserved1", C.c_uint64),
    )


class NvmlMemory(C.Structure):
    _fields_ = (("total", C.c_ulonglong), ("free", C.c_ulonglong), ("used", C.c_ulonglong))


class NvmlProcess(C.Structure):
    _fields_ = (
        ("pid", C.c_uint),
        ("usedGpuMemory", C.c_ulonglong),
        ("gpuInstanceId", C.c_uint),
        ("computeInstanceId", C.c_uint),
    )
