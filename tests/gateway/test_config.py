import math
import re
import subprocess
import sys

import pytest

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from tests.support.manual import blocks

CLEAN = """\
idle_seconds: never
models:
  no: &first
    vllm: org/m --override-generation-config '{"top_k":1}' ; $HOME
    env: {A: 1.10, B: off}
  1.10:
    <<: *first
    vllm: [org/m, --flag, true, 010]
    aliases: old
    pin: Yes
    mode: off
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "m.yaml").write_bytes(text.encode(encoding))
        return config.read(str(tmp_path / "m.yaml"))

    return read


def test_text_stays_text(read):
    found = read(CLEAN)
    first, second = found.servers["no"], found.servers["1.10"]
    assert first.words == ["org/m", "--override-generation-config", '{"top_k":1}', ";", "$HOME"]
    assert second.words == ["org/m", "--flag", "true", "010"]
    assert first.env == second.env == {"A": "1.10", "B": "off"}
    assert (found.names["old"], found.pinned, second.options.mode) == ("1.10", {"1.10"}, "off")
    assert found.limits.idle_seconds == math.inf


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same(read, encoding):
    assert read(CLEAN.replace("\n", "\r\n\r\n"), encoding) == read(CLEAN)


def test_lines_may_be_continued_as_in_a_shell(read):
    text = "models:\n  a:\n    vllm: |\n      m \\\n        --flag 1\n"
    assert read(text).servers["a"].words == ["m", "--flag", "1"]


@pytest.mark.parametrize(
    ("model", "gpus"),
    [
        ("vllm: m", 1),
        ("vllm: m -tp 2 --pipeline_parallel_size=2", 4),
        ("sglang: --model-path m --tp 8, gpus: 8", 8),
        ("sglang: --model-path m --config two.yaml", 2),
        ("vllm: m -tp 2, gpus: 0", 0),
        ("vllm: m -tp 2, gpus: 1, env: {NCCL_MULTI_RANK_GPU_ENABLE: 1}", 1),
        ("vllm: m -tp 2, env: {NCCL_MULTI_RANK_GPU_ENABLE: 1}", 2),
        ("vllm: m --config absent.yaml, gpus: 4", 4),
        ("command: c --tp 2, port: 1, gpus: 3", 3),
    ],
)
def test_a_model_takes_as_many_gpus_as_its_flags_say(read, tmp_path, monkeypatch, model, gpus):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.yaml").write_text("tp-size: 2")
    assert read(f"models:\n  a: {{{model}}}").servers["a"].gpus == gpus


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("x" * (2 << 20), "larger than 1 MiB"),
        ("[" * 100_000, "not YAML"),
        ("models: {}", "line 1: this file needs `models`"),
        ("models:\n\ta: b", "line 2: this is not valid YAML"),
        ("""models:\n  a:\n    vllm: m --x '{"a": 1}'""", "Quote a value that contains JSON"),
        ("Models: {}", "line 1, Models: there is no such key. Did you mean models?"),
        ("models:\n  a: {vllm: m}\n  a: {vllm: n}", "line 3, models.a: this is on line 2 already"),
        ("models:\n  a: {vllm: m, sglang: m}", "line 2, models.a: a model needs exactly one"),
        ("models:\n  a b: {vllm: m}", "line 2, models.a b: a name must have no spaces"),
        ("models:\n  a:\n    vllm: m 'SECRET", "line 3, models.a.vllm: cannot split"),
        ("models:\n  a:\n    vllm: m \\\n      --x", "models.a.vllm: YAML has joined these lines"),
        ("models:\n  a:\n    vllm: [m, {a: 1}]", "models.a.vllm: The flags must be a list"),
        ("models:\n  a: {vllm: m --snapshot-mode create}", "a.vllm: --snapshot-mode create never"),
        ("models:\n  a: {vllm: m, port: 1}", "models.a.port: this is for a command"),
        ("models:\n  a: {command: c, multi_gpu: no}", "multi_gpu: this is for sglang and vllm"),
        ("mode: create\nmodels:\n  a: {vllm: m}", "line 1, mode: mode is 'create'"),
        ("models:\n  a: {vllm: m --ssl-keyfile SECRET}", "Leave out the --ssl-* flags"),
        ("models:\n  a: {vllm: m, aliases: &a [*a]}", "models.a.aliases: aliases takes a name"),
        ("models:\n  a: {command: c}", "models.a.command: A command needs `port:`"),
        ("models:\n  a: {command: c, port: 70000}", "models.a.port: port is 70000"),
        (
            "models:\n  a: {command: c, port: 1, ready: x}",
            "models.a.ready: ready takes a path like",
        ),
        ("models:\n  a: {vllm: m, mode: on}", "models.a.mode: mode is 'on'"),
        ("models:\n  a: {vllm: m, env: [A=SECRET]}", "models.a.env: env takes a mapping"),
        ("models:\n  a: {vllm: m, env: {CUDA_VISIBLE_DEVICES: 1}}", "Say how many in the flags"),
        ("models:\n  a: {command: c, port: 1, env: {CUDA_VISIBLE_DEVICES: 1}}", "many with `gpus`"),
        (
            "models:\n  a:\n    vllm: m -tp 4 --api-key SECRET\n    gpus: 2",
            "line 4, models.a.gpus: this is 2, but the flags of a need 4. Take out `gpus`",
        ),
        ("models:\n  a: {sglang: m, gpus: 2}", "this is 2, but the flags of a need 1"),
        (
            "models:\n  a: {vllm: m -tp 2, gpus: 3, env: {NCCL_MULTI_RANK_GPU_ENABLE: 1}}",
            "this is 3, but the flags of a need 2",
        ),
        ("models:\n  a: {vllm: m, aliases: [b]}\n  b: {vllm: m}", "b names the model b already"),
        ("max_awake: 1\nmodels:\n  a: {vllm: m, pin: true}\n  b: {vllm: m}", "must be 2 or more"),
        ("models:\n  a: {vllm: m, aliases: b, adapters: b}", "adapters: b names the model a"),
        ("models:\n  a: {command: c, port: 1, adapters: {x: p}}", "List only their names"),
        ("models:\n  a: {vllm: m --lora_modules=y=q, adapters: {x: p}}", "have --lora-modules too"),
        ("models:\n  a: {vllm: m, adapters: {x: }}", "adapters.x: write an adapter as"),
        ("models:\n  a: {vllm: m, client_routes: [speak]}", "client_routes: write a route like"),
        ("models:\n  a: {vllm: m, stop_timeout: 5}", "stop_timeout: this is for a command"),
        ("models:\n  a: {command: c, port: 1, stop_timeout: never}", "3600 seconds or less"),
        ("max_awake: 0\nmodels:\n  a: {vllm: m}", "line 1, max_awake: max_awake is 0. It takes"),
        ("idle_seconds: 5m\nmodels:\n  a: {vllm: m}", "idle_seconds is '5m'. It takes a number"),
        ("max_request_size: big\nmodels:\n  a: {vllm: m}", "max_request_size: this is 'big'"),
        ("storage_options: {a: 2024-13-01}\nmodels:\n  a: {vllm: m}", "line 1, storage_options"),
    ],
    ids=lambda it: it[:30],
)
def test_a_bad_file_is_refused_with_its_line_and_key(read, text, said):
    with pytest.raises(ConfigError, match=re.escape(said)) as refusal:
        read(text)
    assert "SECRET" not in str(refusal.value)


def test_the_example_of_a_pool_runs():
    (code,) = blocks("docs/gateway.md", "python")
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("[('e', 2)]")


def test_a_models_size_is_known_from_its_key_or_from_vllms_flag(read):
    text = """
        models:
          given: {command: run, port: 1, gpu_memory: 2GiB}
          share: {vllm: m --gpu_memory_utilization=0.25}
          default: {vllm: m}
          of-what-is-free: {sglang: --model-path m --mem-fraction-static 0.25}
    """
    assert read(text).gpu_memory == {"given": 2 << 30, "share": 0.25}
