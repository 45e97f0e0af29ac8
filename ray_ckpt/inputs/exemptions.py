"""The table of what initialisation may use without making it an input, with the reasons.

Everything else that initialisation could have used is an input. An exemption covers only what
libraries do: a variable or a host file counts again if the user's own code or files name it.
"""

import fnmatch
import functools
import re
from typing import Literal, NamedTuple

from ray_ckpt.inputs import kubelet

Subject = Literal["variable", "scanned variable", "path", "scan", "program", "library", "request"]


class Exemption(NamedTuple):
    """`names` is a list separated by white space, with `*` as a wildcard. For each subject it has:

    variable          Variables that libraries may read, by name or in a scan of the environment.
    scanned variable  Variables that are exempt in a scan, but count when they are read by name.
    path              Files and folders. homes.py defines the placeholders, such as `{home}`.
    scan              Python modules whose scans do not make every variable an input. Patterns
                      after a colon name the variables that the module looks for, which do count.
    program           Installed programs that read variables only by name, and use no server.
    library           Installed shared libraries whose scans do not make every variable an input.
    request           Python modules whose HTTP requests fetch nothing that could change an answer.
    """

    subject: Subject
    reason: str
    names: str


# The reasons. `ray-ckpt inspect` prints one beside each exempt file or variable.
REPLICA = "says which pod, job or GPU the replica has"
JOB = "says which batch job the replica is in, or where that runs"
ADDRESS = "says where the replica listens"
TERMINAL = "describes the terminal or the service manager"
ACCOUNT = "describes the account or its shell"
OF_RAY = "a setting of Ray, which runs outside the engine"
OURS = "ray-ckpt's own"
FOLDER = "names a folder, whose files count instead"
OFFLINE = "the hub's revision counts instead"
HOST = "belongs to the host"
CACHE = "a cache of what other inputs determine"
OWN_SETTINGS = "looks only for its own settings, or passes the environment to a recorded child"
TOOL = "a compiler or a standard tool"
NO_CONTENT = "sends statistics, or asks for nothing that the model uses"
PINNED = "fills a cache with files whose checksums the installed package fixes"

CACHE_VARIABLES = """
    CUDA_CACHE_PATH TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR MPLCONFIGDIR
    PYTORCH_KERNEL_CACHE_PATH FLASHINFER_CACHE_DIR SGLANG_CACHE_DIR VLLM_CACHE_ROOT CCACHE_DIR
    SGLANG_DG_CACHE_DIR DG_JIT_CACHE_DIR NUMBA_CACHE_DIR TVM_FFI_CACHE_DIR PYTHONPYCACHEPREFIX
    HF_MODULES_CACHE HF_XET_CACHE PROMETHEUS_MULTIPROC_DIR FLASHINFER_CUBIN_DIR CUPY_CACHE_DIR
    SGLANG_JIT_CACHE_DIR SGLANG_CUTE_AOT_CACHE_DIR VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR
    CUTE_DSL_CACHE_DIR FLASH_ATTENTION_CUTE_DSL_CACHE_DIR QUACK_CACHE_DIR CUDA_TILE_CACHE_DIR
    CUDA_TILE_TEMP_DIR TILELANG_CACHE_DIR HUMMING_CACHE_DIR HUMMING_TMP_DIR MINFER_FMHA_CACHE_DIR
    OUTLINES_CACHE_DIR
"""
# Each of these replaces HOME for one library's cache.
HOME_VARIABLES = "TRITON_HOME FLASHINFER_WORKSPACE_BASE QUACK_HOME"

