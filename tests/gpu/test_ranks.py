"""Snapshots and sleep of several ranks with NCCL, on the simulated driver and NCCL."""

import contextlib
import os
import threading

import psutil
import pytest

from ray_ckpt import Engine
from ray_ckpt.errors import CheckpointError, EngineDied, NoRoom, NotCapturable
from ray_ckpt.gpu import driver, restore
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.inside import nccl_steps, steps
from ray_ckpt.lifecycle.agent_client import Agent
from ray_ckpt.workloads.python.workload import ClassWorkload
from tests.gpu.programs import MIB, driver_stage
from tests.gpu.rank_programs import (
    Grouped,
    Mapping,
    Prepared,
    SharingResources,
    die,
    has_loaders_memory,
    replayed,
    start_replay,
)
from tests.support import cuda
from tests.support.cuda.ranks import Ranks
from tests.support.waiting import eventually

SUMS = [3.0] * 4  # of two ranks, directly and in a graph
TORCH = """
int cudaMalloc(void **, unsigned long);
__attribute__((visibility("default"))) int allocate(void **out, unsigned long size) {
  return cudaMalloc(out, size) != 0;
}
"""


@pytest.fixture
def node(simulated):
    """Two GPUs. Afterwards, no rank was too early for the others, and no memory is left."""
    simulated.equip(gpus=(1, 2))
    yield simulated
    assert (simulated.steps_too_early, simulated.faults) == (0, 0)
    eventually(lambda: not any(used()))


def used():
    return [(4 << 30) - free for free in Devices(os.environ).free()]


def start(program, *args, **options):
    return Engine.start(program, args=args, network="private", **options)


@contextlib.contextmanager
def in_one_rank(step, action):
    """Run `action` with the agent of one rank, just before that takes the step of this name."""
    call = Agent.call
    first = threading.Lock()

    def intercepted(agent, function, *args, **options):
        modules = (steps.__name__, nccl_steps.__name__)
        is_step = function.__module__ in modules and function.__name__ == step
        if is_step and first.acquire(blocking=False):
            action(agent)
        return call(agent, function, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Agent, "call", intercepted)
        yield
    assert first.locked(), f"no rank took the step {step}"


def kill(agent):
    with contextlib.suppress(EngineDied):
        agent.call(die)


def assert_no_process_is_left():
    def is_rank(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return "--multiprocessing-fork" in process.cmdline()

    eventually(lambda: not any(map(is_rank, psutil.Process().children(recursive=True))))


@pytest.mark.parametrize("count", [2, *(pytest.param(it, marks=pytest.mark.long) for it in (4, 8))])
def test_ranks_restore_onto_other_gpus_and_sleep_there(node, caplog, monkeypatch, count):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "0" if count == 4 else "1")
    node.equip(gpus=cuda.EIGHT_GPUS[:count])
    is_linked = count == 2
    with start(Grouped, count, is_linked) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        token = engine.call("get_token")
    assert caplog.text.count("NCCL_NVLS_ENABLE=0") == 1
    node.equip(gpus=cuda.EIGHT_OTHER_GPUS[:count])
    with start(Grouped, count, is_linked, mode="require") as engine:
        assert engine.call("get_token") == token
        assert engine.call("canary") == Grouped.expected(count)
        assert all(used())
        assert not engine._sleeper.sizes().must_keep_context
        assert engine._sleeper.sizes().needs_gpus_alone
        for plans in ([False], [True], [True, False]):
            for keep_context in plans:
                engine.suspend(keep_context=keep_context)
            if not keep_context:
                eventually(lambda: not any(used()))
            # A thread that launches a collective meanwhile must wait until NCCL is back too.
            peers = engine._sleeper._saved._users
            for peer in peers:
                peer.call(start_replay)
            engine.resume()
            assert [peer.call(replayed) for peer in peers] == Grouped.expected(count)[:count]
            assert engine.call("canary") == Grouped.expected(count)


def test_ranks_without_a_snapshot_keep_their_contexts_and_wake_all_or_none(node):
    # Rank 1 also has a context and memory on the GPU of rank 0, and does not compute there.
    visit = "[(self.cuda.cudaSetDevice(gpu), self.cuda.malloc(2 * MIB)) for gpu in (0, self.rank)]"
    visit = f"(lambda self: {visit})(self)"
    with start(Prepared, (0, 1), visit, mode="off") as engine:
        assert engine._sleeper.sizes().must_keep_context
        awake = used()

        def refuse(agent):
            raise NotCapturable("It is busy.")

        with in_one_rank("unmap", refuse), pytest.raises(NotCapturable, match="busy"):
            engine.suspend()
        assert engine.call("canary") == SUMS[:2]
        eventually(lambda: used() == awake)

        engine.suspend()
        peers = engine._sleeper._saved._users
        with node.occupied((4 << 30) - used()[1] - MIB, gpu=2), pytest.raises(NoRoom):
            engine.resume()

        def lack_room(agent):
            """Fail only when the other rank has its memory."""
            (other,) = (peer for peer in peers if peer.pid != agent.pid)
            eventually(lambda: other.call(has_loaders_memory))
            raise NoRoom("No room for the stack.")

        with in_one_rank("restore", lack_room), pytest.raises(NoRoom):
            engine.resume()
        assert [peer.call(driver_stage) for peer in peers] == [driver.LOCKED] * 2
        assert [peer.call(has_loaders_memory) for peer in peers] == [False, False]
        engine.resume()
        assert engine.call("canary") == SUMS[:2]
    assert node.driver_checkpoints == 0


