"""Saving and loading GPU memory in a plain process, where a test can step in between."""

import ctypes
import fcntl
import os
import resource
import subprocess
import sys
from contextlib import closing

import pytest

from ray_ckpt.bench import bare
from ray_ckpt.errors import NoRoom, NotCapturable, RestoreFailed, StoreError
from ray_ckpt.gpu import capture, devices, driver, region_save
from ray_ckpt.gpu.loader.ring import Source
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.gpu.sleep import RamFiles, SavedGpuState
from ray_ckpt.gpu.sleep_plan import ASLEEP
from ray_ckpt.rpc import helper_process
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.timing import Phases
from tests.gpu.conftest import Meter
from tests.gpu.programs import MIB, driver_stage, reshape
from tests.support.waiting import eventually


def started(sizes=(12 * MIB, 2 * MIB, 5 * MIB)):
    return bare.started("tests.gpu.programs:Buffers", list(sizes), devices.preload(os.environ))


def save(peer, sink=None, **options):
    files = OpenBlobs(sink or RamFiles())
    return (*capture.save([peer], files, os.environ, Phases(), **options), files)


def bring_back(peer, device, blobs, files):
    with closing(files), closing(Loader(os.environ)) as loader:
        loader.load(device, blobs, files, Phases())
        loader.attach([peer], Phases())


def test_capture_gives_up_if_memory_is_written_past_the_gate(gpu):
    class Interrupted:
        def call(self, target, *args, **options):
            if target.__name__ == "save":
                bare.call(tree, "scribble_past_the_gate")
            return tree.main.call(target, *args, **options)

    with started() as tree:
        peer, digest = Interrupted(), bare.call(tree, "digest")
        peer.pid = tree.main.pid
        with pytest.raises(NotCapturable, match="wrote to GPU memory"):
            save(peer)
        assert bare.call(tree, "digest") != digest


@pytest.mark.parametrize(
    ("threads", "shape"),
    [
        (1, {"SLOT_SIZE": 3 * 4096, "SLOTS": 3, "PART_SIZE": 2 * 4096}),
        (16, {"SLOT_SIZE": 5 * 4096, "SLOTS": 2, "PART_SIZE": 4096}),
        (5, {"PART_SIZE": 3 * MIB}),
    ],
)
@pytest.mark.parametrize("in_ram", [False, True])
def test_many_shards_with_any_ring(gpu, tmp_path, monkeypatch, threads, shape, in_ram):
    class OnDisk:
        def create(self, name):
            return os.open(tmp_path / name, os.O_RDWR | os.O_CREAT)

    monkeypatch.setattr(region_save, "SHARD_SIZE", 6 * MIB)
    with started([20 * MIB, 2 * MIB, 7 * MIB]) as tree:
        digest = bare.call(tree, "digest")
        tree.main.call(reshape, "ray_ckpt.gpu.inside.save", threads, shape)
        assert capture.estimate([tree.main], os.environ, ()).stored == 22 * MIB
        device, blobs, files = save(tree.main, None if in_ram else OnDisk())
        assert [blob.size // MIB for blob in blobs] == [6, 6, 6, 4]
        for _, fd in files.fetch(blobs):  # out of the page cache, they are read directly
            os.fsync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)
        loader = (
            "from tests.gpu.programs import reshape; from ray_ckpt.gpu.loader.main import main; "
            f"reshape('ray_ckpt.gpu.loader.ring', {threads}, {shape}); main()"
        )
        monkeypatch.setattr(helper_process, "command", lambda _: [sys.executable, "-c", loader])
        bring_back(tree.main, device, blobs, files)
        assert bare.call(tree, "digest") == digest


def test_the_gpus_checksums_are_the_hosts(gpu):
    from ray_ckpt.native.bulk import checksum_file

    with started() as tree:
        _, blobs, files = save(tree.main)
        with closing(files):
            for blob, fd in files.fetch(blobs):
                assert checksum_file(fd, 0, blob.size, blob.chunk_size) == blob.checksums
                os.close(fd)


