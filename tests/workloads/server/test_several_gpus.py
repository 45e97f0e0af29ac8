"""Which way a server on several GPUs takes: for snapshots, as it is, or as the plain server."""

import os
import shlex

import pytest

from ray_ckpt.errors import NotCapturable
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.gpu import nccl_settings, proof
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.workloads.server import several_gpus
from ray_ckpt.workloads.server.backend import Backend
from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import flags as sglang_flags
from sglang_ext.workload import SGLangServer
from tests.support.manual import text_of
from vllm_ext import flags as vllm_flags
from vllm_ext.workload import VLLMServer

TWO_RANKS = [("sglang", "--tp-size 2"), ("vllm", "-tp 2")]


class Said(Progress):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)


@pytest.fixture
def said():
    return Said()


@pytest.fixture
def server(monkeypatch, said):
    monkeypatch.setattr(Backend, "version", lambda _: "1.0.1")
    monkeypatch.setattr(several_gpus, "are_visible", lambda env: True)

    def server(kind, line):
        spec = ServerSpec.parse(kind, ["/m", *shlex.split(line)], FrontEnd.LAUNCHER)
        made = {"sglang": SGLangServer, "vllm": VLLMServer}[kind](spec, said, {})
        made.sockets = []
        return made

    return server


def engine_of(server):
    """The flags and the environment that the engine would start with."""
    return server._plan.flags, server.launch().env


@pytest.mark.parametrize(("kind", "line"), TWO_RANKS)
def test_without_a_proof_it_runs_as_it_is(server, kind, line):
    ranks = server(kind, line)
    with pytest.raises(NotCapturable, match="`ray-ckpt doctor --gpus 2`"):
        ranks.identity()
    assert ranks.shares_gpu_memory and not ranks.is_slowed_for_snapshots
    flags, env = engine_of(ranks)
    one_rank = server(kind, "")
    assert ([it for it in flags if it not in line.split()], env) == engine_of(one_rank)
    assert not one_rank.shares_gpu_memory


@pytest.mark.parametrize(("kind", "line"), TWO_RANKS)
def test_a_capture_under_the_flag_is_a_proof(server, said, kind, line):
    opted_in = server(kind, f"{line} --snapshot-multi-gpu")
    flags, env = engine_of(opted_in)
    assert "--disable-custom-all-reduce" in flags
    assert env.items() >= nccl_settings.FOR_SNAPSHOTS.items()
    assert not env.keys() & {"NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"}
    assert opted_in.is_slowed_for_snapshots and not opted_in.shares_gpu_memory

    opted_in.activate(None, CheckpointInfo(origin="cold"))
    assert not said.lines and not proof.has_passed(os.environ, 2)
    opted_in.activate(None, CheckpointInfo(origin="captured"))
    (logged,) = said.lines
    assert "multicast" in logged and "NCCL_NVLS_ENABLE=0" in logged
    later = server(kind, line)
    assert (later.identity(), engine_of(later)) == (opted_in.identity(), (flags, env))


def test_ranks_that_never_talk_prove_nothing(server):
    server("sglang", "--dp 2 --snapshot-multi-gpu").activate(
        None, CheckpointInfo(origin="captured")
    )
    assert not proof.has_passed(os.environ, 2)


@pytest.mark.parametrize(("kind", "line"), TWO_RANKS)
def test_giving_up_snapshots_undoes_every_change(server, kind, line):
    slowed = server(kind, f"{line} --snapshot-multi-gpu")
    slowed.run_at_full_speed()
    assert engine_of(slowed) == engine_of(server(kind, line))
    assert slowed.shares_gpu_memory and not slowed.is_slowed_for_snapshots


