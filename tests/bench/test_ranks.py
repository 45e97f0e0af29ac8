"""`ray-ckpt doctor --gpus N` and `ray-ckpt bench --gpus N`, on the simulated driver."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ray_ckpt.bench import report
from ray_ckpt.gpu import proof
from tests.cli.test_doctor import doctor
from tests.gpu.test_suspend import cli
from tests.support.cuda import EIGHT_GPUS
from tests.support.manual import blocks, commands, opening_example
from tests.support.waiting import eventually


def processes_on(simulated):
    """The other processes that have this simulated machine in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"SIMULATED_GPUS={simulated.folder}\0".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


@pytest.mark.long
def test_the_doctor_restores_two_ranks_and_the_node_remembers_it(simulated):
    simulated.equip(gpus=(1, 2, 3))
    ((_program, _doctor, *flags),) = commands(opening_example("docs/several-gpus.md"))
    status, found = doctor(*flags)
    assert (status, found["several ranks"]["state"]) == (0, "ok"), found
    assert "NCCL 2.30.7" in found["several ranks"]["detail"]
    assert found["NCCL"]["detail"] == simulated.nccl
    assert proof.has_passed({**os.environ, "CUDA_VISIBLE_DEVICES": "2,1"}, 2)
    assert not proof.has_passed(os.environ, 3)
    assert (simulated.steps_too_early, simulated.faults) == (0, 0)


def test_ranks_are_never_put_on_one_gpu(simulated):
    status, found = doctor("--gpus", "2", RAY_CKPT_CRIU="/no/criu")
    assert (status, found["GPU count"]["state"]) == (1, "failed")
    assert "2 ranks need 2 GPUs, and this process sees 1" in found["GPU count"]["detail"]
    assert found["several ranks"]["state"] == "skipped"
    assert "2 ranks need 2 GPUs" in cli("bench", "--gpus", 2, status=1)
    assert simulated.events == []


def bench(*flags, folder, status=0, **env):
    flags = ["--gb", 0.02, "--runs", 1, "--folder", folder, *flags]
    return cli("bench", *flags, status=status, **env)


def test_gpus_that_are_in_use_do_not_undo_a_pass(simulated, tmp_path):
    simulated.equip(gpus=(1, 2))
    proof.remember_pass(os.environ, 2)
    with simulated.occupied(3 << 30, gpu=2):
        assert "MiB free" in bench("--gpus", 2, folder=tmp_path, status=1)
    assert proof.has_passed(os.environ, 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flag", "said"),
    [("wrong-sums", "wrong sums"), ("refuse", "not captured"), ("resume-hangs", "within 20 s")],
)
def test_a_node_that_fails_or_hangs_loses_its_pass_and_nothing_is_left(simulated, flag, said):
    simulated.equip(gpus=(1, 2))
    proof.remember_pass(os.environ, 2)
    before = set(Path("/dev/shm").glob("ray-ckpt-bench-*"))
    with simulated.behaving(flag):
        status, found = doctor("--gpus", "2", "--timeout", "20" if "hangs" in flag else "180")
        assert (status, found["several ranks"]["state"]) == (1, "failed")
        assert said in found["several ranks"]["detail"]
        eventually(lambda: not processes_on(simulated))
    assert not proof.has_passed(os.environ, 2)
    assert set(Path("/dev/shm").glob("ray-ckpt-bench-*")) <= before


@pytest.mark.long
def test_an_nccl_that_cannot_suspend_fails(simulated, tmp_path):
    simulated.equip(gpus=(1, 2))
    said = bench("--gpus", 2, folder=tmp_path, status=1, VLLM_NCCL_SO_PATH=simulated.old_nccl)
    assert "not captured" in said and "2.27.5" in said


@pytest.mark.long
def test_the_doctor_tries_each_kind_of_link(simulated):
    simulated.equip(gpus=(1, 2, 3), links="bridges")
    status, found = doctor("--gpus", "2")
    assert status == 0, found
    assert "GPUs 0,1 restored" in found["several ranks"]["detail"]
    assert "GPUs 0,2 restored" in found["several ranks"]["detail"]
    assert proof.has_passed({**os.environ, "CUDA_VISIBLE_DEVICES": "1,2"}, 2)


@pytest.mark.long
def test_bench_reports_eight_ranks_and_nothing_private(simulated, tmp_path, capsys):
    simulated.equip(gpus=EIGHT_GPUS)
    text = bench("--gpus", 8, "--json", folder=tmp_path)
    results, _ = json.JSONDecoder().raw_decode(text)
    assert {"restore", "sleep", "wake"} < results["seconds"].keys()
    assert len(set(results["bus_bandwidth"].values())) == 3
    assert proof.has_passed(os.environ, 8)
    assert not list(tmp_path.glob("ray-ckpt-bench-*"))
    report.show_ranks(results)
    shown = capsys.readouterr().out
    for fact in ("NVIDIA driver: 580.1.2", "NCCL: 2.30.7", "Simulated GPU", "GPU links: NVLink"):
        assert fact in shown
    for private in (socket.gethostname(), "GPU-0", str(tmp_path), sys.prefix, simulated.nccl):
        assert private not in shown + json.dumps(results)


@pytest.mark.long
def test_the_manuals_class_with_torch_distributed_is_restored(folder):
    (example,) = blocks("docs/several-gpus.md", "python")
    (folder / "sharded.py").write_text(example)
    command = [sys.executable, "sharded.py"]
    first, second = (subprocess.check_output(command, text=True).splitlines()[-1] for _ in range(2))
    assert first.startswith("captured [")
    assert second == first.replace("captured", "restored")
