"""What works undecorated on several GPUs goes on working. Only the simulated driver has them."""

import pytest

from ray_ckpt import Engine
from ray_ckpt.errors import RestoreFailed
from tests.gpu.programs import Checked
from tests.support.cuda import compile_library
from tests.support.scripted import Script

CUDA = """
    import ctypes as C
    from tests.gpu.programs import MIB, U64, Cuda
    cuda = Cuda()
"""
COPIES = f"""{CUDA}
    source = cuda.malloc(2 * MIB)
    cuda.cudaSetDevice(1)
    target = cuda.malloc(2 * MIB)
    def copy(data):
        cuda.cudaSetDevice(0), cuda.write(source, data), cuda.cudaSetDevice(1)
        whole = cuda.cudaMemcpyAsync(U64(target), U64(source), U64(4), 3, None)
        rows = cuda.cudaMemcpy2D(U64(target + 4), U64(1), U64(source), U64(2), U64(1), U64(2), 4)
        return whole, rows, cuda.cudaGetLastError(), cuda.read(target, 6)
    def bad_copy():
        return cuda.cudaMemcpyAsync(U64(8), U64(source), U64(4), 3, None), cuda.cudaGetLastError()
"""


def test_copies_between_gpus_without_peer_access_work(simulated):
    simulated.equip(gpus=(1, 2))
    script = Script(COPIES)
    script.capture()
    assert script.restore("copy(b'abcd'), bad_copy()") == ((0, 0, 0, b"abcdac"), (1, 1))


def test_an_initialisation_that_fails_under_the_allocator_is_tried_without(simulated):
    script = Script(f"""{CUDA}
    from ray_ckpt.gpu.inside import allocator
    assert cuda.malloc(2 * MIB) and not allocator.allocated(), "not cudaMalloc's memory"
    """)
    with script.start() as engine:
        assert engine.info.origin == "cold"
        assert "GPU allocator (AssertionError: not cudaMalloc's memory)" in engine.info.reason
    with script.start(mode="off") as engine:  # which has the allocator for suspend()
        assert engine.info.origin == "cold"


def test_its_own_failure_reaches_the_user_and_is_not_held_against_the_next_start(simulated):
    script = Script(f"{CUDA}\n    cuda.malloc(2 * MIB); undefined")
    for _ in range(2):
        with pytest.raises(NameError, match="undefined"):
            script.start()
    # Each start allocated once under the library: the second did not go without it at once.
    assert simulated.events.count("rdma") == 2


def test_memory_is_fit_for_rdma_where_the_gpu_allows(simulated):
    script = Script(f"{CUDA}\n    cuda.write(cuda.malloc(2 * MIB), b'data')")
    script.capture()
    assert simulated.events.count("rdma") == 2  # the original's and the loader's
    with simulated.behaving("no-rdma"):
        script.restore()


def test_a_driver_that_rejects_the_pair_is_asked_without_it_and_only_once(simulated):
    with Engine.start(Checked) as engine:
        digest = engine.call("digest")
    simulated.equip(gpus=(2,))
    for attempts in (2, 1):
        before = simulated.driver_restores
        with simulated.behaving("no-pairs"), Engine.start(Checked, mode="require") as engine:
            assert (engine.call("digest"), engine.call("uuids")) == (digest, [simulated.uuid(2)])
        assert simulated.driver_restores - before == attempts


def test_a_failure_on_one_gpu_is_not_held_against_the_others(simulated, monkeypatch):
    simulated.equip(gpus=(1, 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    Engine.start(Checked).close()
    with simulated.behaving("no-pairs"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        before = simulated.driver_restores
        with pytest.raises(RestoreFailed):
            Engine.start(Checked, mode="require")
        assert simulated.driver_restores - before == 1  # by position it would take the other GPU
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        with Engine.start(Checked, mode="restore") as engine:
            assert engine.info.origin == "restored"


def test_a_library_that_crashes_beside_the_allocator_library_is_run_without_it(simulated, tmp_path):
    (tmp_path / "loader.c").write_text("int (*cuInit)(); void load(void) { cuInit = 0; }")
    compile_library(
        library := tmp_path / "loader.so", tmp_path / "loader.c", "-fvisibility=default"
    )
    with Script(f"import ctypes; ctypes.CDLL({str(library)!r}).load()").start() as engine:
        assert engine.info.origin == "cold"
        assert "GPU allocator (it crashed)" in engine.info.reason
