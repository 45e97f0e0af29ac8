"""SGLang's flags, read from the description of its real parser."""

import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server import grammar
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import plan, refusals
from tests.sglang.servers import BIN

pytestmark = pytest.mark.slow


@pytest.fixture
def make(grammar_file, monkeypatch):
    known = msgspec.json.decode(grammar_file.read_bytes(), type=grammar.Grammar)
    monkeypatch.setattr(grammar.Installation, "grammar", lambda *_: known)
    monkeypatch.setattr(grammar.Installation, "version", lambda _: "1.0.1")
    return lambda *argv: plan.make(
        ServerSpec.parse("sglang", ["--model-path=/m", *argv], FrontEnd.LAUNCHER), print, roots={}
    )


@pytest.mark.long
def test_every_flag_is_read_as_sglang_reads_it(grammar_file, tmp_path):
    script = Path(__file__).with_name("compare_parsers.py")
    output = subprocess.check_output([BIN / "python", "-P", script, grammar_file, tmp_path])
    result = json.loads(output.splitlines()[-1])
    assert result["differences"] == []
    assert result["count"] > 5000


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--tp-size 2 --device cpu", "--device=cpu --tensor-parallel-size=2"),
        ("--context-length 32k", "--context-len 32000"),
        ("--max-total-tokens 25.6k", "--max-total-tokens 25600"),
        ("--mem-fraction-static .8", "--mem-fraction-static 0.80"),
        ("--dtype half --dtype bfloat16", "--dtype bfloat16"),
        ("--dtype auto --tp 1 --model-type llm", ""),
        ('--json-model-override-args {"a":1.0}', '--json-model-override-args {"a":1.00}'),
        ("--max-loaded-loras 3", "--max-host-loras 3"),
        ("--host :: --port 1 --api-key a --admin-api-key b --random-seed 1", ""),
    ],
)
def test_the_same_meaning_is_the_same_snapshot(make, one, other):
    assert make(*one.split()).identity == make(*other.split()).identity


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--context-length 32k", "--context-length 32Ki"),
        ("--served-model-name a", "--served-model-name b"),
        ("--cuda-graph-bs-decode 1 2", "--cuda-graph-bs-decode 12"),
        ("--radix-eviction-policy lru", ""),
        ("--enable-metrics", ""),
    ],
)
def test_another_meaning_is_another_snapshot(make, one, other):
    assert make(*one.split()).identity != make(*other.split()).identity


@pytest.mark.parametrize("flag", ["--model-path=model", "--lora-paths=a=model", "--model=./absent"])
def test_a_relative_path_means_another_file_in_another_folder(make, tmp_path, monkeypatch, flag):
    identities = []
    for name in ("a", "b"):
        (tmp_path / name / "model").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        identities.append(make(flag).identity)
    assert identities[0] != identities[1]


def test_secrets_stay_out_of_what_the_engine_starts_with(make, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET-1")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "SECRET-2")
    (config := tmp_path / "c.yaml").write_text("api-key: SECRET-3\nssl-keyfile-password: SECRET-4")
    tls = [f"--ssl-keyfile={config}", f"--ssl-certfile={config}"]
    chosen = make("--config", str(config), "--api-k", "SECRET-5", *tls)
    started_with = (chosen.launch, chosen.flags, chosen.identity, chosen.shown_flags)
    assert "SECRET-" not in repr(started_with)
    assert (chosen.fields["api_key"], chosen.fields["admin_api_key"]) == ("SECRET-5", "SECRET-2")
    assert chosen.withheld["HF_TOKEN"] == "SECRET-1"


def test_json_in_a_flag_counts_without_being_shown(make):
    one, other = (make(f'--model-loader-extra-config={{"key": "SECRET-{n}"}}') for n in "12")
    assert one.identity != other.identity
    assert "SECRET-" not in repr(one.identity)


def test_an_error_does_not_repeat_a_secret(make):
    with pytest.raises(WrongFlags, match="--apikey") as error:
        make("--apikey", "SECRET", "--api_key=SECRET")
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ("--nnodes 2", "--nnodes"),
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size"),
        ("--dp-size=2", "--dp-size"),
        ("--tokenizer-worker-num 4", "--tokenizer-worker-num"),
        ("--disaggregation-mode decode", "--disaggregation-mode"),
        ("--enable-memory-saver", "--enable-memory-saver"),
        ("--weight-cache-mode client", "--weight-cache-mode"),
        ("--log-requests-target stdout /logs", "--log-requests-target"),
        ("--mm-feature-transport cuda_ipc", "--mm-feature-transport cuda_ipc"),
        ("--device xpu", "--device xpu"),
        ("--device cuda --tp-size 2", "--tp-size 2 .* --snapshot-multi-gpu"),
        *(
            (f"--device cuda --tp-size 2 --snapshot-multi-gpu {flag}", f"{flag} shares GPU memory")
            for flag in ("--enable-symm-mem", "--enable-nccl-nvls", "--enable-mscclpp")
        ),
        ("--model-path s3://bucket/model", "s3://"),
        ("--model-type diffusion", "--model-type diffusion"),
    ],
)
def test_what_a_snapshot_cannot_honour_is_named(make, argv, named):
    with pytest.raises(Declined, match=named):
        make(*argv.split())


def test_so_is_a_variable(make, monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(Declined, match="SGLANG_RUST_SERVER"):
        make()


def test_refused_fields_exist(grammar_file):
    known = msgspec.json.decode(grammar_file.read_bytes(), type=grammar.Grammar)
    fields = {flag.dest for flag in known.flags.values()}
    before_1_0 = {"smg_grpc_mode", "keep_mm_feature_on_device"}
    refused = [*refusals._FIELDS.values(), *refusals._BETWEEN_RANKS.values()]
    assert set(" ".join(refused).split()) - fields == before_1_0


def test_several_gpus_can_be_opted_into(make):
    chosen = make("--device=cuda", "--tp=2", "--snapshot-multi-gpu")
    assert "--disable-custom-all-reduce" in chosen.flags and chosen.ranks == 2
    assert "--enforce-disable-flashinfer-allreduce-fusion" in chosen.flags
    assert chosen.launch.env["NCCL_P2P_DISABLE"] == "1" and "NCCL_P2P_DISABLE" not in os.environ


def test_a_trace_collector_on_this_host_stays_within_reach(make):
    assert make().launch.host_ports == []
    assert make("--enable-trace").launch.host_ports == [4317]
    assert make("--enable-trace", "--otlp-traces-endpoint=otel:4317").launch.host_ports == []
