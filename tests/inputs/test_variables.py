"""Environment variables are inputs however they reached the program."""

import shutil
import sys

import msgspec
import pytest

from tests.support.pods import pod_variables


@pytest.mark.parametrize(
    "read",
    [
        "os.environ['FLAVOUR']",
        "os.getenv('FLAVOUR')",
        "'FLAVOUR' in os.environ",
        "os.environb[b'FLAVOUR']",
        "os.path.expandvars('$FLAVOUR')",
        "ctypes.CDLL(None).getenv(b'FLAVOUR')",
        "ctypes.CDLL(None).secure_getenv(b'FLAVOUR')",
        "assert ctypes.CDLL('libc.so.6').getenv(b'FLAVOUR')",
        "assert ctypes.CDLL('libm.so.6').secure_getenv(b'FLAVOUR')",
        "import _cffi_backend as c; char = c.new_pointer_type(c.new_primitive_type('char'))\n"
        "kind = c.new_function_type((char,), char)\n"
        "assert c.load_library('libc.so.6').load_function(kind, 'getenv')(b'FLAVOUR')",
    ],
)
def test_a_variable_that_is_read_by_name_is_an_input(project, read):
    project.env["FLAVOUR"] = "vanilla-bean"
    inputs = project.record(f"import ctypes, os; {read}")
    assert project.change(FLAVOUR="mint").startswith("the environment variable FLAVOUR changed.")
    assert project.change(FLAVOUR=None) == "the environment variable FLAVOUR is no longer set"
    assert project.change(UNREAD="1") is None
    assert b"vanilla-bean" not in msgspec.msgpack.encode(inputs)


POD = pod_variables("model-7d9f-abcde", 0, ["REDIS"]) | {"SLURM_JOB_ID": "1001"}
OTHER_POD = pod_variables("model-7d9f-fghij", 1, ["REDIS", "NEW"]) | {"SLURM_JOB_ID": "1002"}
ENVIRON = "extern char **environ; int count() { return !environ[0]; } int main() { return 0; }"
SCANS = {
    "a copy": "os.environ.copy()",
    "a prefix": "{k: v for k, v in os.environ.items() if k.startswith('APP_')}",
    "only the names": "sorted(os.environ)",
    "its text": "repr(os.environ)",
    "bytes": "[*os.environb.values()]",
    "a template": "'{FLAVOUR}'.format(**os.environ)",
    "a .env file": "import dotenv; dotenv.load_dotenv('.env')",
    "the .env file of a settings class": "from pydantic_settings import BaseSettings\n"
    "class S(BaseSettings, env_file='.env'): dir: str\nS()",
    "a shell script": "subprocess.run(['sh', 'script'])",
    "an executable script": "os.chmod('script', 0o755); subprocess.run(['./script'])",
    "a shell's eval": "os.system('name=FLAV; eval echo \\\\$${name}OUR')",
    "env": "os.system('env | grep FLAV')",
    "another language": "subprocess.run(['perl', '-e', 'print %ENV'])",
    "an isolated Python": "subprocess.run([sys.executable, '-I', '-c', 'pass'])",
    "the kernel's copy": "open('/proc/self/environ').read()",
    "the kernel's copy for a thread": "open('/proc/thread-self/environ').read()",
    "the kernel's copy by a link": "os.symlink('/proc/self/environ', '../it'); open('../it')",
    "the kernel's copy in C": "ctypes.CDLL(None).fopen(b'/proc/self/environ', b'r')",
    "the kernel's copy in a tool": "os.system('cd /proc/$$ && cat environ')",
    "C's environ": "ctypes.c_void_p.in_dll(ctypes.CDLL('libc.so.6'), '__environ')",
    "a library of the user's": "ctypes.CDLL('./libown.so').count()",
}


