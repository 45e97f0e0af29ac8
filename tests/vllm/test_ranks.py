"""Real vLLM with two ranks on a CPU."""

import subprocess

import pytest

from ray_ckpt.workloads.server.several_gpus import FOR_SNAPSHOTS
from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
from tests.support import servers
from tests.support.servers import MODEL, greedy
from tests.support.suspending import check_suspend_and_resume
from tests.vllm.servers import BIN, INFO, ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]

FLAGS = ["--served-model-name", MODEL, *ON_CPU, "--kv-cache-memory-bytes=64M", "--host=127.0.0.1"]
# vLLM would want a NUMA node and cores for each rank.
SHARED_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_SIM_MULTI_NUMA": "0"}


def text(tokens):
    return [token for token, _ in tokens]


@pytest.fixture
def two_gpus(simulated, new_node):  # noqa: F811
    """The environment of a node on which the launcher finds GPUs. vLLM still uses the CPU."""
    simulated.equip(gpus=(1, 2))
    return servers.node(new_node(), **SHARED_CORES)


def check_restore_and_sleep(launch, flags, env, normal_tokens, first_flags=()):
    """Returns the log of the first launch."""
    first = launch([*flags, *first_flags], env).observe("none", INFO)
    assert first.info["origin"] == "captured", first.log[-3000:]
    assert text(first.tokens) == text(normal_tokens)
    restored = launch([*flags, "--snapshot-mode=require"], env)
    check_suspend_and_resume(restored, first.tokens)
    return first.log


def test_after_one_capture_under_the_flag_two_ranks_restore(tiny_model, launch, normal, two_gpus):
    flags = [tiny_model, *FLAGS, "-tp=2"]
    log = check_restore_and_sleep(launch, flags, two_gpus, normal.tokens, ["--snapshot-multi-gpu"])
    assert log.count("For snapshots of several GPUs, these are off") == 1


def test_two_pipeline_stages_restore_and_sleep(new_node, tiny_model, launch, normal):
    env = servers.node(new_node(), **SHARED_CORES)
    check_restore_and_sleep(launch, [tiny_model, *FLAGS, "-pp=2"], env, normal.tokens)


def test_so_do_two_engines_that_take_their_steps_together(new_node, tiny_model, launch, normal):
    # vLLM keeps engines in step if the model says that it has experts. Its kernel for real experts
    # does not run on every CPU.
    more = ["-dp=2", "--api-server-count=1", '--hf-overrides={"num_experts": 2}']
    env = servers.node(new_node(), **SHARED_CORES)
    check_restore_and_sleep(launch, [tiny_model, *FLAGS, *more], env, normal.tokens)


def test_without_a_proof_it_starts_cold_and_sleeps(program, tiny_model, launch, normal, two_gpus):
    flags = [tiny_model, *FLAGS, "-tp=2"]
    advice = "`ray-ckpt doctor --gpus 2`"
    for mode in ("require", "create"):
        done = servers.run(program, [*flags, "--port=0", f"--snapshot-mode={mode}"], two_gpus)
        assert done.returncode == 1 and advice in done.stderr
        assert "Starting vLLM" not in done.stderr

    server = launch(flags, two_gpus).ready()
    assert server.get(INFO)[1]["origin"] == "cold"
    tokens = greedy(server.client())
    assert text(tokens) == text(normal.tokens)
    check_suspend_and_resume(server, tokens)
    assert server.log.count(advice) == 1


FUSION_IS_OFF = """
import vllm_ext.inside.boot
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG as levels
from vllm.distributed.device_communicators import flashinfer_all_reduce as fused
assert all(it["compilation_config"]["pass_config"]["fuse_allreduce_rms"] is False
           for it in levels.values())
fused._resolve_fi_ar_backend = lambda group: ("mnnvl", True)
fused._node_count = lambda group: 1
assert fused.get_fi_ar_workspace(2, 0, 16, 128, None, None) is None
"""


def test_for_snapshots_the_fused_all_reduce_is_off(program, tmp_path):
    env = servers.node(tmp_path, **{FOR_SNAPSHOTS: "1"}, VLLM_ALLREDUCE_USE_FLASHINFER="0")
    subprocess.run([BIN / "python", "-Pc", FUSION_IS_OFF], env=env, check=True)
