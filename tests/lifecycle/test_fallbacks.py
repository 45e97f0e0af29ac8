"""What works in a plain process still serves, and loses nothing, if a snapshot is not to be had."""

import shutil
import threading

import pytest
from msgspec.structs import replace

from ray_ckpt import CheckpointError
from ray_ckpt.criu import packing
from ray_ckpt.lifecycle import capture, tree
from ray_ckpt.native import bulk
from ray_ckpt.sandbox.client import Sandbox
from ray_ckpt.settings import Options
from tests.support.scripted import Script
from tests.support.snapshots import SECRET

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("hook", "named"),
    [
        ("canary", "canary() did not finish"),
        ("before_snapshot", "before_snapshot() did not finish"),
        ("after_restore", "after_restore() and canary() did not finish"),
    ],
)
def test_a_hook_that_never_returns_means_a_cold_start(hook, named, monkeypatch):
    monkeypatch.setattr(tree, "HOOK_SECONDS", 3)
    monkeypatch.setattr(capture, "COMPILE_SECONDS", 0)
    with Script(f"import threading; {hook} = threading.Event().wait").start() as engine:
        assert (engine.info.origin, engine.call("get", "1 + 1")) == ("cold", 2)
        assert named in engine.info.reason


def test_a_sandbox_that_cannot_start_a_process_means_a_cold_start(monkeypatch):
    call = Sandbox.call

    def without_time_namespaces(sandbox, method, *args, **kwargs):
        if method.__name__ == "spawn" and sandbox.isolated:
            raise CheckpointError("cannot make a time namespace")
        return call(sandbox, method, *args, **kwargs)

    monkeypatch.setattr(Sandbox, "call", without_time_namespaces)
    with Script("").start(network="private") as engine:
        assert (engine.info.origin, engine.call("get", "1 + 1")) == ("cold", 2)
        assert "time namespace" in engine.info.reason


def test_an_output_file_that_is_still_empty_gets_what_is_written_to_it(folder):
    with Script("out = open('results.jsonl', 'w+', buffering=1)").start() as engine:
        engine.call("get", "print('kept', file=out)")
        assert "results.jsonl open for writing" in engine.info.reason
    assert (folder / "results.jsonl").read_text() == "kept\n"


@pytest.mark.parametrize("name", ["model.lock", "LOCK", "index.lck"])
def test_an_open_lock_file_is_no_obstacle(name):
    script = Script(f"lock = open({name!r}, 'w+')")
    script.capture()
    assert script.restore("lock.closed") is False


def test_forked_workers_leave_nothing_behind():
    script = Script("""
        def forks(count):
            for _ in range(count):
                os.waitpid(os.fork() or os._exit(0), 0)
            return len(os.listdir(os.environ['RAY_CKPT_RUN_DIR'] + '/agents'))
    """)
    assert script.capture("forks(20)") <= 2


@pytest.mark.parametrize("sealed", [False, True])
def test_a_node_that_misreads_a_sound_snapshot_takes_it_from_no_one(sealed, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET * sealed)
    script = Script("")
    script.capture()
    checksum_file, wrong = bulk.checksum_file, [bytes(8)]
    with monkeypatch.context() as faulty:
        faulty.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "faulty"))
        faulty.setattr(
            bulk, "checksum_file", lambda *a: wrong.pop() if wrong else checksum_file(*a)
        )
        for reason in ("check this node's RAM", "a short while ago"):
            with script.start() as engine:
                assert engine.info.origin == "cold"
                assert reason in engine.info.reason
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "another"))
    script.restore()


def test_a_folder_store_that_stops_answering_means_a_cold_start(monkeypatch):
    script, answers = Script(""), threading.Event()
    script.capture()
    with monkeypatch.context() as stalled:
        stalled.setattr(packing, "STALL_SECONDS", 0.2)
        stalled.setattr(bulk, "checksum_file", lambda *_: answers.wait() and b"")
        with script.start() as engine:
            answers.set()
            assert (engine.info.origin, engine.info.cause) == ("cold", "store")
    script.restore()


def test_a_build_job_does_not_take_its_cache_for_the_store(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET)
    script = Script("")
    script.capture()
    shutil.rmtree(tmp_path / "store")
    script.restore()
    parse = Options.parse
    monkeypatch.setattr(Options, "parse", lambda **given: replace(parse(**given), publishing=True))
    script.capture()
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "production"))
    script.restore()
