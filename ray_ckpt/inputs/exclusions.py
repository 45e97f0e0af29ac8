"""The paths that are no inputs, and why. They go by exact names, never by words in a name."""

import fnmatch
import os
import re

from ray_ckpt.inputs.homes import homes
from ray_ckpt.inputs.variables import CACHE_FOLDERS, CREDENTIAL, CREDENTIAL_FILES, IGNORED
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch

HOST, CACHE, LOG, OURS = "belongs to the host", "a cache", "a log or a lock", "ray-ckpt's own"

# Compiled on first use: most checks need none of them.
_HOST = (
    r"/(proc|sys|dev(?!/shm/)|dev/shm/(\.ray-ckpt|\.?tmp)|var/log|etc/ssl/certs)(/|$)"
    r"|(/var)?/run/(systemd|nscd|udev|lock|nvidia-\w+)(/|$)"
    r"|/etc/(resolv\.conf|hosts|hostname|host\.conf|machine-id|mtab|passwd|group|ld\.so\.cache)$"
    r"|/etc/(nsswitch\.conf|gai\.conf|localtime)$|/var/lib/dbus/machine-id$"
    r"|/\.dockerenv$|/run/\.containerenv$"
)
_CACHE = (
    r"/(__pycache__|\.triton|\.nv|\.tilelang|\.deep_gemm|\.ccache|torchinductor_[^/]*"
    r"|torch_extensions|torch_compile_cache|\.locks|\.no_exist|huggingface/(xet|download)"
    r"|\.cache/(flashinfer|triton|torch/(kernels|inductor)|sglang|vllm|deep_gemm|tvm-ffi|ccache"
    r"|matplotlib|fontconfig|pip|uv|outlines|numba|ray-ckpt))(/|$)"
    r"|/huggingface/\.[^/]*$|/models--[^/]*/(trees(/|$)|snapshots$)"
)
_MODEL_FILE = (
    r"\.(safetensors|bin|pth?|gguf|onnx|ckpt|np[yz]|model|ya?ml)$|/models--[^/]*/(refs|snapshots)/"
    r"|/(\w+_)?(config|tokenizer|vocab)\.json$"
)
# What we keep in a store or a node cache. A user may keep other files beside it.
_OURS = (
    r"$|([0-9a-f]{32}|_limbo|_logs|_notes|snapshots|memory|verdicts|(gpu\.)?lock"
    r"|\w+-flags-\w+\.json)/"
)
_LOG = r"\.(log(\.\d+)?|lock|incomplete)$|/nohup\.out$"
_CREDENTIAL = (
    r"^((/var)?/run/secrets|/vault/secrets|/mnt/secrets-store)(/|$)"
    r"|/(\.aws|\.azure|\.ssh|\.kube|\.config/gcloud)(/|$)|/\.docker/config\.json$"
    r"|/(token|stored_tokens|[._]netrc|\.git-credentials|credentials\.json|tls\.(key|crt))$"
)


class Exclusions:
    """Paths are absolute and normal, as the sandbox sees them."""

    def __init__(self, launch: Launch) -> None:
        env, known = launch.env, homes(launch)
        folders = [env[name] for name in CACHE_FOLDERS if env.get(name)]
        folders += [f"{known['hugging face']}/{name}" for name in ("xet", "modules")]
        # A cache that is set to a folder as wide as these would hide real inputs.
        self._wide = [*known.values(), "/tmp"]
        self._caches = self._prefixes(folders)
        self._ours = {
            f"{it}/" for path in launch.own_folders for it in (path, os.path.realpath(path))
        }
        temporary = {"/tmp", env.get("RAY_TMPDIR") or launch.temporary}
        self._ray = tuple(f"{os.path.normpath(folder)}/ray/" for folder in temporary)
        self._credentials = {env[name] for name in CREDENTIAL_FILES if name in env}
        self._ignored = [it for pattern in launch.ignore for it in _patterns(pattern, known)]

    def why(self, path: str, *, written: bool = False, code: bool = False) -> str | None:
        """A file that is named like a log is one only if the engine has `written` to it."""
        if why := self._place(path):
            return why
        if written and re.search(_LOG, path):
            return LOG
        if code:
            return None
        if any(fnmatch.fnmatchcase(path, pattern) for pattern in self._ignored):
            return IGNORED
        known = path in self._credentials or re.search(_CREDENTIAL, path)
        return CREDENTIAL if known and "-packages/" not in path else None

    def is_cache(self, path: str) -> bool:
        return self._place(path) is not None

    def _place(self, path: str) -> str | None:
        if path.startswith(f"{ROOTS_DIR}/") and not path.startswith(f"{ROOTS_DIR}/."):
            path = path.removeprefix(ROOTS_DIR)
        elif re.match(_HOST, path):
            return HOST
        elif self._is_ours(f"{path}/"):
            return OURS
        elif f"{path}/".startswith(self._caches):  # one volume may serve for models too
            return None if re.search(_MODEL_FILE, path) else CACHE
        elif f"{path}/".startswith(self._ray) and "/runtime_resources/" not in path:
            return HOST
        return CACHE if re.search(_CACHE, path) else None

    def _is_ours(self, path: str) -> bool:
        return any(path.startswith(it) and re.match(_OURS, path[len(it) :]) for it in self._ours)

    def _prefixes(self, folders: list[str]) -> tuple[str, ...]:
        both = {*map(os.path.normpath, folders), *map(os.path.realpath, folders)}
        prefixes = (f"{folder.rstrip('/')}/" for folder in both)
        return tuple(it for it in prefixes if not any(f"{w}/".startswith(it) for w in self._wide))


def _patterns(pattern: str, known: dict[str, str]) -> list[str]:
    """An entry of `ignore` as patterns for whole paths. It covers what a folder holds too."""
    if pattern.startswith("~/"):
        pattern = os.path.join(_literal(known["home"]), pattern[2:])
    elif not pattern.startswith("*"):
        pattern = os.path.join(_literal(known["cwd"]), pattern)
    return [os.path.normpath(pattern), f"{os.path.normpath(pattern)}/*"]


def _literal(path: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", path)
