"""Suspend and resume in place: an Engine, and any CUDA program by its PID."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from ray_ckpt import Engine
from ray_ckpt.errors import NoRoom
from ray_ckpt.gpu import devices, ready_loader
from tests.gpu.programs import MIB, Checked, Hog, Sharing
from tests.support.manual import commands, opening_example

RAY_CKPT = [sys.executable, "-m", "ray_ckpt.cli"]
COUNTER = Path(__file__).parents[2] / "examples/udp_counter.py"
UNDER_RUN = pytest.mark.parametrize("under_run", [False, True], ids=["plain", "run"])


def cli(*words, status=0, **env):
    command = [*RAY_CKPT, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=90)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


@contextmanager
def counter(under_run=False):
    command = [*([*RAY_CKPT, "run", "--"] if under_run else []), sys.executable, COUNTER, "0"]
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


@UNDER_RUN
def test_a_counter_on_the_gpu_survives(gpu, tmp_path, under_run):
    with counter(under_run) as (pid, client):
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


@UNDER_RUN
def test_a_program_that_cannot_be_suspended_goes_on(simulated, under_run):
    with counter(under_run) as (pid, client):
        with simulated.behaving("busy"):
            said = cli("suspend", pid, "--timeout", 0.1, status=1)
            assert "within 0.1 s" in said and "before_snapshot" not in said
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


def test_jax_is_not_given_to_the_driver_alone(simulated, tmp_path, monkeypatch):
    plugin = shutil.copy(simulated.runtime, tmp_path / "xla_cuda_plugin.so")
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(plugin))
        with counter() as (pid, client):
            assert "Start it with `ray-ckpt run" in cli("suspend", pid, status=1)
            assert count(client) == 101
