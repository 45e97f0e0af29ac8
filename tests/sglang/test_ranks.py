"""Real SGLang with two ranks on a CPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ray_ckpt.workloads.server.several_gpus import FOR_SNAPSHOTS
from tests.sglang import servers, tiny_experts
from tests.sglang.servers import BIN, ON_CPU
from tests.support.hub import cached
from tests.support.servers import MODEL, greedy, node
from tests.support.suspending import check_suspend_and_resume

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]


# SGLang's own code, told that it is on CUDA. No GPU is needed until it would share memory.
AS_ON_GPUS = """
from types import SimpleNamespace
import sglang.srt.managers.scheduler, torch.distributed._symmetric_memory as shared
from sglang.srt.distributed.device_communicators import symm_workspace, triton_symm_mem_ag
from sglang.srt.plugins.hook_registry import HookRegistry
from ray_ckpt.workloads.server.inside.symmetric_memory import refuse_if_used
from sglang_ext.inside import symmetric_memory
triton_symm_mem_ag.get_platform = lambda: SimpleNamespace(is_cuda=True)
shared._SymmetricMemory.rendezvous = lambda *args: None
symmetric_memory.turn_off()
HookRegistry.apply_hooks()
assert not triton_symm_mem_ag.MultimemAllGatherer(128, enabled=True).prebuild_pending
assert symm_workspace.is_multicast_supported(None, None) is False
refuse_if_used()
shared.rendezvous(None, "group")
refuse_if_used()
"""


def test_symmetric_memory_is_turned_off_or_else_refused_before_the_driver_is_asked(installed):
    done = subprocess.run([BIN / "python", "-Pc", AS_ON_GPUS], capture_output=True, text=True)
    assert "NotCapturable: <string> made symmetric GPU memory" in done.stderr.splitlines()[-1]


def node_for_two(folder, **more):
    cores = sorted(os.sched_getaffinity(0))
    return node(folder, SGLANG_CPU_OMP_THREADS_BIND=f"{cores[0]}|{cores[-1]}", **more)


def complete(server, **sampling):
    answer = server.client().completions.create(
        model="gpt2", prompt="One, two, three, four,", **sampling
    )
    return answer.choices[0].text


def test_two_ranks_restore_and_sample_in_step(installed, launch, tmp_path):
    env = node_for_two(tmp_path)
    env[FOR_SNAPSHOTS] = "1"  # its hooks must do no harm in real ranks
    model = ["--model-path", str(cached("openai-community/gpt2")), "--served-model-name", "gpt2"]
    flags = [*model, *ON_CPU, "--chat-template", "chatml", "--tp-size", "2"]

    built = servers.run([*flags, "--snapshot-mode", "create"], env)
    assert built.returncode == 0, built.stderr[-3000:]
    assert "origin=captured" in built.stderr and "is in the store" in built.stderr
    assert "fired up" not in built.stderr

    server = launch([*flags, "--snapshot-mode=require", "--random-seed=3"], env).ready()
    assert sum("sglang::scheduler" in name for name in server.family().values()) == 2
    assert complete(server, temperature=0, max_tokens=4) == " five, six,"

    # Each rank samples for itself. Were their seeds to differ, each would continue another text,
    # and the log-probabilities would not be those of the text that came back.
    body = {"text": "Once", "return_logprob": True}
    drawn = server.post("/generate", {**body, "sampling_params": {"max_new_tokens": 12}})
    scored = server.post(
        "/generate",
        {
            "input_ids": [7454, *drawn["output_ids"]],
            "return_logprob": True,
            "logprob_start_len": 0,
            "sampling_params": {"max_new_tokens": 1},
        },
    )
    expected = [item[0] for item in scored["meta_info"]["input_token_logprobs"][1:]]
    seen = [item[0] for item in drawn["meta_info"]["output_token_logprobs"]]
    assert seen == pytest.approx(expected, abs=0.01)
    shutil.rmtree(tmp_path / "store")


@pytest.mark.parametrize("line", ["--tp 2", "--dp 2", "--tp 2 --attn-dp-size 2"])
def test_each_kind_of_parallelism_restores_and_sleeps(installed, launch, tmp_path, line):
    env = node_for_two(tmp_path, PYTHONPATH=str(Path(__file__).parent / "dp_attention_on_cpu"))
    model = tiny_experts.write(tmp_path / "model")
    flags = ["--model-path", model, "--served-model-name", MODEL, *ON_CPU, *line.split()]
    server = launch(flags, env).ready()
    assert server.get("/server_info")[1]["snapshot"]["origin"] == "captured", server.log[-3000:]
    tokens = greedy(server.client())
    assert "".join(token for token, _ in tokens) == tiny_experts.greedy_text(model, len(tokens))
    # A cached prefix would change the last bits of the next answer.
    server.wait_for(lambda: server.get("/flush_cache")[0] == 200)
    check_suspend_and_resume(server, tokens)
    server.close()
    shutil.rmtree(tmp_path / "store")