def test_more_allocations_than_open_files(gpu):
    script = """
import os
from ray_ckpt.bench import bare
from ray_ckpt.gpu import devices, sleep, sleep_plan
from ray_ckpt.timing import Phases
with bare.started("tests.gpu.programs:Sparse", 150, devices.preload(os.environ)) as tree:
    digest = bare.call(tree, "digest")
    sleep.SavedGpuState([tree.main], os.environ, sleep_plan.ASLEEP, Phases()).restore(Phases())
    assert bare.call(tree, "digest") == digest
"""

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    subprocess.run([sys.executable, "-c", script], preexec_fn=limit, check=True)


def test_a_failing_save_leaves_the_process_running(gpu, monkeypatch):
    class Unwritable:
        def create(self, name):
            fd = os.memfd_create(name, os.MFD_ALLOW_SEALING)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
            return fd

    with started() as tree:
        digest = bare.call(tree, "digest")
        with pytest.raises(StoreError, match="Cannot move GPU memory"):
            save(tree.main, Unwritable())
        with pytest.raises(NoRoom, match="MiB of RAM"):
            SavedGpuState([tree.main], os.environ, ASLEEP, Phases(), headroom=MIB)
        # This error is not one of ours, and comes when the memory is unmapped already.
        monkeypatch.setattr("ray_ckpt.gpu.sizes.listed_by_nvml", lambda *_: os.close(-1))
        with pytest.raises(OSError, match="Bad file descriptor"):
            SavedGpuState([tree.main], os.environ, ASLEEP, Phases())
        assert tree.main.call(driver_stage) == driver.RUNNING
        assert bare.call(tree, "digest") == digest


def test_a_restore_that_fails_after_the_driver_can_be_tried_again(gpu):
    class Failing:
        def __init__(self, tree):
            self.tree, self.pid, self.restored = tree, tree.main.pid, False

        def call(self, *args, **options):
            result = self.tree.main.call(*args, **options)
            self.restored = True
            return result

        def fetch_extents(self, blobs):
            eventually(lambda: self.restored)
            raise StoreError("the store went down")
            yield

    with started() as tree:
        digest = bare.call(tree, "digest")
        device, blobs, files = save(tree.main)
        failing = Failing(tree)
        with closing(Loader(os.environ)) as loader, pytest.raises(StoreError, match="went down"):
            loader.load(device, blobs, failing, Phases())
            loader.attach([failing], Phases(), disposable=True)
        bring_back(tree.main, device, blobs, files)
        assert bare.call(tree, "digest") == digest


@pytest.mark.parametrize("cut", [0, 3 * MIB])
def test_files_on_huge_pages_are_mapped_unless_they_are_too_short(cut):
    with closing(RamFiles()) as files:
        fd = files.create("blob")
    os.pwrite(fd, b"x", 0)
    is_huge = os.fstat(fd).st_blocks * 512 >= 2 * MIB  # the kernel may have none to give
    os.pwrite(fd, os.urandom(4 * MIB - cut), 0)
    with closing(Source(fd, 4 * MIB)) as source:
        assert bool(source.address) == (is_huge and not cut)
        if source.address:
            assert ctypes.string_at(source.address, 4 * MIB) == os.pread(fd, 4 * MIB, 0)


def test_a_paused_loader_reads_nothing(gpu):
    with started() as tree:
        digest, phases = bare.call(tree, "digest"), Phases()
        device, blobs, files = save(tree.main)
        with closing(files), closing(Loader(os.environ)) as loader:
            with loader.paused():
                loader.load(device, blobs, files, phases)
                eventually(lambda: loader._client.allocated and loader._client.unread)
                with closing(Loader(os.environ)) as later:  # it has the time to read everything
                    later.load(device, blobs, files, Phases())
                    later.wait()
                assert len(loader._client.unread) == len(blobs)
            loader.attach([tree.main], phases)
        assert bare.call(tree, "digest") == digest


def test_a_loader_that_dies_is_an_error_and_not_a_hang(simulated):
    with started() as tree:
        device, blobs, files = save(tree.main)
        with closing(files), closing(Loader(os.environ)) as loader:
            loader._client.process.kill()
            loader.load(device, blobs, files, Phases())
            with pytest.raises(RestoreFailed, match="loader ended early"):
                loader.attach([tree.main], Phases())


def test_the_loader_ends_with_its_owner(simulated):
    meter = Meter()
    script = "import os; from ray_ckpt.gpu.restore import Loader; l = Loader(os.environ); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as owner:
        eventually(lambda: meter.used > 0)
        owner.kill()
    meter.wait_until_idle()
