"""The sharing library's record, for the calls that the simulated NCCL and driver lack."""

import os
import subprocess
import sys

import pytest

from ray_ckpt.native import library_path
from tests.support import cuda

# It stands for NCCL.
LIBRARY = """
#pragma GCC visibility push(default)
static void **unfinished;
int ncclCommSplit(void *parent, int colour, int key, void **out, void *config) {
  *(unfinished = out) = 0;
  return 7;
}
int ncclCommGetAsyncError(void *comm, int *status) { return *unfinished = (void *)8, *status = 0; }
int ncclCommAbort(void *communicator) { return 0; }
int ncclCommRegister(void *comm, void *buffer, long size, void **out) { return *out = buffer, 0; }
"""


@pytest.fixture
def run(simulated, tmp_path):
    (tmp_path / "library.c").write_text(LIBRARY)
    cuda.compile_library(path := tmp_path / "library.so", tmp_path / "library.c")
    preload = ":".join(map(library_path, ["trace", "alloc", "sharing"]))

    def run(script):
        start = f"import ctypes as C; ours = C.CDLL(None); library = C.CDLL({str(path)!r})\n"
        env = os.environ | {"LD_PRELOAD": preload}
        subprocess.run([sys.executable, "-c", start + script], env=env, check=True)

    return run


def test_a_program_finds_only_the_functions_that_its_nccl_has(run, simulated):
    run(f"""
assert not hasattr(ours, "ncclCommInitRank")
for nccl in (C.CDLL({simulated.old_nccl!r}, C.RTLD_GLOBAL), ours):
    assert nccl.ncclCommDestroy(None) == 0
    assert not hasattr(nccl, "ncclCommShrink")
""")


def test_a_split_that_ends_later_counts_as_unlisted_until_then(run):
    run("""
from ray_ckpt.gpu.ties import UNLISTED
rows = (C.c_void_p * 2)()
state = lambda: (ours.rc_sharing_kinds(), ours.rc_sharing_list(rows, C.c_size_t(1)))
assert library.ncclCommSplit(None, 0, 0, C.byref(made := C.c_void_p()), None) == 7
assert state() == (UNLISTED, 0)
library.ncclCommGetAsyncError(None, C.byref(C.c_int()))
assert state() == (0, 1) and rows[0] == made.value == 8
library.ncclCommAbort(made)
assert state() == (0, 0)
""")


def test_the_allocators_memory_is_neither_registered_nor_exported(run):
    run("""
from tests.gpu.programs import MIB, U64, Cuda
cuda = Cuda()
for size, is_ours in [(2 * MIB, True), (4096, False)]:
    address = U64(cuda.malloc(size))
    assert library.ncclCommRegister(None, address, U64(size), C.byref(made := U64(1))) == 0
    assert made.value == (0 if is_ours else address.value)
    assert cuda.driver.cuMemRetainAllocationHandle(C.byref(U64()), address) == 1
""")
