"""Which environment variables are inputs. Exclusions go by exact names, never by words in them."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Collection, Iterable

from ray_ckpt.inputs.recorded import NOTHING, Excluded, Variables
from ray_ckpt.snapshot.launch import Launch

CACHE_FOLDERS = (
    *("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "FLASHINFER_CACHE_DIR", "SGLANG_CACHE_DIR", "VLLM_CACHE_ROOT"),
    *("SGLANG_DG_CACHE_DIR", "DG_JIT_CACHE_DIR", "NUMBA_CACHE_DIR", "TVM_FFI_CACHE_DIR"),
    *("PYTHONPYCACHEPREFIX", "HF_MODULES_CACHE", "HF_XET_CACHE", "MPLCONFIGDIR", "CCACHE_DIR"),
    "PROMETHEUS_MULTIPROC_DIR",
)
CREDENTIAL_FILES = (
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HF_TOKEN_PATH", "KUBECONFIG"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AZURE_FEDERATED_TOKEN_FILE", "NETRC"),
    "GOOGLE_APPLICATION_CREDENTIALS",
)
IGNORE_ADVICE = "If it is meant to differ, name it in ignore= or --snapshot-ignore"
CREDENTIAL, IGNORED = "a well-known credential", "named in ignore"
_CREDENTIALS = """
    HF_TOKEN HUGGING_FACE_HUB_TOKEN HUGGINGFACE_HUB_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
    AWS_SESSION_TOKEN AWS_SECURITY_TOKEN AWS_CONTAINER_AUTHORIZATION_TOKEN AWS_CREDENTIAL_EXPIRATION
    AWS_CONTAINER_CREDENTIALS_RELATIVE_URI AWS_CONTAINER_CREDENTIALS_FULL_URI AZURE_CLIENT_SECRET
    AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_SAS_TOKEN OPENAI_API_KEY ANTHROPIC_API_KEY WANDB_API_KEY
    GITHUB_TOKEN GH_TOKEN NGC_API_KEY VAULT_TOKEN VLLM_API_KEY SGLANG_ADMIN_API_KEY RAY_AUTH_TOKEN
"""
_PLACEMENT = """
    HOSTNAME PORT MASTER_ADDR MASTER_PORT POD_IP POD_NAME POD_UID NODE_IP NODE_NAME HOST_IP
    KUBERNETES_SERVICE_HOST KUBERNETES_SERVICE_PORT CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES
    SGLANG_HOST_IP SGLANG_PORT VLLM_HOST_IP VLLM_PORT RAY_ADDRESS RAY_TMPDIR RAY_JOB_ID RAY_NODE_ID
    RAY_RAYLET_PID
"""
_FOLDERS = """
    HOME PWD TMPDIR PATH PYTHONPATH VIRTUAL_ENV HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE
    TORCH_HOME TRITON_HOME FLASHINFER_WORKSPACE_BASE XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME
    XDG_STATE_HOME XDG_RUNTIME_DIR
"""
_NETWORK = """
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    HF_HUB_OFFLINE TRANSFORMERS_OFFLINE SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE
    CURL_CA_BUNDLE AWS_CA_BUNDLE
"""
_NEVER = {
    name: why
    for why, names in {
        CREDENTIAL: [*_CREDENTIALS.split(), *CREDENTIAL_FILES],
        "says where the replica runs": _PLACEMENT.split(),
        "names a folder, whose files count instead": [*_FOLDERS.split(), *CACHE_FOLDERS],
        "a proxy or certificate setting": _NETWORK.split(),
    }.items()
    for name in names
}
# Libraries ask these about the session. The user's code may mean something else: TEMP, TERM, LINES.
_SESSION_NAMES = """
    _ OLDPWD SHLVL SHELL TERM COLORTERM TERM_PROGRAM COLUMNS LINES DISPLAY SSH_AUTH_SOCK SSH_CLIENT
    SSH_CONNECTION SSH_TTY HOST USER USERNAME LOGNAME LNAME TEMP TMP XDG_DATA_DIRS XDG_CONFIG_DIRS
    XDG_SESSION_ID PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTEST_CURRENT_TEST SPT_NOENV
