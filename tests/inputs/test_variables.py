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
    assert project.change(FLAVOUR="mint").startswith("the environment variable FLAVOUR changed.")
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
    names += ["AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY"]
    project.env["HF_TOKEN"] = "hf_abcdef"
    inputs = project.record(f"import os; [os.getenv(name) for name in {names}]")
    assert project.change(**dict.fromkeys([*names, "VLLM_PORT_8000_TCP_ADDR"], "/nowhere")) is None
    assert inputs.secret_names == ["HF_TOKEN"]
    assert b"hf_abcdef" not in msgspec.msgpack.encode(inputs)


def test_names_that_only_resemble_those_are_inputs(project):
    names = ["MAX_TOKENS", "EOS_TOKEN", "TOKENIZER", "DB_HOST", "SUPPORT", "RAY_MODEL", "SORT_KEY"]
    names += ["PADDING_TOKEN", "DB_PASSWORD", "DB_PORT", "MODEL_HOME", "TERM", "LINES", "TEMP"]
    project.record(f"import os; [os.getenv(name) for name in {names}]")
    for name in names:
        assert name in project.change(**{name: "1"})


@pytest.mark.parametrize("name", ["LANG", "LC_ALL", "LC_COLLATE", "TZ"])
def test_the_locale_and_the_time_zone_are_inputs(project, name):
    project.record("pass")
    assert name in project.change(**{name: "C"})


def test_a_variable_that_a_shell_expands_is_an_input(project):
    project.record("import os; os.system('echo ${FLAVOUR:-none}')")
    assert "FLAVOUR" in project.change(FLAVOUR="mint")


def test_the_end_of_a_password_does_not_pass_for_a_variable(project):
    inputs = project.record("import subprocess; subprocess.run(['true', 'a$hunter22'])")
    assert "hunter22" not in inputs.variables.unset


SETTINGS = {
    "prefix": ("class S(BaseSettings, env_prefix='app_'): n: int = 1\nS()", "APP_N"),
    "any case": ("class S(BaseSettings, env_prefix='app_'): n: int = 1\nS()", "App_n"),
    "nested": (
        "class S(BaseSettings, env_prefix='APP_', env_nested_delimiter='__'): llm: L = L()\nS()",
        "APP_LLM__DTYPE",
    ),
    "given at the call": (
        "class S(BaseSettings): llm: L = L()\nS(_env_prefix='X_', _env_nested_delimiter='.')",
        "X_LLM.DTYPE",
    ),
    "alias": ("class S(BaseSettings): n: int = Field(1, alias='COUNT')\nS()", "COUNT"),
    "alias choices": (
        "class S(BaseSettings): n: int = Field(1, validation_alias=AliasChoices('A1', 'B2'))\nS()",
        "B2",
    ),
    "local class": (
        "def f():\n class S(BaseSettings): size: int = 1\n S()\nf(); import gc; gc.collect()",
        "SIZE",
    ),
    "made at run time": ("create_model('S', __base__=BaseSettings, size=(int, 1))()", "SIZE"),
}


@pytest.mark.parametrize(("source", "name"), SETTINGS.values(), ids=SETTINGS)
def test_the_fields_of_a_settings_model_are_inputs(project, source, name):
    imports = "from pydantic import *\nfrom pydantic_settings import BaseSettings\n"
    project.record(f"{imports}class L(BaseModel): dtype: str = 'half'\n{source}")
    assert project.change(UNRELATED="1") is None
    assert project.change(**{name: "2"}) == f"the environment variable {name} is now set"