@pytest.mark.parametrize("scan", SCANS.values(), ids=SCANS)
def test_after_a_scan_every_variable_counts_but_those_of_the_pod(project, scan):
    project.env |= {"FLAVOUR": "vanilla", **POD}
    project.write(".env", "DIR=/models/${FLAVOUR}")
    project.write("script", "#!/bin/sh\necho $FLAVOUR")
    if "libown" in scan:
        project.compile("libown.so", ENVIRON, "-shared", "-fPIC")
    project.record(f"import ctypes, os, subprocess, sys\n{scan}")
    assert project.change(FLAVOUR="mint").startswith("the environment variable FLAVOUR changed.")
    assert "FLAVOUR is no longer set" in project.change(FLAVOUR=None)
    assert "APP_NEW is now set" in project.change(APP_NEW="1")
    assert project.change(**OTHER_POD) is None


NAMES_THE_POD = {
    "by name": "os.environ['POD_NAME']",
    "in a copy": "dict(os.environ)['POD_NAME']",
    "by its prefix": "sum(len(v) for k, v in os.environ.items() if k.startswith('POD_'))",
    "by keeping its value": "kept = [v for v in os.environ.values() if 'abcde' in v]",
    "in a .env file": "import dotenv; dotenv.dotenv_values('.env')",
    "in a script": "subprocess.run(['sh', '.env'])",
    "in a command": "os.system('echo $POD_NAME')",
    "in a template": "import string; string.Template('$POD_NAME').substitute(os.environ)",
    "in an option": "import options",
    "in a file that a library expands": "import library",
}


@pytest.mark.parametrize("source", NAMES_THE_POD.values(), ids=NAMES_THE_POD)
def test_a_variable_of_the_pod_counts_if_the_user_names_it(project, source):
    project.env |= POD
    project.write(".env", "NAME=${POD_NAME}")
    option = "click.option('--pod', envvar='POD_NAME')(lambda pod: None)"
    project.write("options.py", f"import click\ncommand = click.command('c')({option})\nimport run")
    project.write("run.py", "import sys; sys.modules['options'].command([], standalone_mode=False)")
    project.library("import os; os.path.expandvars(open('.env').read())")
    project.record(f"import os, subprocess\n{source}")
    assert "POD_NAME changed" in project.change(POD_NAME="model-7d9f-other")
    assert project.change(SLURM_JOB_ID="1002") is None


@pytest.mark.parametrize(
    ("program", "script"), [("sh", "name=$(hostname)"), ("node", "require('os').hostname()")]
)
def test_a_script_that_asks_for_the_host_name_makes_it_an_input(project, program, script):
    project.write("script", script)
    command = [shutil.which(program), "script"]
    assert "host name" in project.record(f"import subprocess; subprocess.run({command})").facts


def test_a_scan_for_services_sees_a_new_one(project):
    project.env |= pod_variables("pod", 0, [])
    project.record("import os; [name for name in os.environ if name.endswith('_SERVICE_HOST')]")
    assert "NEW_SERVICE_HOST is now set" in project.change(**pod_variables("pod", 0, ["NEW"]))


@pytest.mark.parametrize("is_command", [False, True])
def test_only_the_service_variables_that_kubernetes_set_are_exempt(project, is_command):
    project.is_command = is_command
    project.write("template", "$NAMED_PORT")
    project.record("import os; os.environ.copy(), open('template').read()")
    services = pod_variables("pod", 0, ["DB", "DB_SERVICE", "DB_PORT", "CACHE_SERVICE"])
    assert project.change(**services) is None
    replaced = pod_variables("pod", 0, ["DB"]) | {"DB_PORT": "5432"}
    assert "DB_PORT is now set." in project.change(**replaced)
    assert project.change(**replaced | {"DB_PORT": None}) is None
    assert "NAMED_PORT is now set" in project.change(**pod_variables("pod", 0, ["NAMED"]))
    by_hand = {"ZMQ_PORT": "tcp://10.0.0.1:5555", "MODEL_SERVICE_HOST": "10.0.0.1"}
    for name, value in by_hand.items():
        assert f"{name} is now set" in project.change(**{name: value})