@pytest.mark.parametrize(
    "is_declared", [pytest.param(True, marks=pytest.mark.long), False], ids=["declared", "found"]
)
def test_memory_that_a_peer_has_mapped_stays_and_the_weights_go(
    node, tmp_path, monkeypatch, is_declared
):
    (tmp_path / "torch.c").write_text(TORCH)
    cuda.compile_library(torch := tmp_path / "libc10_cuda.so", tmp_path / "torch.c", node.runtime)
    monkeypatch.setattr(ClassWorkload, "shares_gpu_memory", is_declared)
    with start(Mapping, str(torch), mode="off") as engine:
        assert engine._sleeper.sizes().must_keep_context
        for data in (b"first", b"again"):
            engine.suspend()
            assert engine._sleeper._saved.memory.allocated == dict.fromkeys(
                [0, 1], 8 * MIB + cuda.STACK_SIZE
            )
            engine.resume()
            assert engine.call("exchange", data) == (data, b"own buffer")
            assert engine.call("read_weights") == [b"weights 0", b"weights 1"]
    assert node.driver_checkpoints == 0


@pytest.mark.long
def test_the_original_serves_if_the_driver_refuses_after_nccl_was_suspended(node):
    with node.behaving("refuse"), start(Ranks) as engine:
        assert "cuCheckpointProcessCheckpoint failed" in engine.info.reason
        assert "quiesce" in engine.info.timings and "gpu.nccl" in engine.info.timings
        assert engine.call("canary") == SUMS


@pytest.mark.long
def test_the_original_serves_if_nccl_refuses_to_suspend_some_communicators(node):
    with start(SharingResources) as engine:
        assert "must not share resources" in engine.info.reason
        assert engine.call("canary") == SUMS
    assert node.driver_checkpoints == 0


@pytest.mark.long
def test_a_resume_of_nccl_that_hangs_has_a_time_limit(node, monkeypatch):
    start(Ranks).close()
    monkeypatch.setattr(restore, "COLLECTIVE_SECONDS", 1)
    with node.behaving("resume-hangs"), pytest.raises(EngineDied):
        start(Ranks, mode="require")
    assert_no_process_is_left()


@pytest.mark.long
def test_a_wake_fails_if_nccl_only_warns_that_it_cannot_map_a_peers_buffer(node):
    with start(Ranks) as engine:
        engine.suspend()
        with node.behaving("resume-skips-peer"), pytest.raises(EngineDied, match="MemManager"):
            engine.resume()
        assert_no_process_is_left()


SAVING = ["inspect", "fingerprints", "save", "unmap", "lock", "suspend_communicators", "checkpoint"]
RESTORING = ["restore_context", "restore", "resume_communicators", "resume"]


def steps_of(names, in_ci=None):
    return [pytest.param(name, marks=[] if name == in_ci else pytest.mark.long) for name in names]


@pytest.mark.parametrize("step", steps_of(SAVING + RESTORING, "suspend_communicators"))
def test_a_rank_that_is_killed_in_a_capture_ends_in_a_cold_start(node, step):
    with in_one_rank(step, kill):
        engine = start(Ranks)
    with engine:
        assert engine.info.origin == "cold"
        assert engine.call("canary") == SUMS
    assert_no_process_is_left()


@pytest.mark.parametrize("step", steps_of(RESTORING))
def test_a_rank_that_is_killed_in_a_restore_fails_it(node, step):
    start(Ranks).close()
    with in_one_rank(step, kill), pytest.raises(CheckpointError, match="has ended"):
        start(Ranks, mode="require")
    assert_no_process_is_left()


@pytest.mark.parametrize("step", steps_of(SAVING + RESTORING))
def test_a_rank_that_is_killed_in_a_sleep_or_a_wake_ends_the_engine(node, step):
    with start(Ranks) as engine:
        assert engine.info.origin == "captured"
        with in_one_rank(step, kill), pytest.raises(EngineDied):
            engine.suspend()
            engine.resume()
        assert_no_process_is_left()
