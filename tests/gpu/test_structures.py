"""Our ctypes structures against NVIDIA's own bindings, which are compiled from its headers."""

import ctypes as C

import pynvml
import pytest
from cuda.bindings import driver as cuda

from ray_ckpt.gpu import structures

# Values for every field that we set or read.
LOCATION = {"location.type": cuda.CUmemLocationType(1), "location.id": 0x01020304}
FIELDS = {
    "MemLocation": {"type": cuda.CUmemLocationType(2), "id": 0x01020304},
    "MemAllocationProp": {
        "type": cuda.CUmemAllocationType(1),
        "requestedHandleTypes": cuda.CUmemAllocationHandleType(8),
        **LOCATION,
        "win32HandleMetaData": 0x1122334455667788,
        "allocFlags.compressionType": 5,
        "allocFlags.gpuDirectRDMACapable": 6,
        "allocFlags.usage": 0x0708,
    },
    "MemAccessDesc": {**LOCATION, "flags": cuda.CUmemAccess_flags(3)},
    "CheckpointLockArgs": {"timeoutMs": 0xA1A2A3A4},
    "CheckpointRestoreArgs": {"gpuPairsCount": 0xA1A2A3A4},
    "CheckpointGpuPair": {},
}


def assign(structure, path, value):
    *outer, name = path.split(".")
    setattr(getattr(structure, outer[0]) if outer else structure, name, value)


@pytest.mark.parametrize("name", FIELDS)
def test_a_driver_structure_has_nvidias_layout(name):
    ours, theirs = getattr(structures, name)(), getattr(cuda, f"CU{name[0].lower()}{name[1:]}")()
    for path, value in FIELDS[name].items():
        assign(theirs, path, value)
        assign(ours, path, int(value))
    address, size = theirs.getPtr(), C.sizeof(ours)
    assert C.string_at(address, size) == bytes(ours)
    # The bindings keep a structure inline, followed by a pointer to it. That shows its size.
    assert C.c_void_p.from_address(address + size + -size % 8).value == address


def test_gpu_pairs_lie_where_the_driver_looks():
    pair, arguments = cuda.CUcheckpointGpuPair(), cuda.CUcheckpointRestoreArgs()
    for name in ("oldUuid", "newUuid"):
        offset = getattr(structures.CheckpointGpuPair, name).offset
        assert getattr(pair, name).getPtr() == pair.getPtr() + offset
    C.memmove(pair.getPtr(), bytes(range(32)), 32)
    arguments.gpuPairs = [pair]
    ours = structures.CheckpointRestoreArgs.from_address(arguments.getPtr())
    assert bytes(ours.gpuPairs[0]) == bytes(range(32))


def test_nvmls_structures_have_nvidias_layout():
    assert list(structures.NvmlMemory._fields_) == pynvml.c_nvmlMemory_t._fields_
    assert list(structures.NvmlProcess._fields_) == pynvml.c_nvmlProcessInfo_v3_t._fields_
