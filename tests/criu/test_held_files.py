"""Whatever becomes of a file that the engine has open, the engine goes on serving."""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import cycle

import pytest

from ray_ckpt import Engine
from ray_ckpt.criu import mapped_parts
from ray_ckpt.errors import EngineDied
from ray_ckpt.sandbox.client import Sandbox, Supervisor
from ray_ckpt.store.repository import Repository
from tests.support.subjects import Holder, Plain
from tests.support.waiting import eventually

PIECES = (5 << 20, 6 << 20, 12 << 20)  # the offsets at which PartlyMapped maps its file


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data").write_text("content")
    return path


def before(monkeypatch, step, action):
    """Call `action` with the sandbox, before the supervisor is first asked to run `step`."""
    pending = [action]
    call = Sandbox.call

    def intercept(sandbox, method, *args, **options):
        if method.__name__ == step.__name__ and pending:
            pending.pop()(sandbox)
        return call(sandbox, method, *args, **options)

    monkeypatch.setattr(Sandbox, "call", intercept)


class Swapper(Plain):
    """On SIGUSR1, it puts another file at the descriptor of its data."""

    def __init__(self, data, other):
        super().__init__()
        self.fd = os.open(data, os.O_RDONLY)
        self.other = other
        signal.signal(signal.SIGUSR1, self.swap)

    def swap(self, *_):
        other = os.open(self.other, os.O_RDONLY | os.O_NONBLOCK)
        os.dup2(other, self.fd)
        os.close(other)


def swap(other):
    def action(sandbox):
        def has_swapped():
            processes = sandbox.call(Supervisor.read_processes, [])
            return any(it["path"] == str(other) and it["how"] != "cwd" for it in processes["files"])

        sandbox.call(Supervisor.send_signal, int(signal.SIGUSR1))
        eventually(has_swapped)

    return action


def test_a_descriptor_that_has_become_a_fifo_does_not_block_the_capture(data, monkeypatch):
    os.mkfifo(fifo := data.with_name("fifo"))
    before(monkeypatch, Supervisor.keep_file, swap(fifo))
    with Engine.start(Swapper, (str(data), str(fifo))) as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "not_capturable")
        assert f"holds the pipe {fifo} (fd " in engine.info.reason
        assert engine.call("identify")


def test_a_copy_has_the_file_of_the_dump_although_the_original_has_closed_it(data, monkeypatch):
    before(monkeypatch, Supervisor.kept_file, swap("/dev/full"))
    with Engine.start(Swapper, (str(data), "/dev/full")) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        assert engine.call("run", "os.pread(self.fd, 99, 0)") == b"content"


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    """The kernel refuses reads of this regular file, and the mount hides that it is in /proc."""
    (path := tmp_path / "capability").touch()
    subprocess.run(["mount", "--bind", f"/proc/{os.getpid()}/clear_refs", path], check=True)
    try:
        with Engine.start(Holder, (f"os.open({str(path)!r}, os.O_RDONLY)",)) as engine:
            check_refusal(engine, path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.skipif(not shutil.which("bindfs"), reason="needs bindfs")
def test_a_file_whose_mount_has_died_is_named(data, monkeypatch, tmp_path_factory):
    mount = tmp_path_factory.mktemp("mount")
    path = mount / data.name
    with subprocess.Popen(["bindfs", "-f", "-oattr_timeout=0", data.parent, mount]) as server:
        try:
            eventually(path.exists)
            before(monkeypatch, Supervisor.read_processes, lambda _: (server.kill(), server.wait()))
            with Engine.start(Holder, (f"open({str(path)!r})",)) as engine:
                check_refusal(engine, path)
        finally:
            server.kill()
            subprocess.run(["umount", "--lazy", mount], check=True)


def check_refusal(engine, path):
    assert (engine.info.origin, engine.info.cause) == ("cold", "not_capturable")
    pid, hooks = engine.call("run", "os.getpid(), self.hooks")
    assert hooks == ["before", "after"]  # so this is the original
    assert f"process {pid} (" in engine.info.reason
    assert f"holds {path} (fd " in engine.info.reason
    assert "close it in before_snapshot()" in engine.info.reason


def test_an_engine_that_dies_after_the_dump_is_reported_with_its_signal(data, monkeypatch):
    def end(sandbox):
        with suppress(EngineDied):  # the supervisor may end before it has replied
            sandbox.call(Supervisor.send_signal, int(signal.SIGTERM))
        sandbox.wait()
        eventually(lambda: not sandbox.host_pids())

    before(monkeypatch, Supervisor.kept_file, end)
    with Engine.start(Holder, (f"open({str(data)!r})",)) as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "engine_died")
        assert "main process had ended with signal 15" in engine.info.reason


class PartlyMapped(Plain):
    """Maps pieces of a file. It does without Python's mmap, which keeps the file open."""

    def __init__(self, path, keeps_it_open):
        self.fd = os.open(path, os.O_RDONLY)
        map_file = ctypes.CDLL(None).mmap
        map_file.restype = ctypes.c_void_p
        self.pieces = [
            map_file(None, 4096, mmap.PROT_READ, flags, self.fd, ctypes.c_long(offset))
            for flags, offset in zip(cycle([mmap.MAP_SHARED, mmap.MAP_PRIVATE]), PIECES)
        ]
        if not keeps_it_open:
            os.close(self.fd)

    def mapped(self):
        return [ctypes.string_at(address, 8) for address in self.pieces]

    def read(self):
        return os.pread(self.fd, 8, 0)


@pytest.mark.parametrize("keeps_it_open", [False, True])
def test_of_a_closed_file_only_the_mapped_parts_are_stored(tmp_path, monkeypatch, keeps_it_open):
    monkeypatch.setattr(mapped_parts, "SMALLEST_SAVING", 1 << 20)
    (path := tmp_path / "model").write_bytes(content := os.urandom(PIECES[-1] + 100))
    args = str(path), keeps_it_open
    Engine.start(PartlyMapped, args=args).close()
    with Engine.start(PartlyMapped, args=args, mode="require") as engine:
        assert engine.call("mapped") == [content[at : at + 8] for at in PIECES]
        assert not keeps_it_open or engine.call("read") == content[:8]
    (manifest,) = Repository(os.environ["RAY_CKPT_STORE"]).manifests()
    # The first two pieces are close enough to share a part. The last is among the small files.
    stored = len(content) if keeps_it_open else PIECES[1] + 4096 - (4 << 20)
    assert stored in [blob.size for blob in manifest.blobs if blob.kind == "files"]
