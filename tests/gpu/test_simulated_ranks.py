"""The simulated driver and NCCL refuse what the real ones do, or tests with them prove nothing."""

from contextlib import ExitStack, closing

import pytest

from tests.support.cuda.ranks import Ranks

ILLEGAL_STATE = 401
NOT_SUPPORTED = 801
INVALID_USAGE = 5


@pytest.fixture
def start(simulated, monkeypatch):
    """Starts ranks under the given NCCL variables, on a machine with four GPUs."""
    simulated.equip(gpus=(1, 2, 3, 4))
    with ExitStack() as afterwards:

        def start(gpus=(0, 1), join=True, **variables):
            for name, value in ({"NCCL_NVLS_ENABLE": "0"} | variables).items():
                monkeypatch.setenv(name, value)
            return afterwards.enter_context(closing(Ranks(gpus, join=join)))

        yield start


def checkpoint_statuses(ranks):
    """Try a checkpoint of all ranks in the right order, and let them run again."""
    assert not any(ranks.each("driver_step", "Lock"))
    statuses = ranks.each("driver_step", "Checkpoint")
    ranks.each("driver_step", "Restore")
    assert not any(ranks.each("driver_step", "Unlock"))
    return statuses


def test_ranks_are_checkpointed_only_when_suspended_and_in_step(simulated, start):
    ranks = start()
    assert ranks.canary() == [3, 3, 3, 3]
    assert checkpoint_statuses(ranks) == [NOT_SUPPORTED] * 2
    assert ranks.each("suspend") == [0, 0]
    assert ranks.each("suspend") == [INVALID_USAGE] * 2
    for collective in ("all_reduce", "replay_graph"):
        with pytest.raises(AssertionError, match="all-reduce status"):
            ranks.each(collective)
    for rank, step, status in [
        (0, "Lock", 0),
        (0, "Checkpoint", ILLEGAL_STATE),
        (1, "Lock", 0),
        (0, "Checkpoint", 0),
        (1, "Checkpoint", 0),
        (0, "Restore", 0),
        (0, "Unlock", ILLEGAL_STATE),
        (1, "Restore", 0),
        (0, "Unlock", 0),
        (1, "Unlock", 0),
    ]:
        assert ranks.one(rank, "driver_step", step) == status, (rank, step)
    assert ranks.each("resume") == [0, 0]
    assert ranks.canary() == [3, 3, 3, 3]
    assert (simulated.steps_too_early, simulated.faults) == (2, 0)


@pytest.mark.parametrize("setting", [{"NCCL_NVLS_ENABLE": "2"}, {"NCCL_CUMEM_ENABLE": "0"}])
def test_multicast_and_legacy_mappings_outlast_a_suspend(start, setting):
    ranks = start(**setting)
    assert ranks.each("suspend") == [0, 0]
    assert checkpoint_statuses(ranks) == [NOT_SUPPORTED] * 2
    assert ranks.each("destroy") == [0, 0]
    assert checkpoint_statuses(ranks) == [0, 0]


def test_a_split_communicator_has_its_own_sums_and_mappings(start):
    ranks = start(gpus=(0, 1, 2))
    ranks.each("split", 2)
    assert ranks.each("all_reduce", 1) == [3, 3, 3]  # 1 + 2, and the third rank alone
    assert ranks.each("all_reduce", 0) == [6, 6, 6]
    ranks.each("suspend", 0)
    assert checkpoint_statuses(ranks) == [NOT_SUPPORTED, NOT_SUPPORTED, 0]


def test_ranks_on_one_gpu_must_be_allowed_and_fault_after_a_restore(simulated, start):
    with pytest.raises(AssertionError, match=f"NCCL status {INVALID_USAGE}"):
        start(gpus=(0, 0), join=False).join()
    ranks = start(gpus=(0, 0), NCCL_MULTI_RANK_GPU_ENABLE="1")
    assert ranks.canary() == [3, 3, 3, 3]
    ranks.each("suspend")
    assert checkpoint_statuses(ranks) == [0, 0]
    ranks.each("resume")
    with pytest.raises(AssertionError, match="all-reduce status"):
        ranks.each("all_reduce")
    assert simulated.faults == 2


def test_cuda_ipc_shares_memory_and_prevents_a_checkpoint(start):
    ranks = start(join=False)
    ranks.one(1, "map_peer", ranks.one(0, "export", b"shared"))
    assert ranks.one(1, "read_peer", 6) == b"shared"
    assert checkpoint_statuses(ranks) == [NOT_SUPPORTED] * 2
    assert ranks.one(1, "unmap_peer") == 0
    assert checkpoint_statuses(ranks) == [NOT_SUPPORTED, 0]


def test_the_old_nccl_cannot_suspend(simulated):
    with open(simulated.old_nccl, "rb") as old, open(simulated.nccl, "rb") as new:
        assert (b"ncclCommSuspend" in old.read(), b"ncclCommSuspend" in new.read()) == (False, True)