@pytest.mark.parametrize(
    ("kind", "line", "named"),
    [
        ("sglang", "--enable-symm-mem", "--enable-symm-mem"),
        ("sglang", "--enable-nccl-nvls", "--enable-nccl-nvls"),
        ("sglang", "--enable-mscclpp", "--enable-mscclpp"),
        ("sglang", "--ep-size 2 --moe-a2a-backend deepep", "--moe-a2a-backend"),
        ("sglang", "--ep-size 2 --moe-a2a-backend none", None),
        ("vllm", "--all2all-backend deepep_low_latency", "--all2all-backend"),
        ("vllm", "--enable-expert-parallel --all2all-backend allgather_reducescatter", None),
        ("vllm", "--no-disable-custom-all-reduce", "--no-disable-custom-all-reduce"),
        ("vllm", "-cc.pass_config.fuse_allreduce_rms True", "fuse_allreduce_rms"),
        ("vllm", """-cc '{"pass_config": {"fuse_gemm_comms": true}}'""", "fuse_gemm_comms"),
        ("vllm", """-cc '{"pass_config": {"fuse_allreduce_rms": false}, "mode": 1}'""", None),
    ],
)
def test_a_flag_that_asks_for_shared_memory_is_obeyed(server, kind, line, named):
    ranks = server(kind, f"--tensor-parallel-size 2 {line} --snapshot-multi-gpu")
    assert ranks.shares_gpu_memory == bool(named)
    assert ("--disable-custom-all-reduce" in engine_of(ranks)[0]) == (not named)
    if named:
        assert str(ranks.why_no_snapshot).startswith(f"{named} turns on")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("sglang", "NCCL_NVLS_ENABLE"),
        ("sglang", "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"),
        ("vllm", "VLLM_ALLREDUCE_USE_SYMM_MEM"),
    ],
)
def test_so_is_a_variable(server, monkeypatch, kind, name):
    line = "--tensor-parallel-size 2 --snapshot-multi-gpu"
    monkeypatch.setenv(name, "1")
    ranks = server(kind, line)
    assert name in str(ranks.why_no_snapshot) and ranks.launch().env[name] == "1"
    monkeypatch.setenv(name, "0")
    assert server(kind, line).why_no_snapshot is None


def test_ranks_on_a_cpu_need_no_proof_and_no_change(server):
    ranks = server("sglang", "--tp-size 2 --device cpu --enable-symm-mem")
    assert ranks.identity() and ranks.launch().env == server("sglang", "").launch().env


@pytest.mark.parametrize(
    ("flags", "line", "gpus"),
    [
        (sglang_flags, "", 1),
        (sglang_flags, "--tp 2 --dp 2", 4),
        (sglang_flags, "--tp 8 --dp 8 --enable-dp-attention --ep-size 8", 8),
        (sglang_flags, "--tp 4 --attn-dp-size 2", 4),
        (sglang_flags, "--tp 2 --pp-size 2 --base-gpu-id 1", 5),
        (sglang_flags, "--tp 2 --gpu-id-step 2", 3),
        (sglang_flags, "--tp 16 --nnodes 2", 8),
        (sglang_flags, "--config {config}", 4),
        (vllm_flags, "", 1),
        (vllm_flags, "-tp 2 -pp 2 -dp 2", 8),
        (vllm_flags, "-dp 4 -dpl 2", 2),
        (vllm_flags, "-tp 8 -pp 2 --nnodes 2", 8),
        (vllm_flags, "--config {config} -dp 2", 8),
    ],
)
def test_how_many_gpus_flags_need(tmp_path, flags, line, gpus):
    (config := tmp_path / "c.yaml").write_text("tensor-parallel-size: 4")
    assert flags.gpus_needed(["/m", *line.format(config=config).split()]) == gpus


