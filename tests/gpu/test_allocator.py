"""The allocator library answers as the CUDA runtime would."""

import os
import subprocess
import sys
import textwrap

from ray_ckpt.native import library_path
from tests.support.cuda import compile_library

PRELUDE = """
import ctypes as C, os
from ray_ckpt.gpu.inside.allocator import Table
from ray_ckpt.gpu.devices import Devices
from tests.gpu.programs import MIB, U64, Cuda
cuda = Cuda()
def sizes():
    return sorted(size // MIB for some in Table().allocations.values() for _, size in some)
"""


def run(script):
    env = os.environ | {"LD_PRELOAD": library_path("alloc")}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    subprocess.run(command, env=env, check=True, timeout=120)


def test_sizes_errors_and_threads(gpu):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        assert cuda.malloc(0) == 0
        small, large = cuda.malloc(4096), cuda.malloc(2 * MIB + 1)
        assert sizes() == [4]
        cuda.free(small), cuda.free(large), cuda.free(0)
        assert sizes() == [] and cuda.cudaGetLastError() == 0

        assert cuda.cudaMalloc(C.byref(U64()), U64(1 << 42)) == 2
        assert (cuda.cudaGetLastError(), cuda.cudaGetLastError()) == (2, 0)
        assert cuda.cudaMalloc(C.byref(U64()), U64(2**64 - 1)) != 0
        assert cuda.cudaFree(U64(large)) != 0

        with ThreadPoolExecutor(8) as pool:  # none of these threads has a context yet
            addresses = list(pool.map(cuda.malloc, [2 * MIB] * 300))
            assert len(set(addresses)) == len(sizes()) == 300
            list(pool.map(cuda.free, addresses))
        assert sizes() == []
    """)


def test_a_graph_capture_survives_allocations_and_frees(gpu):
    run("""
        stream, graph, old = C.c_void_p(), C.c_void_p(), cuda.malloc(2 * MIB)
        assert cuda.cudaStreamCreate(C.byref(stream)) == 0
        assert cuda.cudaStreamBeginCapture(stream, 2) == 0
        cuda.malloc(4 * MIB), cuda.free(old)
        assert cuda.cudaStreamEndCapture(stream, C.byref(graph)) == 0
        assert sizes() == [4]
    """)


def test_a_device_reset_frees_its_memory(gpu):
    run("""
        free = Devices(os.environ).free()[0]
        cuda.malloc(64 * MIB)
        assert cuda.cudaDeviceReset() == 0
        assert sizes() == [] and Devices(os.environ).free()[0] > free - 32 * MIB
    """)


def test_peer_access_reaches_old_and_new_memory(simulated):
    simulated.equip(gpus=(1, 2))
    run("""
        def readable(address):
            return cuda.driver.cuMemcpyDtoH_v2(C.byref(U64()), U64(address), U64(8)) == 0
        old = cuda.malloc(2 * MIB)
        cuda.cudaSetDevice(1)
        assert not readable(old)
        assert cuda.cudaDeviceEnablePeerAccess(0, 0) == 0
        cuda.cudaSetDevice(0)
        new = cuda.malloc(2 * MIB)
        cuda.cudaSetDevice(1)
        assert readable(old) and readable(new)
    """)


def test_each_caller_reaches_the_runtime_that_it_was_linked_to(simulated, tmp_path):
    (tmp_path / "old.c").write_text("int cudaMalloc(void **p, unsigned long n) { return 12; }")
    (tmp_path / "user.c").write_text(
        "int cudaMalloc(void **, unsigned long);"
        "int allocate(void) { void *p; return -cudaMalloc(&p, 64); }"
    )
    old, user, shown = tmp_path / "libcudart.so.12", tmp_path / "user.so", "-fvisibility=default"
    compile_library(old, tmp_path / "old.c", shown)
    compile_library(user, tmp_path / "user.c", old, shown)
    run(f"""
        assert C.CDLL({str(user)!r}).allocate() == -12
        assert cuda.malloc(64)
    """)
