"""What cannot be captured starts cold, names the cause, and loses nothing."""

import os
import stat

import pytest

from ray_ckpt import Engine
from ray_ckpt.errors import NotCapturable
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.gpu import memory_save
from ray_ckpt.settings import Options
from tests.gpu.programs import MIB, Checked, Managed, Sharing


@pytest.mark.parametrize(
    ("program", "args", "cause"),
    [
        (Managed, (), "managed memory (cudaMallocManaged)"),
        (Sharing, (4096,), "CUDA IPC"),
        (Sharing, (4 * MIB,), "CUDA IPC"),  # this call fails on the allocator library's memory
    ],
    ids=["managed", "ipc-small", "ipc-large"],
)
def test_unsupported_use_starts_cold_with_the_cause(gpu, program, args, cause):
    with Engine.start(program, args=args) as engine:
        assert engine.info.origin == "cold"
        assert cause in engine.info.reason
        assert engine.call("digest")


def test_a_refused_sleep_advises_no_hook_where_the_front_end_has_none(simulated):
    options = Options(mode="off", front_end=FrontEnd.COMMAND)
    with Engine._start(Managed, (), None, options, {}) as engine:
        with pytest.raises(NotCapturable, match=r"checkpoint\. Use plain device memory\.$"):
            engine.suspend()
        assert engine.call("digest")


@pytest.mark.parametrize("flags", [["busy"], ["busy", "deaf"]], ids=["times-out", "never-returns"])
def test_a_lock_that_does_not_come_has_a_time_limit(simulated, monkeypatch, flags):
    monkeypatch.setattr(memory_save, "LOCK_SECONDS", 0.1)
    with simulated.behaving(*flags):
        engine = Engine.start(Checked)
    with engine:
        assert engine.info.origin == "cold"
        assert "did not end within 0.1 s" in engine.info.reason
        monkeypatch.setattr(memory_save, "LOCK_SECONDS", 20)
        engine.suspend()  # so a lock that came late was given up
        engine.resume()
        assert engine.call("survived_a_capture")


def test_memory_is_put_back_when_the_driver_refuses_at_the_last_step(simulated):
    with simulated.behaving("refuse"), Engine.start(Checked) as engine:
        assert engine.info.origin == "cold"
        assert "cuCheckpointProcessCheckpoint failed with CUDA_ERROR_NOT_SUP" in engine.info.reason
        assert engine.call("survived_a_capture")


def test_a_gpu_too_full_for_the_loader_is_not_captured(simulated):
    simulated.equip(capacity=36 * MIB)
    with Engine.start(Checked) as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "no_room")
        assert engine.call("survived_a_capture")


def test_device_nodes_under_the_root_of_a_driver_container_are_not_refused(simulated):
    (node := simulated.folder / "dev/nvidiactl").unlink()
    os.mknod(node, stat.S_IFCHR | 0o600, os.stat("/dev/zero").st_rdev)
    with Engine.start(Checked) as first, Engine.start(Checked, mode="require") as second:
        assert first.call("digest") == second.call("digest")