# The flags that vllm-project/recipes and SGLang's cookbook give for Qwen3.5-122B-A10B on one node
# with NVIDIA GPUs, and the way that each takes after `ray-ckpt doctor --gpus N` has passed.
QWEN = "--reasoning-parser qwen3"
VLLM_GENERATED = (
    f"--trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder {QWEN} "
    "--mm-encoder-tp-mode data"
)
FUSION = "--enable-flashinfer-allreduce-fusion"
SGLANG = f"{QWEN} --tool-call-parser qwen3_coder --mamba-radix-cache-strategy extra_buffer {FUSION}"
MTP = (
    f"{SGLANG} --speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 4"
)
WORKERS = "--tokenizer-worker-num 6"
H200_FP8 = "--tp 2 --attention-backend flashinfer --mamba-ssm-dtype bfloat16"
B200 = "--attention-backend trtllm_mha --mem-fraction-static 0.8"
B300 = "--attention-backend flashinfer"
SNAPSHOTS = ("snapshots", None)
AS_IT_IS = ("as it is", FUSION)
FOR_WORKERS = ("plain", "--tokenizer-worker-num")
FOR_HTTP_SERVERS = ("plain", "--api-server-count 1")
PUBLISHED = [
    ("vllm", f"--tensor-parallel-size 4 --max-model-len 262144 {QWEN}", SNAPSHOTS),
    ("vllm", f"--tensor-parallel-size 2 --max-model-len 262144 {QWEN}", SNAPSHOTS),
    (
        "vllm",
        f"-dp 4 --enable-expert-parallel --language-model-only {QWEN} --enable-prefix-caching",
        FOR_HTTP_SERVERS,
    ),
    (
        "vllm",
        "--tensor-parallel-size 2 --speculative-config "
        f"""'{{"method": "mtp", "num_speculative_tokens": 1}}' {QWEN}""",
        SNAPSHOTS,
    ),
    ("vllm", f"{VLLM_GENERATED} --tensor-parallel-size 8", SNAPSHOTS),
    ("vllm", f"{VLLM_GENERATED} --enable-expert-parallel --tensor-parallel-size 8", SNAPSHOTS),
    ("vllm", f"{VLLM_GENERATED} --enable-expert-parallel --data-parallel-size 8", FOR_HTTP_SERVERS),
    # H100, H200, B200 and B300, each in BF16 and FP8, each without and with MTP.
    ("sglang", f"--tp 4 {SGLANG} --mem-fraction-static 0.88", AS_IT_IS),
    ("sglang", f"--tp 4 {MTP} --mem-fraction-static 0.88", AS_IT_IS),
    *(
        ("sglang", f"{line} --enable-symm-mem", ("as it is", "--enable-symm-mem"))
        for line in (f"--tp 2 {SGLANG} --mem-fraction-static 0.8", f"--tp 4 {MTP}")
    ),
    ("sglang", f"--tp 4 {SGLANG} {WORKERS}", FOR_WORKERS),
    ("sglang", f"--tp 4 {MTP}", AS_IT_IS),
    ("sglang", f"{H200_FP8} {SGLANG} {WORKERS}", FOR_WORKERS),
    (
        "sglang",
        f"{H200_FP8} {MTP} --max-running-requests 128 --chunked-prefill-size 16384 {WORKERS}",
        FOR_WORKERS,
    ),
    ("sglang", f"--tp 2 {SGLANG} {B200} {WORKERS}", FOR_WORKERS),
    ("sglang", f"--tp 2 {MTP} {B200}", AS_IT_IS),
    ("sglang", f"{SGLANG} {B200} {WORKERS}", FOR_WORKERS),
    ("sglang", f"{MTP} {B200}", SNAPSHOTS),
    ("sglang", f"--tp 2 {SGLANG} {B300} {WORKERS}", FOR_WORKERS),
    ("sglang", f"--tp 2 {MTP} {B300}", AS_IT_IS),
    ("sglang", f"{SGLANG} {B300} {WORKERS} --mem-fraction-static 0.8", FOR_WORKERS),
    ("sglang", f"{MTP} {B300} --mem-fraction-static 0.8", SNAPSHOTS),
]


@pytest.mark.parametrize(("kind", "line", "expected"), PUBLISHED)
def test_published_commands_are_accepted_or_the_manual_says_why(server, kind, line, expected):
    for ranks in (2, 4, 8):
        proof.remember_pass(os.environ, ranks)
    try:
        reason = server(kind, line).why_no_snapshot
        way = "as it is" if reason else "snapshots"
    except Declined as declined:
        reason = declined
        way = "plain"
    expected_way, named = expected
    assert way == expected_way
    if named:
        assert named in str(reason) and f"`{named}`" in text_of(f"docs/{kind}.md")
