"""Which environment variables are inputs."""

import hashlib
import os
import re
from collections.abc import Iterable

from ray_ckpt.snapshot.launch import Launch

COMPILE_CACHES = (
    *("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "FLASHINFER_CACHE_DIR", "SGLANG_CACHE_DIR", "VLLM_CACHE_ROOT"),
    *("SGLANG_DG_CACHE_DIR", "DG_JIT_CACHE_DIR", "NUMBA_CACHE_DIR", "TVM_FFI_CACHE_DIR"),
    *("PYTHONPYCACHEPREFIX", "HF_MODULES_CACHE", "HF_XET_CACHE", "MPLCONFIGDIR", "CCACHE_DIR"),
)
# Inputs even if nobody was seen to read them: the C library and GPU libraries scan for these.
_ALWAYS = re.compile(
    r"(CUDA|CUBLAS|CUBLASLT|CUDNN|NCCL|TORCH|PYTORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|FLASHINFER"
    r"|SGLANG|SGL|VLLM|OMP|KMP|MKL|OPENBLAS|MALLOC)_"
    r"|(LD_LIBRARY_PATH|LD_PRELOAD|GLIBC_TUNABLES|TZ)$"
)
_NEVER = re.compile(
    # Where and as whom the replica runs.
    r"HOST|HOSTNAME|USER|USERNAME|LOGNAME|LNAME|MASTER_ADDR|(.*_)?(HOST_IP|POD_IP|POD_NAME|POD_UID"
    r"|NODE_IP|NODE_NAME|PORT|SERVICE_HOST)|.*_PORT_\d+_(TCP|UDP).*|.*_SERVICE_PORT_.*|KUBERNETES_.*"
    r"|(CUDA|NVIDIA)_VISIBLE_DEVICES|RAY_CKPT_.*|RAY_(ADDRESS|TMPDIR|(JOB|NODE|WORKER|RAYLET)_.*)"
    # The shell and the terminal.
    r"|_|PWD|OLDPWD|SHLVL|SHELL|TERM|COLORTERM|TERM_PROGRAM|COLUMNS|LINES|DISPLAY|SSH_.*"
    r"|PYTHONUNBUFFERED|PYTHONDONTWRITEBYTECODE|PYTEST_CURRENT_TEST|SPT_NOENV"
    # Folders. What was found in them is an input instead.
    r"|HOME|TMPDIR|TEMP|TMP|XDG_.*|PATH|PYTHONPATH|VIRTUAL_ENV|HF_HOME|(HF|HUGGINGFACE)_HUB_CACHE"
    r"|TORCH_HOME|TRITON_HOME|FLASHINFER_WORKSPACE_BASE"
    # The way to the network.
    r"|(?i:(https?|all|no)_proxy)|HF_HUB_OFFLINE|TRANSFORMERS_OFFLINE"
    r"|SSL_CERT_(FILE|DIR)|.*_CA_BUNDLE"
)
_CREDENTIAL = re.compile(
    r"(.*_)?(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY"
    r"|(API|ACCESS|SECRET|PRIVATE|ACCOUNT|ADMIN|AUTH|LICENSE|CKPT)_KEY(_ID)?)(_FILE|_PATH)?",
    re.IGNORECASE,
)
# To a language model, a token is something else.
_MODEL_TOKEN = re.compile(
    r"(^|_)(EOS|BOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|MAX|MIN|NUM|PER|TO|ID2|SPECIAL|FIRST"
    r"|LAST|NEXT|NEW|IMAGE|VIDEO|AUDIO|THINK|PREFIX|SUFFIX|PROMPT|PLACEHOLDER|DRAFT)_TOKEN",
    re.IGNORECASE,
)


def is_credential(name: str) -> bool:
    return _CREDENTIAL.fullmatch(name) is not None and not _MODEL_TOKEN.search(name)


def is_input(name: str) -> bool:
    return not (_NEVER.fullmatch(name) or name in COMPILE_CACHES or is_credential(name))


def record(read: Iterable[str], launch: Launch) -> tuple[dict[str, bytes], list[str]]:
    """A digest of each input that is set, and the names of those that are not."""
    names = sorted(filter(is_input, {*read, *filter(_ALWAYS.match, launch.env)}))
    names = [name for name in names if name.isprintable()]
    digests = {name: _digest(name, launch) for name in names if name in launch.env}
    return digests, [name for name in names if name not in launch.env]


def changed(digests: dict[str, bytes], unset: Iterable[str], launch: Launch) -> str | None:
    for name, digest in digests.items():
        if name not in launch.env:
            return f"the environment variable {name} is no longer set"
        if _digest(name, launch) != digest:
            return f"the environment variable {name} changed"
    watched = set(unset)
    for name in launch.env.keys() - digests.keys():
        if name in watched or (_ALWAYS.match(name) and is_input(name) and name.isprintable()):
            return f"the environment variable {name} is now set"
    return None


def _digest(name: str, launch: Launch) -> bytes:
    value = ":".join(map(launch.inside, launch.env[name].split(":")))
    return hashlib.sha256(os.fsencode(f"{name}={value}")).digest()[:16]
