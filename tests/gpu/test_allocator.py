"""The allocator library answers as the driver would."""

import os
import subprocess
import sys
import textwrap

import pytest

from ray_ckpt.native import library_path
from tests.support.cuda import compile_library

PRELUDE = """
import ctypes as C, os
from ray_ckpt.gpu.inside import allocator
from ray_ckpt.gpu.devices import Devices
from tests.gpu.programs import MIB, U64, Cuda
cuda = Cuda()
def sizes():
    regions = allocator.Table().allocations.values()
    return sorted(size // MIB for region in regions for _, size in region)
def call(name, *args):
    assert (status := getattr(cuda.driver, name)(*args)) == 0, (name, status)
def look_up(name, version=12000):
    call("cuGetProcAddress_v2", name.encode(), C.byref(found := U64()), version, U64(0), None)
    return C.CFUNCTYPE(C.c_int)(found.value)
def new_stream():
    assert cuda.cudaSetDevice(0) == 0
    call("cuStreamCreate", C.byref(stream := U64()), 1)
    return stream
def malloc_async(size, stream):
    call("cuMemAllocAsync", C.byref(address := U64()), U64(size), stream)
    return address.value
def default_pool():
    call("cuDeviceGetDefaultMemPool", C.byref(pool := U64()), 0)
    return pool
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


def test_every_way_to_find_a_call_gives_ours_and_no_other_librarys_is_replaced(gpu, tmp_path):
    (tmp_path / "other.c").write_text("int cuMemAlloc_v2() { return 12; }")
    compile_library(other := tmp_path / "other.so", tmp_path / "other.c", "-fvisibility=default")
    run(f"""
        assert cuda.cudaSetDevice(0) == 0
        assert not hasattr(C.CDLL(None), "cuMemAlloc_v2")  # the driver was loaded privately
        linked = C.CDLL("libcuda.so.1", C.RTLD_GLOBAL) and C.CDLL(None).cuMemAlloc_v2
        for allocate in (cuda.driver.cuMemAlloc_v2, look_up("cuMemAlloc"), linked):
            assert allocate(C.byref(U64()), U64(2 * MIB)) == 0
        assert C.CDLL({str(other)!r}).cuMemAlloc_v2() == 12
        pitch = U64()
        shape = U64(5000), U64(800), 4
        assert look_up("cuMemAllocPitch")(C.byref(U64()), C.byref(pitch), *shape) == 0
        assert (sizes(), pitch.value) == ([2, 2, 2, 4], 5120)
    """)


def test_a_newer_copy_waits_at_the_gate_and_a_newer_free_leaves_all_to_the_driver(simulated):
    run("""
        import threading
        address = cuda.malloc(2 * MIB)
        copy = look_up("cuMemcpyHtoD", version=99000)
        def write():
            assert cuda.cudaSetDevice(0) == 0 and copy(U64(address), b"new", U64(3)) == 0
        assert allocator.close_gate(10)
        (writer := threading.Thread(target=write)).start()
        writer.join(0.2)
        assert writer.is_alive()
        allocator.open_gate()
        writer.join()
        assert cuda.read(address, 3) == b"new" and cuda.malloc(4 * MIB) and sizes() == [2, 4]

        look_up("cuMemFree", version=99000)
        cuda.malloc(6 * MIB)
        assert sizes() == [2, 4] and allocator.left_to_driver() == {"unsupported": 6 * MIB}
    """)


def test_the_gate_closes_only_after_a_graph_capture(gpu):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        stream = new_stream()
        assert cuda.cudaStreamBeginCapture(stream, 2) == 0
        with ThreadPoolExecutor() as threads:
            assert not threads.submit(allocator.close_gate, 0.05).result()
            closing = threads.submit(allocator.close_gate, 60)
            cuda.malloc(2 * MIB)
            assert cuda.cudaStreamEndCapture(stream, C.byref(U64())) == 0
            assert closing.result()
        allocator.open_gate()
    """)


