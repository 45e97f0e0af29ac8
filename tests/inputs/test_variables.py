"""Environment variables are inputs when they are read by name."""

import msgspec
import pytest


@pytest.mark.parametrize(
    "read",
    [
        "os.environ['FLAVOUR']",
        "os.getenv('FLAVOUR')",
        "'FLAVOUR' in os.environ",
        "os.environb[b'FLAVOUR']",
        "os.path.expandvars('$FLAVOUR')",
        "list(os.environ), os.environ.copy(), os.environ.get('FLAVOUR')",
        "ctypes.CDLL(None).getenv(b'FLAVOUR')",
        "ctypes.CDLL(None).secure_getenv(b'FLAVOUR')",
    ],
)
def test_a_variable_that_is_read_by_name_is_an_input(project, read):
    project.env["FLAVOUR"] = "vanilla-bean"
    inputs = project.record(f"import ctypes, os; {read}")
    assert project.change(FLAVOUR="mint") == "the environment variable FLAVOUR changed"
    assert project.change(FLAVOUR=None) == "the environment variable FLAVOUR is no longer set"
    assert project.change(UNREAD="1") is None
    assert b"vanilla-bean" not in msgspec.msgpack.encode(inputs)


def test_enumerating_the_environment_records_nothing(project):
    project.env["FLAVOUR"] = "vanilla"
    project.record("""
        import os, subprocess, urllib.request
        os.environ.copy(), dict(os.environ), {**os.environ}, os.environ | {}, repr(os.environ)
        [*os.environ.items()], [*os.environ.values()], [*os.environb.items()]
        {name: os.environ[name] for name in sorted(os.environ)}
        urllib.request.getproxies()
        subprocess.run(['true'], env=os.environ)
    """)
    assert project.change(FLAVOUR="mint") is None


def test_a_variable_that_was_unset_must_stay_so(project):
    project.record("import os; os.getenv('FLAVOUR')")
    assert project.change(FLAVOUR="") == "the environment variable FLAVOUR is now set"


@pytest.mark.parametrize("name", ["CUDA_MODULE_LOADING", "TORCH_LOGS", "NCCL_ALGO", "LD_PRELOAD"])
def test_some_variables_count_though_nobody_was_seen_to_read_them(project, name):
    project.record("pass")
    assert name in project.change(**{name: "1"})


def test_what_differs_between_replicas_is_no_reason_to_miss(project):
    names = ["HOME", "HOSTNAME", "PORT", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "RAY_JOB_ID"]
    names += ["RAY_RAYLET_PID", "TMPDIR", "TRITON_CACHE_DIR", "https_proxy", "HF_TOKEN", "PATH"]
    names += ["AWS_SECRET_ACCESS_KEY", "DB_PASSWORD", "VLLM_PORT_8000_TCP_ADDR"]
    project.env["HF_TOKEN"] = "hf_abcdef"
    inputs = project.record(f"import os; [os.getenv(name) for name in {names}]")
    assert project.change(**dict.fromkeys(names, "/nowhere")) is None
    assert inputs.secret_names == ["HF_TOKEN"]
    assert b"hf_abcdef" not in msgspec.msgpack.encode(inputs)


def test_names_that_only_resemble_those_are_inputs(project):
    names = ["MAX_TOKENS", "EOS_TOKEN", "TOKENIZER", "DB_HOST", "SUPPORT", "RAY_MODEL", "SORT_KEY"]
    project.record(f"import os; [os.getenv(name) for name in {names}]")
    for name in names:
        assert name in project.change(**{name: "1"})


def test_the_fields_of_a_settings_model_are_inputs(project):
    project.record("""
        from pydantic_settings import BaseSettings
        from ray_ckpt.process import recorder

        class Settings(BaseSettings, env_prefix='shop_'):
            flavour: str = 'vanilla'

        Settings()
        recorder.stop()
    """)
    assert "SHOP_FLAVOUR" in project.change(SHOP_FLAVOUR="mint")