TABLE = [
    Exemption(
        "variable",
        REPLICA,
        """HOSTNAME POD_IP POD_NAME POD_UID NODE_IP NODE_NAME HOST_IP KUBERNETES_SERVICE_HOST
        KUBERNETES_SERVICE_PORT CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES""",
    ),
    Exemption(
        "variable",
        ADDRESS,
        "HOST PORT MASTER_ADDR MASTER_PORT SGLANG_HOST_IP SGLANG_PORT VLLM_HOST_IP VLLM_PORT",
    ),
    Exemption(
        "variable",
        TERMINAL,
        """_ PWD OLDPWD SHLVL SHELL TERM TERMINFO COLORTERM TERM_PROGRAM TERM_PROGRAM_VERSION
        TERM_SESSION_ID COLUMNS LINES LS_COLORS PS1 PS2 PS4 DISPLAY WAYLAND_DISPLAY WINDOWID
        XAUTHORITY GPG_TTY STY WINDOW TMUX TMUX_PANE SSH_AUTH_SOCK SSH_AGENT_PID SSH_CLIENT
        SSH_CONNECTION SSH_TTY VSCODE_* MOTD_SHOWN XDG_SESSION_* XDG_SEAT XDG_VTNR SUDO_COMMAND
        DBUS_SESSION_BUS_ADDRESS INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID
        PYTEST_CURRENT_TEST""",
    ),
    Exemption(
        "variable",
        ACCOUNT,
        """USER USERNAME LOGNAME LNAME TEMP TMP XDG_DATA_DIRS XDG_CONFIG_DIRS PYTHONUNBUFFERED
        PYTHONDONTWRITEBYTECODE""",
    ),
    Exemption("variable", OURS, "RAY_CKPT_*"),
    Exemption("variable", OF_RAY, "RAY_* SPT_NOENV"),
    Exemption(
        "variable",
        FOLDER,
        """HOME TMPDIR PATH PYTHONPATH VIRTUAL_ENV HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE
        HF_TOKEN_PATH TORCH_HOME XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME
        XDG_RUNTIME_DIR"""
        + CACHE_VARIABLES
        + HOME_VARIABLES,
    ),
    Exemption("variable", OFFLINE, "HF_HUB_OFFLINE TRANSFORMERS_OFFLINE"),
    Exemption(
        "scanned variable",
        TERMINAL,
        """EDITOR VISUAL PAGER LESS LESSOPEN LESSCLOSE LSCOLORS MAIL HISTCONTROL HISTFILE
        HISTFILESIZE HISTSIZE PROMPT_COMMAND VIRTUAL_ENV_PROMPT CONDA_PROMPT_MODIFIER SUDO_USER
        SUDO_UID SUDO_GID MANAGERPID MEMORY_PRESSURE_WATCH MEMORY_PRESSURE_WRITE""",
    ),
    # Slurm, PBS and LSF set these. A rank or an array index is not here: it may choose the model.
    Exemption(
        "scanned variable",
        JOB,
        """SLURM_JOB_ID SLURM_JOBID SLURM_ARRAY_JOB_ID SLURM_STEP_ID SLURM_STEPID SLURM_TASK_PID
        SLURM_JOB_START_TIME SLURM_JOB_END_TIME SLURM_RESTART_COUNT SLURM_*NODELIST SLURMD_NODENAME
        SLURM_SUBMIT_HOST SLURM_TOPOLOGY_ADDR* SLURM_JOB_GPUS SLURM_STEP_GPUS SLURM_CPU_BIND*
        SLURM_LAUNCH_NODE_IPADDR SLURM_SRUN_COMM_* SLURM_STEP_LAUNCHER_PORT SLURM_STEP_RESV_PORTS
        SLURM_PTY_* SLURM_PMIX_* SLURM_STEPMGR PMIX_* PMI_JOBID GPU_DEVICE_ORDINAL
        ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK PBS_JOBID PBS_JOBCOOKIE PBS_NODEFILE PBS_GPUFILE
        PBS_O_HOST LSB_JOBID LSB_BATCH_JID LSB_HOSTS LSB_MCPU_HOSTS LSB_DJOB_HOSTFILE
        LSB_DJOB_RANKFILE LSB_JOBFILENAME LSB_SUB_HOST LS_JOBPID""",
    ),
    # The variables of Kubernetes Services are exempt in the same way. kubelet.py detects them.
    Exemption(
        "scanned variable",
        REPLICA,
        "KUBERNETES_PORT JOB_COMPLETION_INDEX KUBERAY_* FQ_RAY_IP SLURM_* SLURMD_*",
    ),
    Exemption(
        "path",
        HOST,
        """/proc /sys /dev /run/systemd /run/nscd /run/udev /run/lock /run/nvidia-* /var/run/systemd
        /var/run/nscd /var/run/udev /var/run/lock /var/run/nvidia-* /etc/resolv.conf /etc/hosts
        /etc/hostname /etc/host.conf /etc/machine-id /var/lib/dbus/machine-id /etc/mtab /etc/passwd
        /etc/group /etc/ld.so.cache /etc/nsswitch.conf /etc/gai.conf /etc/localtime /.dockerenv
        /run/.containerenv""",
    ),
    Exemption(
        "path",
        CACHE,
        """{home}/.triton {home}/.nv {home}/.tilelang {home}/.deep_gemm {home}/.ccache
        {temporary}/torchinductor_* {cache}/flashinfer {cache}/triton {cache}/torch/kernels
        {cache}/torch/inductor {cache}/torch_extensions {cache}/sglang {cache}/vllm
        {cache}/deep_gemm {cache}/tvm-ffi {cache}/ccache {cache}/matplotlib {cache}/fontconfig
        {cache}/pip {cache}/uv {cache}/outlines {cache}/numba {cache}/ray-ckpt {hugging_face}/xet
        {hugging_face}/modules {hugging_face}/.* {hub}/.locks {home}/.cupy/kernel_cache
        {home}/.cupy/callback_cache {home}/.cupy/jitify_cache {home}/.quack/cache {cache}/minfer
        {cache}/torch_inductor {cache}/cutile-python {temporary}/tmpxft_*
        {temporary}/cutlass_python_cache {temporary}/*/cutlass_python_cache
        {temporary}/*/flash_attention_cute_dsl_cache {temporary}/*/quack_cache""",
    ),
    Exemption(
        "scan",
        OWN_SETTINGS,
        """subprocess platform wsgiref.handlers urllib.request:*_PROXY,*_proxy ray_ckpt sglang_ext
        vllm_ext ray torch triton flashinfer sglang vllm numpy transformers sentence_transformers
        huggingface_hub setuptools tvm_ffi:TVM_FFI_* deep_gemm:DG_* fsspec:FSSPEC_* tqdm:TQDM_*
        networkx:NETWORKX_* model_hosting_container_standards:SAGEMAKER_*""",
    ),
    Exemption(
        "library",
        OWN_SETTINGS,
        """ld-linux* libc.so* libc-2.* libpthread* libpython* _posixsubprocess.* _setproctitle.*
        _raylet.so loop.cpython-* libuv.so* libglib-2.0* libbsd* libLLVM* libgomp* libomp* libiomp*
        libmkl* libtorch* libtriton* libcuda* libcupti* libnccl* libnv* libcute_dsl_runtime.so
        _cutlass_ir.*""",
    ),
    Exemption(
        "program",
        TOOL,
        """cc c++ gcc* g++* cpp cc1* collect2 lto* as ld ld.* clang* x86_64-*linux-gnu-* ninja nvcc
        cicc cudafe++ ptxas ptxas-* fatbinary nvlink cuobjdump nvdisasm tileiras __nvcc_device_query
        nvidia-smi ldconfig ldconfig.real ar nm strip objcopy objdump file uname lscpu nproc getconf
        id which which.debianutils true false sleep cat head tail grep sed cut tr sort wc ls cp mv
        rm ln mkdir dirname basename readlink openssl""",
    ),
    Exemption(
        "request",
        NO_CONTENT,
        """huggingface_hub.utils._telemetry huggingface_hub.utils._detect_agent
        transformers.safetensors_conversion vllm.usage.usage_lib""",
    ),
    Exemption("request", PINNED, "flashinfer.jit.cubin_loader"),
]


