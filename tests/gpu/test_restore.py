"""Snapshots with GPU memory, through Engine and real CRIU."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from struct import pack

import pytest

from ray_ckpt import Engine
from ray_ckpt.criu import pages
from ray_ckpt.errors import Damaged, NoRoom, NoSnapshot, RestoreFailed
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.lifecycle.state import State
from ray_ckpt.store.repository import Repository
from tests.gpu.programs import MIB, Buffers, Checked, Family, ForksAfterNvml, Hog, Unseen
from tests.support.snapshots import flipped
from tests.support.waiting import eventually


def capture(program, *args, **kwargs):
    with Engine.start(program, args=args, kwargs=kwargs) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        return engine.call("digest")


def restore(program, *args, **kwargs):
    engine = Engine.start(program, args=args, kwargs=kwargs, mode="require")
    assert engine.info.origin == "restored"
    return engine


def manifest():
    (only,) = Repository(os.environ["RAY_CKPT_STORE"], {}).manifests()
    return only


def test_memory_comes_back_and_behaves_as_before(gpu):
    digest = capture(Checked)
    gpu.wait_until_idle()
    facts, blobs = manifest().facts, manifest().blobs
    stored = sum(len(it.stored_sizes()) * it.chunk_size for it in blobs if it.kind == "device")
    assert (facts["gpu_bytes"], facts["gpu_zero_bytes"], stored) == (20 * MIB, 6 * MIB, 14 * MIB)

    with restore(Checked) as engine:
        assert engine.call("digest") == digest  # so the zeros that were not stored are zeros
        (process,) = State.of(manifest()).device.processes
        context = process.driver_bytes + process.regions[0].stack_size
        eventually(lambda: gpu.used < 20 * MIB + 1.5 * context)  # the loader has ended
        before = gpu.used
        freed = engine.call("drop")
        eventually(lambda: gpu.used <= before - freed)
        engine.call("add", 6 * MIB)
        assert engine.call("digest") != digest
    gpu.wait_until_idle()


def test_an_outdated_snapshot_takes_no_gpu_memory(gpu, store_in_ram, monkeypatch):
    digest = capture(Checked)
    with restore(Checked) as engine:
        assert "lookup.inputs" in engine.info.timings
        assert engine.call("digest") == digest
    loads = []
    monkeypatch.setattr(Loader, "load", lambda *args: loads.append(args))
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.raises(NoSnapshot, match="CUDA_LAUNCH_BLOCKING"):
        restore(Checked)
    assert not loads
    gpu.wait_until_idle()


def test_two_restores_at_once_beside_the_first_replica_share_nothing(gpu):
    with Engine.start(Checked) as first, ThreadPoolExecutor() as pool:
        digest = first.call("digest")
        starting = [pool.submit(restore, Checked) for _ in range(2)]
        with starting[0].result() as second, starting[1].result() as third:
            assert second.call("digest") == digest
            second.call("scribble")
            assert second.call("digest") != digest
            assert first.call("digest") == third.call("digest") == digest


def test_memory_that_the_library_does_not_see_goes_the_drivers_way(gpu):
    digest = capture(Unseen, 40 * MIB)
    assert manifest().facts["gpu_bytes"] == 2 * MIB
    assert manifest().facts["gpu_driver_bytes"] >= 40 * MIB
    with restore(Unseen, 40 * MIB) as engine:
        assert engine.call("digest") == digest


def test_children_with_and_without_a_context_are_checkpointed_too(gpu):
    digests = capture(Family, ["cuda", "nvml"])
    assert manifest().facts["gpu_processes"] == 3
    with restore(Family, ["cuda", "nvml"]) as engine:
        assert engine.call("digest") == digests


def test_a_child_that_was_forked_after_cuda_began_is_captured(gpu):
    digests = capture(Family, ["fork"])
    assert manifest().facts["gpu_processes"] == 1
    with restore(Family, ["fork"]) as engine:
        assert engine.call("digest") == digests


def test_so_is_one_that_was_forked_after_nvml_began_and_uses_cuda(gpu):
    digests = capture(ForksAfterNvml)
    with restore(ForksAfterNvml) as engine:
        assert engine.call("digest") == digests


@pytest.mark.parametrize("program", [(Family, ["nvml"]), (ForksAfterNvml,)], ids=["main", "child"])
def test_the_process_with_gpu_memory_is_restored_while_others_get_their_pages(
    gpu, store_in_ram, monkeypatch, program
):
    monkeypatch.setattr(pages, "SHARD_SIZE", 4 * MIB)
    digest = capture(*program)
    with restore(*program) as engine:
        assert "pages.others" in engine.info.timings
        assert engine.call("digest") == digest

    state = State.of(manifest())
    (first,) = (it.pid for it in state.device.processes if it.regions)
    other = next(name for name, it in state.image.extents.items() if it[:8] != pack("<Q", first))
    (file,) = store_in_ram.rglob(f"{other}.blob")
    file.write_bytes(flipped(file.read_bytes(), 0))
    with pytest.raises(Damaged, match=f"{other} is damaged"):
        restore(*program)
    gpu.wait_until_idle()


def test_a_damaged_chunk_is_found_and_the_snapshot_captured_anew(gpu, tmp_path):
    digest = capture(Buffers)  # no canary: only the checksums can tell
    store = tmp_path / "store"
    shutil.copytree(store, tmp_path / "truncated")
    (blob,) = store.rglob("*-device-*.blob")
    with blob.open("r+b") as file:
        flipped = os.pread(file.fileno(), 1, 9 * MIB)[0] ^ 1
        os.pwrite(file.fileno(), bytes([flipped]), 9 * MIB)
    with pytest.raises(Damaged, match="device-00000 does not match its checksum"):
        restore(Buffers)
    gpu.wait_until_idle()
    assert capture(Buffers) != digest

    os.truncate(next(Path(tmp_path / "truncated").rglob("*-device-*.blob")), 3 * MIB)
    with pytest.raises(Damaged):
        Engine.start(Buffers, store=tmp_path / "truncated", mode="require")


def test_too_little_memory_is_found_before_the_driver_is_asked(gpu):
    sizes = [32 * MIB]
    digest = capture(Buffers, sizes)
    gpu.wait_until_idle()
    with Engine.start(Hog, args=(20 * MIB,), mode="off"), pytest.raises(NoRoom, match="Free some"):
        restore(Buffers, sizes)
    with restore(Buffers, sizes) as engine:
        assert engine.call("digest") == digest


def test_the_loaders_own_context_counts_too(simulated):
    capture(Buffers, [32 * MIB])
    asked = simulated.driver_restores
    simulated.equip(capacity=44 * MIB)  # the memory and one context, but not two
    with pytest.raises(NoRoom):
        restore(Buffers, [32 * MIB])
    assert simulated.driver_restores == asked


def test_a_replica_that_gets_other_gpus_lands_on_them(simulated, monkeypatch):
    simulated.equip(gpus=(1, 2, 3, 4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    digest = capture(Checked, gpus=2)

    for gpus, selection, expected in [
        ((1, 2, 3, 4), "3,0", [4, 1]),
        ((5, 6, 7, 8), f"{simulated.uuid(7)},{simulated.uuid(6)}", [7, 6]),  # another host
    ]:
        simulated.equip(gpus=gpus)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        with restore(Checked, gpus=2) as engine:
            assert engine.call("uuids") == [simulated.uuid(number) for number in expected]
            free = Devices({**os.environ, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}).free()
            assert {n for n, size in zip(gpus, free, strict=True) if size < 4 << 30} == {*expected}
            engine.suspend()  # from where it is now
            engine.resume()
            assert engine.call("digest") == digest


def test_landing_on_the_wrong_gpu_fails_the_restore(simulated, monkeypatch):
    simulated.equip(gpus=(1, 2), driver="570.1")  # it takes no pairs
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    capture(Buffers)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(RestoreFailed, match=f"instead of {simulated.uuid(2)}.*driver 580"):
        restore(Buffers)
