"""How the launcher reads vLLM's flags."""

import subprocess
import sys

import pytest

from ray_ckpt.lifecycle import seeds
from ray_ckpt.workloads.server.backend import Backend
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from tests.support.compare_parsers import compare
from tests.vllm.servers import BIN
from vllm_ext import flags, plan


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(Backend, "version", lambda _: "0.35.0")

    def make(line, model="/m"):
        return plan.make([model, *line.split()], None, roots={})

    return make


@pytest.mark.slow
@pytest.mark.long
def test_the_table_agrees_with_vllms_parser(program, make, tmp_path):
    (config := tmp_path / "c.yaml").write_text("dtype: half\nenforce_eager: false\nseed: 2")
    line = f"m --config {config} -O3 -cc.mode=0 --no-numa-bind --no-enable-extensible-kv-cache"
    found = compare(BIN / "python", "vllm_ext", [line, "m -n2"], tmp_path)

    assert found["misread"] == found["unsupported"] == [] and found["spellings"] > 2000
    assert found["checked"][line]["obstacle"] is None
    assert "--nnodes" in found["checked"]["m -n2"]["obstacle"]
    defaults = found["defaults"]
    assert defaults.keys() == flags.TABLE.fields
    del defaults["model"]
    written_out = [f"--{field}={it}" for field, it in defaults.items() if type(it) in (int, str)]
    assert make(" ".join(written_out)).fields == make("--seed=0").fields


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("--max-model-len 2 --dtype half", "--max_model_len=2 --dtype=half", True),
        ("--seed 0", "", True),
        ("--host :: --port 1 --api-key a b --hf-token c", "", True),
        ("--seed 1", "", False),
        ("--enforce-eager --no-enforce-eager", "--no-enforce-eager --enforce-eager", False),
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
        ("/m", '--speculative-config.model "files"'),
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
        ("--default-mm-loras.image a/b", ("a/b", "main")),
    ],
)
def test_other_flags_name_repositories_too(line, named):
    assert named in plan.models(flags.parse(["/m", *line.split()]))


def test_secrets_stay_out_of_the_engine_and_of_errors(make, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "SECRET-1")
    chosen = make("--api_key SECRET-2 --hf-token SECRET-3 --additional-config.key=1")
    assert "SECRET" not in repr((chosen.launch, chosen.flags, chosen.identity))
    assert "SECRET" not in repr(make("--additional-config.key=SECRET").identity)
    assert (chosen.fields["api_keys"], chosen.withheld["HF_TOKEN"]) == (["SECRET-2"], "SECRET-3")
    assert make("").fields["api_keys"] == ["SECRET-1"]


def test_a_given_seed_is_known_to_be_a_constant(make):
    assert seeds._seeds_set_by(make("--seed 7").launch) == {7}


def test_the_model_is_the_one_that_vllm_would_load(make, tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: /other\napi_key: [SECRET-1, SECRET-2]")
    assert make(f"--config {config}").flags[0] == "/m"
    assert make("--model /m", model="--enforce-eager").flags[:2] == ["/m", "--enforce-eager"]
    chosen = make(str(config), model="--config")
    assert (chosen.flags[0], chosen.fields["api_keys"]) == ("/other", ["SECRET-1", "SECRET-2"])
    assert "SECRET" not in repr((chosen.flags, chosen.identity))
    for doubtful in ("--port 1 /m", "--api-key=a /m", "/m", "--model /a --model /b"):
        with pytest.raises(WrongFlags):
            make(f"{config} {doubtful}", model="--config")


@pytest.mark.parametrize(
    "line",
    [
        "-dp 2",
        "--data-parallel-rank 0",
        "--headl",
        "-dpl 2 -dp 4 --api-server-count 1",
        "--data-parallel-backend=ray",
        "--enable-eplb",
        "--api-server-count 2",
        "--uds /run/vllm.sock",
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


def test_the_refusal_of_sleep_mode_says_what_to_use_instead(make):
    with pytest.raises(Declined, match="--enable-sleep-mode") as raised:
        make("--enable-sleep-mode")
    assert raised.value.fix.startswith("Drop the flag.")
    assert all(f"ray-ckpt {it}" in raised.value.fix for it in ("suspend", "resume", "gateway"))
    make("--no-enable-sleep-mode")


def test_without_vllm_it_names_the_install_command():
    command = [sys.executable, "-P", "-m", "vllm_ext.launcher", "/m"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'ray-ckpt[vllm]'" in done.stderr