@pytest.mark.parametrize(("name", "counts"), [("libunknown.so", True), ("libtorch_cpu.so", False)])
def test_a_library_that_reads_proc_environ_scans_unless_it_is_known(project, name, counts):
    source = 'int read_all() { return open("/proc/self/environ", 0) < 0; }'
    path = project.compile(project.top / "site-packages" / name, source, "-shared", "-fPIC")
    project.record(f"import ctypes; assert not ctypes.CDLL('{path}').read_all()")
    assert (f"the program {path} went through" in str(project.change(FLAVOUR="mint"))) == counts
    assert counts or project.change(FLAVOUR="mint") is None


def test_a_library_that_scans_for_its_own_settings_makes_only_those_count(project):
    project.env["FLAVOUR"] = "vanilla"
    project.record("""
        import fsspec, os, subprocess, urllib.request
        urllib.request.getproxies()
        subprocess.run(['true'], env=os.environ)
        os.system('uname -m | cat')
    """)
    assert project.change(FLAVOUR="mint", OTHER="1") is None
    for name in ("FSSPEC_S3_ANON", "HTTPS_PROXY", "no_proxy"):
        assert f"{name} is now set" in project.change(**{name: "1"})


SHELL = {"USER": "ann", "EDITOR": "vi", "TMPDIR": "/tmp", **{f"OWN_{at}": "1" for at in range(80)}}
SERVICE = dict.fromkeys(SHELL) | {"INVOCATION_ID": "1", "HOME": None, "PATH": "/usr/bin"}
JOB = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n1", "GPU_DEVICE_ORDINAL": "0", "TMPDIR": "/tmp"}
NEXT_JOB = {name: f"{value}2" for name, value in JOB.items()}


def test_a_python_command_depends_only_on_the_variables_that_it_used(project):
    project.is_command = True
    project.env |= SHELL | JOB | {"MODE": "fast"}
    read = ["PORT", "HF_HOME", "TEMP", "USERNAME", "XDG_CONFIG_DIRS"]
    project.library(f"import os; [os.getenv(name) for name in {read}], os.getenv('USER')")
    project.record("import library, os, uvloop; os.environ['MODE'] = 'fast'")
    assert project.change(**NEXT_JOB) is None
    assert project.change(**SERVICE) is None
    read_at_start = ["PYTHONPATH", "LANG", "PYTHONUSERBASE", "SETUPTOOLS_USE_DISTUTILS"]
    for name in [*read, "MODE", *read_at_start]:
        assert f"the environment variable {name} " in project.change(**{name: "/other"})


@pytest.mark.parametrize("reader", ["a library", "a script", "a program that embeds Python"])
def test_installed_software_that_may_scan_makes_all_of_a_commands_variables_count(project, reader):
    project.is_command = True
    (site := project.top / "site-packages").mkdir()
    if reader == "a library":
        path = project.compile(site / "libserver.so", ENVIRON, "-shared", "-fPIC")
        # Like a server that is still running, it does not log its libraries on the way out.
        project.run(f"import ctypes, os; ctypes.CDLL('{path}').count(); os._exit(0)")
        project.collect(loaded=[path])
    elif reader == "a script":
        path = project.write(site / "choose.sh", "echo $FLAVOUR")
        project.record(f"import subprocess; subprocess.run(['sh', '{path}'])")
    else:
        path = shutil.copy(sys.executable, site / "uwsgi")
        project.env["PYTHONHOME"] = sys.base_prefix
        project.record([path, "-c", "pass"])
    assert "FLAVOUR is now set. Every variable counts because" in project.change(FLAVOUR="mint")


@pytest.mark.parametrize(
    ("is_command", "name"), [(False, "libunknown.so"), (True, "libcute_dsl_runtime.so")]
)
def test_an_installed_library_is_no_scan_in_an_engine_or_if_it_is_known(project, is_command, name):
    project.is_command = is_command
    path = project.compile(project.top / "site-packages" / name, ENVIRON, "-shared", "-fPIC")
    project.record(f"import ctypes; ctypes.CDLL('{path}').count()")
    assert project.change(FLAVOUR="mint") is None


