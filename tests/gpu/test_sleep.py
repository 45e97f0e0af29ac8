"""A suspend that copies only what changed, and the loader that waits for the resume."""

import os
import shutil
from contextlib import closing

import pytest

from ray_ckpt import Engine
from ray_ckpt.bench import bare
from ray_ckpt.errors import NoRoom, RestoreFailed
from ray_ckpt.gpu import driver, ready_loader
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.timing import Phases
from tests.gpu.programs import MIB, Checked, Counting, Hog, Loaded, Tuned, Untidy, driver_stage
from tests.gpu.test_restore import capture, restore
from tests.gpu.test_transfer import bring_back, save, started
from tests.support.snapshots import SECRET
from tests.support.waiting import eventually
from tests.support.weights import normal


def copied(engine):
    """The bytes of GPU memory that a suspended engine keeps in RAM of its own."""
    return sum(os.fstat(fd).st_size for fd in engine._sleeper._saved._files._fds.values())


def ready_loaders():
    return [loader.process for loader in ready_loader._ready.values()]


@pytest.mark.parametrize("sealed", [False, True], ids=["in-place", "cached"])
def test_only_changed_chunks_are_copied_and_the_rest_outlasts_the_store(
    gpu, tmp_path, monkeypatch, sealed
):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET * sealed)
    (weights := tmp_path / "weights").write_bytes(normal("bf16", 6 * MIB) + os.urandom(2 * MIB))
    capture(Loaded, str(weights), before=2 * MIB)
    with restore(Loaded, str(weights), before=2 * MIB) as engine:
        steps = [("digest", 0), ("scribble", 2), ("keep_checksum", 4), ("drop", 2)]
        for cycle, (change, size) in enumerate(steps):
            engine.call(change)
            digest = engine.call("digest")
            engine.suspend(keep_context=cycle % 2 == 1)
            assert copied(engine) == size * MIB
            for folder in ("store", "cache"):
                shutil.rmtree(tmp_path / folder, ignore_errors=True)
            engine.resume()
            assert engine.call("digest") == digest


def test_the_replica_that_captured_copies_nothing_either(gpu):
    with Engine.start(Checked) as engine:
        digest = engine.call("digest")
        engine.suspend()
        assert (engine.info.origin, copied(engine)) == ("captured", 0)
        engine.resume()
        assert engine.call("digest") == digest


def test_one_loader_resumes_every_engine_and_keeps_none_of_their_memory(gpu):
    with Engine.start(Checked, mode="off") as one, Engine.start(Checked, mode="off") as two:
        digests = {engine: engine.call("digest") for engine in (one, two)}
        one.suspend(keep_context=True)
        (loader,), used = ready_loaders(), []
        for awake, asleep in [(two, one), (one, two)] * 3:
            awake.suspend(keep_context=True)
            asleep.resume()
            assert asleep.call("digest") == digests[asleep]
            used.append(gpu.used)
        assert ready_loaders() == [loader]
        assert used[-1] <= used[1]
        two.suspend()
        one.suspend()
        (bare_loader,) = ready_loaders()  # without a context
        assert bare_loader is not loader
        gpu.wait_until_idle()
        one.resume()
        two.resume()
        assert ready_loaders() == []
        assert [engine.call("digest") for engine in digests] == list(digests.values())


@pytest.mark.parametrize("keep_context", [False, True])
def test_the_stack_is_as_large_as_before(gpu, keep_context):
    capture(Tuned, 3072)
    with restore(Tuned, 3072) as engine:
        assert engine.call("stack_limit") == 3072
        engine.suspend(keep_context=keep_context)
        engine.resume()
        assert engine.call("stack_limit") == 3072


def test_unused_memory_is_not_copied_and_comes_back_as_zeros_once(gpu):
    with Engine.start(Tuned, args=(1024,), mode="off") as engine:
        before = engine.call("cache")
        assert engine.call("declare_unused", MIB, 6 * MIB) == [(2 * MIB, 4 * MIB), 0]
        engine.suspend(keep_context=True)
        assert copied(engine) == engine._sleeper.sizes().left_out == 4 * MIB
        engine.resume()
        assert engine.call("cache") == before[: 2 * MIB] + bytes(4 * MIB) + before[6 * MIB :]
        written = engine.call("fill_cache")
        engine.suspend(keep_context=True)
        engine.resume()
        assert engine.call("cache") == written


def test_a_resume_outlasts_a_killed_loader_and_a_full_gpu(gpu, monkeypatch):
    with Engine.start(Checked, mode="off") as engine:
        digest, load = engine.call("digest"), Loader.load
        engine.suspend(keep_context=True)
        with monkeypatch.context() as patch, pytest.raises(RestoreFailed, match="loader"):
            patch.setattr(Loader, "load", lambda it, *a: [it._client.process.kill(), load(it, *a)])
            engine.resume()
        with Engine.start(Hog, args=(12 * MIB,), mode="off"), pytest.raises(NoRoom):
            engine.resume()
        (waiting,) = ready_loaders()
        waiting.kill()
        waiting.wait()
        engine.resume()
        assert engine.call("digest") == digest


def test_cuda_stays_locked_until_the_memory_is_filled_and_checked(simulated):
    class Slow:
        def fetch_extents(self, blobs):
            eventually(lambda: simulated.driver_restores)
            raise RestoreFailed("it never arrived")
            yield

    with started() as tree:
        digest = bare.call(tree, "digest")
        device, blobs, files = save(tree.main)
        with closing(Loader(os.environ)) as loader, pytest.raises(RestoreFailed, match="never"):
            loader.load(device, blobs, Slow(), Phases())
            loader.attach([tree.main], Phases())
        assert tree.main.call(driver_stage) == driver.LOCKED
        bring_back(tree.main, device, blobs, files)
        assert bare.call(tree, "digest") == digest


def test_a_thread_that_keeps_using_the_gpu_waits_until_the_memory_is_back(gpu, request):
    # The simulated driver has a file open during a copy, which would prevent a capture.
    is_real = request.node.get_closest_marker("gpu")
    with Engine.start(Counting, mode="auto" if is_real else "off") as engine:
        assert engine.info.origin == ("captured" if is_real else "cold")
        assert engine.call("findings") == []
        for keep_context in (True, False, True):
            engine.suspend(keep_context=keep_context)
            engine.resume()
            assert engine.call("findings") == []


def test_the_garbage_collector_frees_nothing_on_the_threads_that_save_the_memory(simulated):
    with Engine.start(Untidy, mode="off") as engine:
        digest = engine.call("digest")
        engine.suspend()  # it imports the steps, which takes long with that collector
        engine.resume()
        engine.call("litter")
        engine.suspend()
        engine.resume()
        assert engine.call("is_collecting") and engine.call("digest") == digest