"""
_SESSION = frozenset(_SESSION_NAMES.split())
# Inputs even if nobody was seen to read them: the C library and GPU libraries scan for these.
_LIBRARIES = """
    CUDA CUBLAS CUBLASLT CUDNN NCCL TORCH PYTORCH TORCHINDUCTOR TORCHDYNAMO TRITON FLASHINFER SGLANG
    SGL VLLM OMP KMP MKL OPENBLAS MALLOC LC
"""
_ALWAYS_PREFIXES = tuple(f"{prefix}_" for prefix in _LIBRARIES.split())
_ALWAYS = {
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES"),
    *("TZ", "TZDIR", "LANG", "LANGUAGE", "LOCPATH"),
}
# What Kubernetes adds for a Service that happens to be named "vllm" or "sglang-7b".
_SERVICE_LINK = r".*_(SERVICE_(HOST|PORT(_\w+)?)|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)"
_SECRET_WORD = (
    r"(?i)(^|[^a-z])(token|secrets?|passw(or)?d|passphrase|credentials?|pem|jwt"
    r"|(api|access|private|account|admin|auth|license)[_.-]?key)($|[^a-z])"
)


def looks_secret(name: str) -> bool:
    """For advice and warnings only."""
    return bool(re.search(_SECRET_WORD, name))


def why_excluded(name: str, launch: Launch, own: bool) -> str | None:
    """`own` says whether the user's code read it."""
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in launch.ignore):
        return IGNORED
    if name.startswith("RAY_CKPT_") or (name.startswith("RAY_") and not own):
        return "a setting of Ray or ray-ckpt"
    if name in _SESSION and not own:
        return "describes the shell session"
    return _NEVER.get(name)


def record(
    read: Collection[str], own: Collection[str], settings: Iterable[tuple[str, str]], launch: Launch
) -> tuple[Variables, list[Excluded]]:
    """`read` has the names that libraries read, and `own` those of the user's code."""
    settings = sorted({(name.lower(), joiner.lower()) for name, joiner in settings})
    own = {*own, *(name for name in launch.env if _is_setting(name, settings))}
    variables, excluded = Variables({}, [], settings), []
    for name in sorted(filter(str.isprintable, {*read, *own, *_scanned(launch.env)})):
        if why := why_excluded(name, launch, name in own):
            warn = why in (CREDENTIAL, IGNORED) or name in own
            if warn or name in launch.env:
                value = digest(name, launch) if warn else b""
                excluded.append(Excluded("variable", os.fsencode(name), why, value))
        elif name in launch.env:
            variables.digests[name] = digest(name, launch)
        else:
            variables.unset.append(name)
    return variables, excluded


def changed(variables: Variables, launch: Launch) -> str | None:
    for name, recorded in variables.digests.items():
        if name not in launch.env:
            return f"the environment variable {name} is no longer set"
        if digest(name, launch) != recorded:
            return f"the environment variable {name} changed. {IGNORE_ADVICE}"
    new = launch.env.keys() - variables.digests.keys()
    found = new.intersection(variables.unset)
    found.update(name for name in _scanned(new) if not why_excluded(name, launch, own=False))
    for name in new if variables.settings else ():
        if _is_setting(name, variables.settings) and not why_excluded(name, launch, own=True):
            found.add(name)
    first = min(filter(str.isprintable, found), default=None)
    return first and f"the environment variable {first} is now set"


def digest(name: str, launch: Launch) -> bytes:
    if name not in launch.env:
        return NOTHING
    value = ":".join(map(launch.inside, launch.env[name].split(":")))
    return hashlib.sha256(os.fsencode(f"{name}={value}")).digest()[:16]


def _scanned(names: Iterable[str]) -> list[str]:
    found = [name for name in names if name in _ALWAYS or name.startswith(_ALWAYS_PREFIXES)]
    return [name for name in found if not _is_service_link(name)]


def _is_service_link(name: str) -> bool:
    return ("_PORT" in name or "_SERVICE_" in name) and bool(re.fullmatch(_SERVICE_LINK, name))


def _is_setting(name: str, settings: Iterable[tuple[str, str]]) -> bool:
    name = name.lower()
    return any(
        name == field or joiner == "*" or (joiner and name.startswith(field + joiner))
        for field, joiner in settings
    )
