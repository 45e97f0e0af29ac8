"""vLLM's flags, read from the description of its real parser."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.grammar import Grammar, Installation
from ray_ckpt.workloads.server.spec import ServerSpec
from tests.vllm.servers import BIN
from vllm_ext import flags, plan, refusals

pytestmark = pytest.mark.slow


@pytest.fixture
def known(grammar_file):
    return msgspec.json.decode(grammar_file.read_bytes(), type=Grammar)


@pytest.fixture
def make(known, monkeypatch):
    monkeypatch.setattr(Installation, "grammar", lambda *_: known)
    monkeypatch.setattr(Installation, "version", lambda _: "0.35.0")
    return lambda line, model="/m": plan.make(
        ServerSpec.parse("vllm", [model, *line.split()], FrontEnd.LAUNCHER), print, {}
    )


@pytest.mark.long
def test_every_flag_is_read_as_vllm_reads_it(grammar_file, tmp_path):
    script = Path(__file__).with_name("compare_parsers.py")
    output = subprocess.check_output([BIN / "python", "-P", script, grammar_file, tmp_path])
    compared = json.loads(output.splitlines()[-1])
    assert (compared["differences"], compared["count"] > 2000) == ([], True)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("-tp 2 --dtype half", "--dtype=half --tensor_parallel_size=2", True),
        ("--max-model-len 32k", "--max-model-l 32000", True),
        ("-O3", "--optimization-level 3", True),
        ("--no-enforce-eager --seed 0 --revision None", "", True),
        ('--hf-overrides {"a":1.0}', '--hf-overrides {"a":1.00}', True),
        ("--host :: --port 1 --api-key a b --hf-token c", "", True),
        ("--max-model-len 32k", "--max-model-len 32K", False),
        ("--no-enable-prefix-caching", "", False),
        ("-cc.mode=0", "-cc.mode=3", False),
        ("--served-model-name a b", "--served-model-name b a", False),
        ("--middleware a.b --middleware c.d", "--middleware c.d", False),
    ],
)
def test_which_flags_share_a_snapshot(make, one, other, same):
    assert (make(one).identity == make(other).identity) == same


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("files", ""),
        ("/m", "--tokenizer files"),
        ("/m", "--lora-modules a=files"),
        ("/m", "--speculative-config.model files"),
        ("/m", '--speculative-config {"model":"files"}'),
    ],
)
def test_a_relative_path_belongs_to_its_folder(make, tmp_path, monkeypatch, model, line):
    def identity(folder):
        (folder / "files").mkdir(parents=True)
        monkeypatch.chdir(folder)
        return make(line, model).identity

    assert identity(tmp_path / "a") != identity(tmp_path / "b")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--tokenizer a/b --revision r", ("a/b", "r")),
        ("--tokenizer-revision t", ("/m", "t")),
        ("--spec-model a/b", ("a/b", "main")),
        ("-sc.model a/b -sc.revision r", ("a/b", "r")),
        ('--speculative-config {"model":"a/b"}', ("a/b", "main")),
        ('--lora-modules x=/y {"name":"n","path":"a/b"}', ("a/b", "main")),
    ],
)
def test_other_flags_name_repositories_too(known, line, named):
    values = flags.parse(["/m", *line.split()], known).values
    assert named in plan.models(values)


def test_secrets_stay_out_of_the_engine_and_of_errors(make, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "SECRET-1")
    chosen = make("--api_key SECRET-2 --hf-token SECRET-3 --additional-config.key=1")
    assert "SECRET" not in repr((chosen.launch, chosen.flags, chosen.identity))
    assert "SECRET" not in repr(make("--additional-config.key=SECRET").identity)
    assert (chosen.fields["api_keys"], chosen.withheld["HF_TOKEN"]) == (["SECRET-2"], "SECRET-3")
    with pytest.raises(WrongFlags, match=r"arguments: --apikey$"):
        make("--apikey SECRET")


@pytest.mark.parametrize(
    "line",
    [
        "-dp 2",
        "--pipeline-parallel-size=2",
        "--api-server-count 2",
        "--uds /run/vllm.sock",
        "--enable-sleep-mode",
        "--enable-extensible-kv-cache",
        "--kv-transfer-config.kv_connector NixlConnector",
        "--distributed-executor-backend ray",
        "--load-format ipc_cache",
        "--tokenizer s3://bucket/model",
        "--omni",
    ],
)
def test_what_a_snapshot_cannot_honour_is_named(make, line):
    with pytest.raises(Declined, match="s3://" if "s3" in line else line.split()[0].split("=")[0]):
        make(line)


def test_refused_fields_exist(known):
    refused = {*" ".join(refusals._FIELDS.values()).split(), *refusals._ALLOWED}
    assert refused <= {flag.dest for flag in known.flags.values()}


def test_several_gpus_must_be_opted_into(make, monkeypatch):
    monkeypatch.setattr(refusals, "on_several_gpus", lambda flags: True)
    with pytest.raises(Declined, match=r"-tp 2 .* --snapshot-multi-gpu"):
        make("-tp 2")
    chosen = make("-tp 2 --snapshot-multi-gpu")
    assert "--disable-custom-all-reduce" in chosen.flags
    assert (chosen.ranks, chosen.launch.env["NCCL_P2P_DISABLE"]) == (2, "1")


def test_without_vllm_it_names_the_install_command():
    command = [sys.executable, "-P", "-m", "vllm_ext.launcher", "/m"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'ray-ckpt[vllm]'" in done.stderr
