"""Server commands that hold GPU memory."""

import os
import re
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ray_ckpt import Engine
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.store.repository import Repository
from ray_ckpt.workloads.server.control import Launcher
from tests.gpu.programs import Buffers
from tests.gpu.test_suspend import cli
from tests.support.ports import free_port
from tests.workloads.command.launches import Launch, compile_server

BESIDE = ["--listen=127.0.0.1:0", "--mode=require"]
IN_PYTHON = """
import socket, sys
from tests.gpu.programs import Buffers
buffers, listener = Buffers(), socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with listener.accept()[0] as client:
        client.send(buffers.digest().encode())
"""


def facts():
    (manifest,) = Repository(os.environ["RAY_CKPT_STORE"], {}).manifests()
    return manifest.facts


def compiled(folder, monkeypatch):
    """The arguments that launch server.c, with its number in GPU memory."""
    runtime = Path(os.environ["TEST_CUDA_RUNTIME"])
    link = [f"-L{runtime.parent}", f"-l:{runtime.name}", f"-Wl,-rpath,{runtime.parent}"]
    link += [f"-L{path}" for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    program = compile_server(folder / "server", "-DCUDA", *link, "-l:libcuda.so.1")
    (folder / "data.txt").write_text("one")
    monkeypatch.chdir(folder)
    port = free_port()
    return ["--port", port, "--", program, "127.0.0.1", port]


def test_a_compiled_server_gets_the_transfer_engine(gpu, tmp_path, monkeypatch):
    words = compiled(tmp_path, monkeypatch)
    with Launch(*words) as first:
        assert first.origin == "captured"
        with Launch(*BESIDE, *words) as copy:
            assert copy.line() == first.line()
            assert gpu.used >= 2 * (4 << 20)
    assert (facts()["gpu_processes"], facts()["gpu_bytes"]) == (1, 4 << 20)
    gpu.wait_until_idle()


@pytest.mark.long
def test_python_behind_a_shell_gets_the_transfer_engine(gpu):
    port = free_port()
    words = ["--port", port, "--", "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", IN_PYTHON]
    with Launch(*words, port) as first, Launch(*BESIDE, *words, port) as copy:
        assert copy.line() == first.line()
    assert facts()["gpu_bytes"] == 20 << 20
    gpu.wait_until_idle()


@pytest.mark.long
def test_a_compiled_server_moves_to_a_host_whose_driver_rejects_pairs(
    simulated, tmp_path, monkeypatch
):
    words = compiled(tmp_path, monkeypatch)
    with Launch(*words) as first:
        line = first.line()
    simulated.equip(gpus=(2,))
    with simulated.behaving("no-pairs"), Launch(*BESIDE, *words) as copy:
        assert copy.line() == line


@pytest.mark.long
def test_a_compiled_server_moves_to_another_gpu(simulated, tmp_path, monkeypatch):
    words = compiled(tmp_path, monkeypatch)
    simulated.equip(gpus=(1, 2))
    with Launch(*words, env={**os.environ, "CUDA_VISIBLE_DEVICES": "0"}) as first:
        line = first.line()
    with Launch(*BESIDE, *words, env={**os.environ, "CUDA_VISIBLE_DEVICES": "1"}) as copy:
        assert copy.line() == line
        held = Devices(os.environ).free()
        assert held[1] < held[0]


def test_a_compiled_server_goes_on_if_the_driver_refuses(simulated, tmp_path, monkeypatch):
    with simulated.behaving("refuse"), Launch(*compiled(tmp_path, monkeypatch)) as launch:
        assert (launch.origin, launch.line()[1]) == ("cold", "one")
        assert "The driver cannot checkpoint process" in launch.log


def test_a_compiled_server_sleeps_at_both_depths(gpu, tmp_path, monkeypatch):
    with Launch("--listen=127.0.0.1:0", *compiled(tmp_path, monkeypatch)) as launch:
        line, pid = launch.line(), launch.process.pid
        for flags in (["--keep-context"], []):
            assert "it gave back" in cli("suspend", pid, *flags)
            if not flags:
                gpu.wait_until_idle()
            cli("resume", pid)
            assert launch.line() == line
        with closing(Launcher.find(pid)) as launcher:  # as the gateway makes room, bit by bit
            for keeps, resident in ((4 << 20, 4 << 20), (2 << 20, 0)):
                launcher.sleep(SleepPlan(keeps=keeps), 30)
                assert launcher.sizes().resident == resident
            launcher.wake()
        assert (launch.origin, launch.line()) == ("captured", line)


def test_inspect_says_what_the_driver_has_saved_and_why(gpu):
    with Engine.start(Buffers, args=([4 << 20, 1 << 20, 1 << 19],)) as engine:
        assert engine.info.origin == "captured"
    (manifest,) = Repository(os.environ["RAY_CKPT_STORE"], {}).manifests()
    shown = cli("inspect", manifest.key)
    assert re.search(
        r"saved by the driver.*\n +small allocations +1\.5 MiB\n +the CUDA context", shown
    )