def names(subject: Subject, reason: str | None = None) -> list[str]:
    rows = (row for row in TABLE if row.subject == subject and reason in (None, row.reason))
    return [name for row in rows for name in row.names.split()]


def reason_for(subject: Subject, name: str) -> str | None:
    """Why a variable or a program is exempt, or None. The first matching row decides."""
    for reason, exact, wildcards in _rows(subject):
        if name in exact or (wildcards and wildcards.match(name)):
            return reason
    return None


def reason_for_variable(name: str) -> str | None:
    """Why a variable of this name may be exempt, whether always or only in a scan."""
    if kubelet.has_service_ending(name):
        return REPLICA
    return reason_for("variable", name) or reason_for("scanned variable", name)


def sought_by(module: str) -> list[str] | None:
    """Patterns for the variables that a module's scan looks for, or None for an unknown module."""
    for entry in names("scan"):
        package, _, patterns = entry.partition(":")
        if f"{module}.".startswith(f"{package}."):
            return patterns.split(",") if patterns else []
    return None


@functools.cache
def _rows(subject: Subject) -> list[tuple[str, set[str], re.Pattern[str] | None]]:
    rows = []
    for row in (row for row in TABLE if row.subject == subject):
        exact = set(row.names.split())
        wildcards = "|".join(fnmatch.translate(name) for name in exact if "*" in name)
        rows.append((row.reason, exact, re.compile(wildcards) if wildcards else None))
    return rows
