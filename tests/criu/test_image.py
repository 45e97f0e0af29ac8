import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest

from ray_ckpt import Engine
from ray_ckpt.criu import command, pages
from ray_ckpt.store.repository import Repository
from tests.support.subjects import Areas, Holder, Memory, Plain


def blob_kinds():
    (manifest,) = Repository(os.environ["RAY_CKPT_STORE"]).manifests()
    return {blob.kind for blob in manifest.blobs}


@pytest.mark.parametrize("known_format", [True, False])
def test_memory_comes_back_byte_for_byte(known_format, monkeypatch):
    if not known_format:
        monkeypatch.setattr(pages, "_PAGEMAP_MAGIC", b"a later!")
    monkeypatch.setattr(Memory, "canary", Memory.contents, raising=False)
    with Engine.start(Memory) as first, Engine.start(Memory, mode="require") as second:
        assert first.info.origin == "captured", first.info.reason
        parent, child = second.call("contents")
        assert (parent, child) == first.call("contents")
        assert parent[0] != child[0]
    assert ("pages" in blob_kinds()) == known_format


class AlignedStack:
    """Has 64 MiB on its heap, and a thread that waits with a page-aligned stack pointer."""

    def __init__(self):
        self.data, self.code = os.urandom(64 << 20), mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, prot=7)
        self.code.write(bytes.fromhex("4881e400f0ffff b822000000 0f05 ebf7"))  # and rsp; pause()
        wait = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(self.code)))
        (thread := threading.Thread(target=wait, daemon=True)).start()
        call = Path(f"/proc/self/task/{thread.native_id}/syscall")
        while not call.read_text().startswith("34 "):
            time.sleep(0.01)

    def canary(self):
        return zlib.crc32(self.data)


def test_pages_are_moved_even_if_criu_takes_all_of_them_for_a_stack():
    with Engine.start(AlignedStack) as first, Engine.start(AlignedStack, mode="require") as second:
        assert second.call("canary") == first.call("canary")
    (manifest,) = Repository(os.environ["RAY_CKPT_STORE"]).manifests()
    assert sum(blob.size for blob in manifest.blobs if blob.kind == "pages") > 64 << 20


class Parent(Plain):
    def __init__(self, program):
        super().__init__()
        self.child = subprocess.Popen([program], stdout=subprocess.PIPE)
        self.child.stdout.readline()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def test_a_signal_that_arrives_before_the_pages_is_handled_after_them(tmp_path, monkeypatch):
    program = tmp_path / "signalled"
    subprocess.run(["cc", "-o", program, Path(__file__).with_name("signalled.c")], check=True)
    # CRIU runs this just before it lets the processes stop. It signals the engine's process group.
    script = tmp_path / "send"
    script.write_text(
        '#!/bin/sh\n[ "$CRTOOLS_SCRIPT_ACTION" != pre-resume ] || kill -USR1 "-$CRTOOLS_INIT_PID"'
    )
    script.chmod(0o700)
    usual = command.restore_command
    monkeypatch.setattr(
        command, "restore_command", lambda *args: [*usual(*args), f"--action-script={script}"]
    )
    with Engine.start(Parent, (str(program),)) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        assert engine.call("run", "self.child.stdout.readline()") == b"handled\n"


def test_each_clone_appends_to_the_log_even_if_it_was_removed(tmp_path):
    log = tmp_path / "logs" / "app.log"
    log.parent.mkdir()
    args = (f"open({str(log)!r}, 'a', buffering=1)",)
    with Engine.start(Holder, args) as first:
        first.call("run", "self.held.write('first\\n')")
        with Engine.start(Holder, args, mode="require") as second:
            second.call("run", "self.held.write('second\\n')")
    assert log.read_text() == "first\nsecond\n"
    log.unlink()
    log.parent.rmdir()
    with Engine.start(Holder, args, mode="require") as third:
        third.call("run", "self.held.write('third\\n')")
    assert log.read_text() == "third\n"


def test_a_clone_works_in_its_own_launch_s_folder(tmp_path, monkeypatch):
    for name in ("old", "new: ü"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "old")
    Engine.start(Plain).close()
    monkeypatch.chdir(tmp_path / "new: ü")
    (tmp_path / "old").rmdir()
    with Engine.start(Plain, mode="require") as engine:
        assert engine.call("run", "os.getcwd()") == str(tmp_path / "new: ü")


def test_output_reaches_the_owner_of_each_clone(capfd):
    Engine.start(Plain).close()
    with Engine.start(Plain, mode="require") as engine:
        engine.call("run", "os.write(1, b'to out'), os.write(2, b'to err')")
    seen = capfd.readouterr()
    assert "to out" in seen.out
    assert "to err" in seen.err


@pytest.mark.parametrize(
    ("holds", "named"),
    [
        ("open('/dev/kmsg', 'rb')", "holds the device /dev/kmsg (fd "),
        ("open('{tmp}/results', 'w')", "results open for writing"),
        ("bound('{tmp}/s')", "tempfile.gettempdir()"),
        ("daemon()", "has left the engine's process tree"),
    ],
)
def test_what_cannot_be_kept_is_named_and_the_original_serves(holds, named, tmp_path):
    with Engine.start(Holder, (holds.format(tmp=tmp_path),)) as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "not_capturable")
        assert named in engine.info.reason
        assert engine.call("run", "self.hooks") == ["before", "after"]
    assert not list(Repository(os.environ["RAY_CKPT_STORE"]).manifests())


def test_a_sitecustomize_of_the_user_s_still_runs(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.theirs = 'ran'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    with Engine.start(Plain) as engine:
        assert engine.info.origin == "captured"
        assert engine.call("run", "os.theirs") == "ran"


def test_only_dense_memory_comes_back_on_huge_pages():
    with Engine.start(Areas), Engine.start(Areas, mode="require") as engine:
        assert engine.call("advised") == {"dense": True, "sparse": False, "declined": False}