@pytest.mark.parametrize("wrapper", [["env", "MODE=fast"], ["sh", "-c", '"$@"', "sh"]])
def test_any_other_command_depends_on_all_variables_but_those_of_the_job(project, wrapper):
    project.is_command = True
    project.env |= SHELL | JOB
    project.record([*wrapper, *project.command("pass")])
    assert project.change(**NEXT_JOB, EDITOR="ed") is None
    for name in ("MODE", "PATH", "USER", "SLURM_ARRAY_TASK_ID", "DB_SERVICE_HOST", "RAY_MODEL"):
        assert f"the environment variable {name} " in project.change(**{name: "/other"})
    reason = project.change(**SERVICE)
    assert "these differ too" in reason and " more" in reason and len(reason) < 400


def test_a_variable_of_the_job_counts_if_the_commands_program_names_it(project):
    project.is_command = True
    project.env |= JOB
    source = 'const char name[] = "SLURM_JOB_ID"; int main() { return 0; }'
    project.record([project.compile("server", source)])
    assert project.change(SLURM_JOB_NODELIST="n2") is None
    assert "SLURM_JOB_ID changed" in project.change(**NEXT_JOB)


EXPOSURES = {
    "subprocess": "subprocess.run(['true'])",
    "fork": "os.fork() or os._exit(0)",
    "forkpty": "os.forkpty()[0] or os._exit(0)",
    "posix_spawn": "os.posix_spawnp('true', ['true'], {})",
    "system": "os.system('true')",
    "popen": "libc.popen(b'true', b'r')",
    "the system call": "libc.syscall(57) or os._exit(0)",
    "/proc": "libc.fopen(b'/proc/self/environ', b'r')",
    "C's environ": "ctypes.c_void_p.in_dll(libc, 'environ')",
}


@pytest.mark.parametrize("exposure", EXPOSURES.values(), ids=EXPOSURES)
def test_a_copy_notices_each_way_to_expose_its_old_variables(project, exposure):
    output = project.run(f"""
        import ctypes, os, subprocess
        from ray_ckpt.inputs.inside import log, recorder
        libc = ctypes.CDLL(None)
        def report():
            print((log.EXPOSED, '', '') in recorder.reads_of([]))
        {exposure}
        report()
        os.rename(log.folder, f'{{log.folder}}.gone')  # a restored copy has no such folder
        {exposure}
        report()
    """)
    assert output.split() == ["False", "True"]


def test_a_variable_that_was_unset_must_stay_so(project):
    project.record("import os; os.getenv('FLAVOUR')")
    assert project.change(FLAVOUR="") == "the environment variable FLAVOUR is now set"


@pytest.mark.parametrize("name", ["CUDA_MODULE_LOADING", "TORCH_LOGS", "NCCL_ALGO", "LD_PRELOAD"])
def test_some_variables_count_though_nobody_was_seen_to_read_them(project, name):
    project.record("pass")
    assert name in project.change(**{name: "1"})


def test_what_differs_between_replicas_is_no_reason_to_miss_if_only_libraries_read_it(project):
    names = ["HOME", "HOSTNAME", "PORT", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "RAY_CKPT_MODE"]
    names += ["TMPDIR", "TRITON_CACHE_DIR", "PATH", "TERM"]
    project.library(f"import os; [os.getenv(name) for name in {names}]")
    project.record("import library")
    services = pod_variables("pod", 0, ["VLLM"])
    assert project.change(**services | dict.fromkeys(names, "/nowhere")) is None


def test_a_credential_counts_whoever_read_it(project):
    names = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY", "SSL_CERT_FILE", "HTTPS_PROXY"]
    project.env |= dict.fromkeys(names, "hf_abcdef")
    project.library(f"import os; [os.getenv(name) for name in {names}]")
    assert b"hf_abcdef" not in msgspec.msgpack.encode(project.record("import library"))
    for name in names:
        assert f"{name} changed. If it is meant to differ, read it again" in project.change(
            **{name: "rotated"}
        )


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