def test_the_driver_describes_an_address_as_it_would_without_us(gpu):
    run("""
        def described(address):
            start, size, context, pool = U64(), U64(), U64(), U64()
            call("cuMemGetAddressRange_v2", C.byref(start), C.byref(size), U64(address + 5))
            call("cuPointerGetAttribute", C.byref(context), 1, U64(address + 5))
            call("cuPointerGetAttribute", C.byref(pool), 17, U64(address + 5))
            return start.value, size.value, context.value, pool.value
        plain = cuda.malloc(2 * MIB + 100)
        call("cuCtxGetCurrent", C.byref(context := U64()))
        assert described(plain) == (plain, 2 * MIB + 100, context.value, 0)
        _, pooled = (malloc_async(MIB + 100, None) for _ in range(2))
        assert described(pooled) == (pooled, MIB + 100, 0, default_pool().value)
    """)


def test_a_pool_reuses_memory_and_gives_back_what_exceeds_its_threshold(gpu):
    run("""
        def attribute(number):
            call("cuMemPoolGetAttribute", default_pool(), number, C.byref(value := U64()))
            return value.value // MIB
        RELEASE_THRESHOLD, RESERVED, USED = 4, 5, 7
        stream = new_stream()
        first, second, large = (malloc_async(size * MIB, stream) for size in (4, 8, 40))
        assert (sizes(), attribute(RESERVED), attribute(USED)) == ([32, 40], 72, 52)
        for address in (first, second):
            call("cuMemFreeAsync", U64(address), stream)
        assert malloc_async(30 * MIB, stream) == first
        call("cuMemFreeAsync", U64(large), stream)
        call("cuStreamSynchronize", stream)
        assert sizes() == [32]

        call("cuMemPoolSetAttribute", default_pool(), RELEASE_THRESHOLD, C.byref(U64(1 << 40)))
        cuda.free(first)
        call("cuCtxSynchronize")
        assert (sizes(), attribute(USED)) == ([32], 0)
        call("cuMemPoolTrimTo", default_pool(), U64(0))
        assert sizes() == []
        call("cuMemFreeAsync", U64(cuda.malloc(2 * MIB)), stream)
        assert sizes() == []
    """)


@pytest.mark.parametrize(
    "stream", ["new_stream()", "None", "U64(2)"], ids=["own", "legacy", "thread"]
)
def test_another_stream_gets_freed_memory_only_after_the_work_on_it(simulated, stream):
    simulated.equip(capacity=100 << 20)
    run(f"""
        other, stream = new_stream(), {stream}
        address = malloc_async(40 * MIB, stream)
        call("cuMemsetD32Async", U64(address), 7, U64(1), stream)  # it runs when someone waits
        call("cuMemFreeAsync", U64(address), stream)
        assert malloc_async(40 * MIB, other) != address
        third = malloc_async(40 * MIB, other)  # the GPU is full, so this waits for the stream
        cuda.write(third, b"mine")
        call("cuCtxSynchronize")
        assert cuda.read(third, 4) == b"mine" and sizes() == [40, 40]
    """)


def test_a_graph_owns_what_it_allocates_and_cannot_free_anything_else(gpu):
    run("""
        stream = new_stream()
        outside = malloc_async(2 * MIB, stream)
        assert cuda.cudaStreamBeginCapture(stream, 2) == 0
        call("cuMemFreeAsync", U64(malloc_async(64 * MIB, stream)), stream)
        assert cuda.driver.cuMemFreeAsync(U64(outside), stream) == 1
        assert cuda.cudaStreamEndCapture(stream, C.byref(graph := U64())) == 0
        call("cuGraphInstantiateWithFlags", C.byref(ready := U64()), graph, U64(0))
        call("cuGraphLaunch", ready, stream)
        assert sizes() == [32] and allocator.left_to_driver()["graphs"] >= 64 * MIB
    """)


@pytest.mark.gpu
def test_every_version_of_our_calls_that_this_driver_has_is_known(gpu):
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", library_path("alloc")], text=True
    )
    names = {word.partition("_")[0] for word in symbols.split() if word.startswith("cu")}
    run(f"""
        assert cuda.cudaSetDevice(0) == 0
        call("cuDriverGetVersion", C.byref(newest := C.c_int()))
        for name in {names!r}:
            for version in (11030, 12000, 12080, newest.value):
                for flags in (0, 2):
                    asked = name.encode(), C.byref(U64()), version, U64(flags)
                    cuda.driver.cuGetProcAddress_v2(*asked, None)
        assert cuda.malloc(2 * MIB) and sizes() == [2]
    """)
