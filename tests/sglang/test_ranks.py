"""Tensor parallelism on two CPU ranks, captured by a build job."""

import os
import shutil

import pytest

from tests.sglang import servers
from tests.sglang.hub import cached
from tests.sglang.servers import ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def complete(server, **sampling):
    answer = server.client().completions.create(
        model="gpt2", prompt="One, two, three, four,", **sampling
    )
    return answer.choices[0].text


def test_two_ranks_restore_and_sample_in_step(installed, launch, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    env = servers.node(tmp_path, SGLANG_CPU_OMP_THREADS_BIND=f"{cores[0]}|{cores[-1]}")
    model = ["--model-path", str(cached("openai-community/gpt2")), "--served-model-name", "gpt2"]
    flags = [*model, *ON_CPU, "--chat-template", "chatml"]

    built = servers.run([*flags, "--tp-size", "2", "--snapshot-mode", "create"], env)
    assert built.returncode == 0, built.stderr[-3000:]
    assert "origin=captured" in built.stderr and "is in the store" in built.stderr
    assert "fired up" not in built.stderr

    server = launch([*flags, "--tp=2", "--snapshot-mode=require", "--random-seed=3"], env).ready()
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
