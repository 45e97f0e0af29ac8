"""The processes that download a large snapshot from S3."""

import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ray_ckpt.errors import Damaged
from ray_ckpt.store.remote import workers
from tests.store.conftest import stores
from tests.support.snapshots import KEY, MIB, flipped, publish, read, restore
from tests.support.waiting import eventually

pytestmark = [stores("s3-sealed"), pytest.mark.usefixtures("store")]


def worker_pids(parent):
    found = []
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        try:
            pids = map(int, children.read_text().split())
            found += [
                pid for pid in pids if b".worker " in Path(f"/proc/{pid}/cmdline").read_bytes()
            ]
        except (FileNotFoundError, ProcessLookupError):
            return worker_pids(parent)
    return found


@pytest.fixture
def blobs(store, node):
    blobs = {"pages-0": os.urandom(MIB // 4) * 3 + bytes(MIB), "device-0": os.urandom(3 * MIB)}
    publish(node("a"), blobs)
    return blobs


def test_they_download_all_chunks_and_end_when_idle(
    blobs, node, worker_results, monkeypatch, tmp_path
):
    (folder := tmp_path / "modules").mkdir()
    for name in ("email", "msgspec"):  # one of the standard library, and one that is slow to import
        (folder / f"{name}.py").write_text("raise SystemExit")
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path, tmp_path])
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.05)
    with closing(next(node("b").candidates(KEY))) as snapshot:
        assert read(snapshot) == blobs
        assert set(worker_results) == {True}
        eventually(lambda: not worker_pids(os.getpid()))


@pytest.mark.parametrize("fault", ["cut", 503, "killed"])
def test_the_owner_repeats_a_request_that_failed(fault, blobs, store, node, worker_results):
    faults = [fault]

    def once(method, path):
        if not (worker_pids(os.getpid()) and faults):
            return None
        if faults.pop() != "killed":
            return fault
        for pid in worker_pids(os.getpid()):
            os.kill(pid, signal.SIGKILL)

    store.relay.on_request = once
    assert restore(node("b")) == ("store", blobs)
    assert False in worker_results
    assert worker_pids(os.getpid()) == []


def test_they_pass_no_altered_chunk(blobs, store, node, worker_results):
    (name,) = (it for it in store.files() if it.endswith(".blob") and "device" in it)
    store.write(name, flipped(store.read(name)))
    with pytest.raises(Damaged, match="device-0 was altered"):
        restore(node("b"))
    assert False in worker_results


def test_they_end_with_their_owner(blobs, python, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "b"))
    owner = python(
        "from ray_ckpt.store.remote import workers as w\n"
        "w._IDLE_SECONDS = 600\n"
        "w.Workers.if_worthwhile = lambda catalog, _, stall: w.Workers(catalog, 2, stall)\n"
        "read(snapshot := next(repository.candidates(KEY)))\n"
        "print(flush=True); time.sleep(600)"
    )
    owner.stdout.readline()
    commands = [Path(f"/proc/{pid}/cmdline") for pid in worker_pids(owner.pid)]
    assert len(commands) == 2
    owner.kill()
    eventually(lambda: not any(it.exists() and it.read_bytes() for it in commands))
