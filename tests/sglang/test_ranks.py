"""Tensor parallelism on two CPU ranks, captured by a build job."""

import os
import shutil
import subprocess

import pytest

from sglang_ext import plugin
from tests.sglang import servers
from tests.sglang.servers import BIN, ON_CPU
from tests.support.hub import cached
from tests.support.servers import node

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]


# SGLang's own code, told that it is on CUDA. No GPU is needed until it would share memory.
AS_ON_GPUS = """
from types import SimpleNamespace
import sglang.srt.managers.scheduler, torch.distributed._symmetric_memory as shared
from sglang.srt.distributed.device_communicators import symm_workspace, triton_symm_mem_ag
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang_ext.inside import barrier, symmetric_memory
triton_symm_mem_ag.get_platform = lambda: SimpleNamespace(is_cuda=True)
shared.rendezvous = lambda: None
symmetric_memory.turn_off()
HookRegistry.apply_hooks()
assert not triton_symm_mem_ag.MultimemAllGatherer(128, enabled=True).prebuild_pending
assert symm_workspace.is_multicast_supported(None, None) is False
barrier.prepare()
shared.rendezvous()
barrier.prepare()
"""


def test_symmetric_memory_is_turned_off_or_else_refused_before_the_driver_is_asked(installed):
    done = subprocess.run([BIN / "python", "-Pc", AS_ON_GPUS], capture_output=True, text=True)
    assert "NotCapturable: <string> made symmetric GPU memory" in done.stderr.splitlines()[-1]


def complete(server, **sampling):
    answer = server.client().completions.create(
        model="gpt2", prompt="One, two, three, four,", **sampling
    )
    return answer.choices[0].text


def test_two_ranks_restore_and_sample_in_step(installed, launch, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    env = node(tmp_path, SGLANG_CPU_OMP_THREADS_BIND=f"{cores[0]}|{cores[-1]}")
    env[plugin.SEVERAL_GPUS] = "1"  # its hooks must do no harm in real ranks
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
