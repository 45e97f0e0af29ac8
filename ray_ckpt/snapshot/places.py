"""What kind of place a path is in: installed software, data, or nothing that a result rests on."""

import os
import re
import sys
from collections.abc import Mapping

from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch
from ray_ckpt.snapshot.variables import COMPILE_CACHES, is_credential

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_LIBRARY = re.compile(r"\.so(\.\d[\w.]*)?$")
_SYSTEM = re.compile(
    r"(/usr|/usr/local)?/(lib|lib32|lib64|libexec|bin|sbin)/|/usr/local/(cuda[^/]*|nvidia)/"
    r"|/usr/share/(locale|zoneinfo)/|/nix/store/|.*/(site|dist)-packages/"
)
_HOST = re.compile(
    r"/(proc|sys|dev(?!/shm/)|dev/shm/(\.ray-ckpt|\.?tmp)|var/log|etc/ssl/certs)(/|$)"
    r"|(/var)?/run/(systemd|nscd|udev|lock|nvidia-\w+)(/|$)"
    r"|/etc/(resolv\.conf|hosts|hostname|host\.conf|machine-id|mtab|passwd|group|ld\.so\.cache)$"
    r"|/var/lib/dbus/machine-id$"
)
_CACHE = re.compile(
    r"/(__pycache__|\.triton|\.nv|\.tilelang|\.deep_gemm|\.ccache|torchinductor_[^/]*"
    r"|torch_extensions|torch_compile_cache|\.locks|\.no_exist|huggingface/(xet|download)"
    r"|\.cache/(flashinfer|triton|torch/(kernels|inductor)|sglang|vllm|deep_gemm|tvm-ffi|ccache"
    r"|matplotlib|fontconfig|pip|uv|outlines|numba|ray-ckpt))(/|$)"
    r"|/huggingface/\.[^/]*$|/models--[^/]*/(trees(/|$)|snapshots$)"
    r"|\.(log(\.\d+)?|lock|incomplete)$|/nohup\.out$"
)
_MODEL_FILE = re.compile(
    r"\.(safetensors|bin|pth?|gguf|onnx|ckpt|np[yz]|model|ya?ml)$|/models--[^/]*/(refs|snapshots)/"
    r"|/(\w+_)?(config|tokenizer|vocab)\.json$"
)
_CREDENTIAL_FOLDER = re.compile(r"/(\.?secrets|\.aws|\.azure|\.ssh|\.kube|\.config/gcloud)(/|$)")
_CREDENTIAL_FILE = re.compile(
    r"([._]netrc|\.git-credentials|stored_tokens|.*\.(pem|crt|jwt)|tls\.key)"
)


def own_code() -> list[str]:
    """The folders of ray-ckpt that make and restore snapshots. The lookup key covers them."""
    parts = ("engine", "gpu", "native", "process", "snapshot")
    return [PACKAGE, *(os.path.join(PACKAGE, part) for part in parts)]


def is_library(path: str) -> bool:
    return _LIBRARY.search(path) is not None


def is_system(path: str) -> bool:
    """Whether a package manager has put it there."""
    return _SYSTEM.match(path) is not None


def is_installed(path: str, launch: Launch) -> bool:
    """Whether another node with the same software has this file, unlike data and caches."""
    prefixes = {sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(launch.argv[0]))}
    folders = [f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64")]
    folders += [PACKAGE, ROOTS_DIR, *launch.roots.values()]
    vendored = path.startswith(("/usr/", "/opt/")) and is_library(path)
    if vendored:  # unless it is where libraries are looked for, it may be a compiler's output
        lists = (launch.env.get(name, "") for name in ("PYTHONPATH", "LD_LIBRARY_PATH"))
        entries = [*launch.sys_path, *":".join(lists).split(":")]
        folders += [entry.rstrip("/") for entry in entries if entry.strip("/")]
    return bool(
        _SYSTEM.match(path)
        or (vendored and re.search(r"/lib(64)?/", path))
        or path.startswith(tuple(f"{folder}/" for folder in folders))
    ) and not Noise(launch)(os.path.normpath(path))


def homes(launch: Launch) -> dict[str, str]:
    """Folders that may be elsewhere in another launch, and that programs find their data by."""
    env = launch.env
    home = env.get("HOME") or os.path.expanduser("~")
    cache = env.get("XDG_CACHE_HOME") or f"{home}/.cache"
    hugging_face = env.get("HF_HOME") or f"{cache}/huggingface"
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
    in_root = launch.inside(launch.cwd) != launch.cwd
    found = {
        "cwd": launch.cwd if in_root else os.path.realpath(launch.cwd),
        "home": home,
        "cache": cache,
        "config": env.get("XDG_CONFIG_HOME") or f"{home}/.config",
        "data": env.get("XDG_DATA_HOME") or f"{home}/.local/share",
        "hugging face": hugging_face,
        "hub": hub,
        "torch": env.get("TORCH_HOME") or f"{cache}/torch",
    }
    for name, folder in found.items():
        folder = home + folder[1:] if folder.startswith("~/") else folder
        found[name] = launch.inside(os.path.normpath(os.path.join(launch.cwd, folder)))
    return found


class Noise:
    """Tells paths that are never inputs: the host's own files, caches, logs and credentials."""

    def __init__(self, launch: Launch) -> None:
        env, known = launch.env, homes(launch)
        folders = [env[name] for name in COMPILE_CACHES if env.get(name)]
        folders += [f"{known['hugging face']}/{name}" for name in ("xet", "modules")]
        # A cache that is set to a folder as wide as these would hide real inputs.
        wide = [*known.values(), "/tmp"]
        folders = [*map(os.path.normpath, folders), *map(os.path.realpath, folders)]
        self._caches = tuple(
            f"{folder}/"
            for folder in folders
            if not any(f"{other}/".startswith(f"{folder.rstrip('/')}/") for other in wide)
        )
        temporary = {"/tmp", env.get("RAY_TMPDIR") or env.get("TMPDIR") or "/tmp"}
        self._ray = tuple(f"{os.path.normpath(folder)}/ray/" for folder in temporary)
        self._credentials = _credential_files(env)

    def __call__(self, path: str) -> bool:
        """`path` is absolute and normal."""
        if path.startswith(f"{ROOTS_DIR}/"):
            path = path.removeprefix(ROOTS_DIR)
        elif _HOST.match(path):
            return True
        elif f"{path}/".startswith(self._caches):
            return not _MODEL_FILE.search(path)  # one volume may serve for both
        elif os.path.dirname(path) == "/dev/shm":  # only the host's folders show in the sandbox
            return not os.path.isdir(path)
        elif f"{path}/".startswith(self._ray) and "/runtime_resources/" not in path:
            return True
        if _CACHE.search(path):
            return True
        if path.endswith(".py") or is_library(path) or _SYSTEM.match(path):
            return False
        name = os.path.basename(path)
        stem = re.sub(r"\.(txt|json)$", "", name)
        return bool(
            path in self._credentials
            or _CREDENTIAL_FOLDER.search(path)
            or _CREDENTIAL_FILE.fullmatch(name)
            or is_credential(re.sub(r"[.-]", "_", stem))
        )


def _credential_files(env: Mapping[str, str]) -> set[str]:
    return {value for name, value in env.items() if is_credential(name) and value.startswith("/")}
