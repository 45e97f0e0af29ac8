"""Suspend and resume in place: an Engine, and any CUDA program by its PID."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from ray_ckpt import Engine
from ray_ckpt.bench import bare
from ray_ckpt.errors import NoRoom
from ray_ckpt.gpu import devices, ready_loader
from ray_ckpt.gpu.staging import run_environment
from tests.gpu.programs import MIB, Checked, Hog, Sharing
from tests.support.manual import commands, opening_example

RAY_CKPT = [sys.executable, "-m", "ray_ckpt.cli"]
COUNTER = Path(__file__).parents[2] / "examples/udp_counter.py"


def cli(*words, status=0, **env):
    command = [*RAY_CKPT, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=90)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


@contextmanager
def counter():
    command = [*RAY_CKPT, "run", "--", sys.executable, COUNTER, "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as server,
        socket.socket(type=socket.SOCK_DGRAM) as client,
    ):
        try:
            client.settimeout(30)
            client.connect(("127.0.0.1", int(server.stdout.readline().split()[-1])))
            yield server.pid, client
        finally:
            server.kill()


def count(client):
    client.send(b"+")
    return int(client.recv(64))


@pytest.mark.parametrize("mode", ["auto", "restore", "off"])
def test_a_cold_engine_suspends_through_the_transfer_engine_as_a_captured_one_does(gpu, mode):
    with Engine.start(Checked, mode=mode) as engine:
        assert (engine.info.origin == "cold") == (mode != "auto")
        digest = engine.call("digest")
        engine.suspend()
        blobs = engine._sleeper._saved._save.blobs
        assert sum(len(blob.stored_sizes()) * blob.chunk_size for blob in blobs) >= 14 * MIB
        engine.resume()
        assert engine.call("digest") == digest


def test_a_cold_engine_that_uses_cuda_ipc_starts_without_the_allocator(gpu):
    with Engine.start(Sharing, args=(4 * MIB,), mode="off") as engine:
        assert engine.call("digest")


@pytest.mark.parametrize("mode", ["auto", "off"], ids=["transfer-engine", "driver-alone"])
def test_an_engine_gives_the_gpu_back_and_loses_nothing_without_room(gpu, mode, monkeypatch):
    if mode == "off":
        monkeypatch.setattr(devices, "preload", lambda env: [])
    with Engine.start(Checked, mode=mode) as engine:
        engine.call("scribble")  # the snapshot does not hold this
        digest = engine.call("digest")
        engine.suspend()
        gpu.wait_until_idle()
        with Engine.start(Hog, args=(16 * MIB,), mode="off"), pytest.raises(NoRoom):
            engine.resume()
        engine.resume()
        assert engine.call("digest") == digest
        engine.suspend()
    gpu.wait_until_idle()


def test_a_kept_context_stays_on_the_gpu_without_the_memory(gpu, monkeypatch):
    # A ready loader would add a context of its own, at a moment that nobody waits for.
    monkeypatch.setattr(ready_loader, "_update", lambda env: None)
    with Engine.start(Checked, mode="off") as engine:
        digest, awake = engine.call("digest"), gpu.used
        engine.suspend(keep_context=True)
        assert 6 * MIB <= gpu.used <= awake - 20 * MIB
        engine.resume()
        assert engine.call("digest") == digest
        engine.suspend(keep_context=True)
        engine.suspend()
        gpu.wait_until_idle()
        engine.resume()
        assert engine.call("digest") == digest


def test_a_counter_on_the_gpu_survives(gpu, tmp_path):
    with counter() as (pid, client):
        suspend, resume = commands(opening_example("docs/gpu.md").replace("$PID", str(pid)))
        assert count(client) == 101
        assert "Suspended process" in cli(*suspend[1:])
        gpu.wait_until_idle()
        client.send(b"+")  # it waits
        assert "Nothing to do" in cli("suspend", pid)
        with Engine.start(Hog, args=(4 * MIB,), mode="off"):
            assert "Free some GPU memory" in cli("resume", pid, status=1)
            elsewhere = str(tmp_path / "without-our-note")
            assert "Free some" in cli("resume", pid, status=1, RAY_CKPT_CACHE_DIR=elsewhere)
        assert "Resumed process" in cli(*resume[1:])
        assert (int(client.recv(64)), count(client)) == (102, 103)


def test_a_program_that_cannot_be_suspended_goes_on(simulated):
    with counter() as (pid, client):
        with simulated.behaving("busy"):
            assert "within 0.1 s" in cli("suspend", pid, "--timeout", 0.1, status=1)
        with simulated.behaving("refuse"):
            assert "Managed memory" in cli("suspend", pid, status=1)
        os.kill(pid, signal.SIGSTOP)
        assert "SIGCONT" in cli("suspend", pid, status=1)
        os.kill(pid, signal.SIGCONT)
        assert count(client) == 101


def test_ram_is_checked_where_nvml_tells_no_processes_apart(simulated):
    script = (
        "import sys; from ray_ckpt.gpu import any_program, nvml, sleep_plan; "
        "nvml.Nvml.used_by = lambda *_: 0; any_program.ram_headroom = lambda: 1; "
        "any_program.Program(int(sys.argv[1])).sleep(sleep_plan.ASLEEP, 5)"
    )
    with counter() as (pid, client):
        done = subprocess.run([sys.executable, "-c", script, str(pid)], capture_output=True)
        assert b"NoRoom: Suspending process" in done.stderr
        assert count(client) == 101


def test_wrong_pids_are_named(simulated):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert f"does not know process {other.pid} (cat)" in cli("suspend", other.pid, status=1)
    assert f"no process {other.pid}" in cli("resume", other.pid, status=2)


def test_run_passes_arguments_and_status_through():
    script = "import sys; print(sys.argv[1:]); sys.exit(7)"
    assert "['--help', 'a b']" in cli(
        "run", sys.executable, "-c", script, "--help", "a b", status=7
    )
    assert "Cannot run 'no such program'" in cli("run", "--", "no such program", status=127)


def test_run_gives_the_staging_buffer_huge_pages_and_uses_it_again(simulated):
    def staging(pid):
        """The address of the one large mapping that asks for huge pages."""
        found, start = [], None
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            if "-" in line.split()[0]:
                start, end = (int(word, 16) for word in line.split()[0].split("-"))
            elif line.startswith("VmFlags") and " hg" in line and end - start > 40 * MIB:
                found.append(start)
        (address,) = found
        return address

    env = run_environment(os.environ)
    with bare.started("tests.gpu.programs:Unseen", 40 * MIB, [], env) as tree:
        pid = tree.main.pid
        cli("suspend", pid)
        first = staging(pid)
        cli("resume", pid)
        assert staging(pid) == first
        bare.call(tree, "scribble")
        digest = bare.call(tree, "digest")
        cli("suspend", pid)
        assert staging(pid) == first
        cli("resume", pid)
        assert bare.call(tree, "digest") == digest
