"""Finds the NCCL library that an engine would load, without loading it."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

import xxhash

_NAME = "libnccl.so.2"
_SERVER_VARIABLES = ("VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH")
_HEAD_BYTES = 64 << 10  # the start of a library has its build id and the sizes of its segments


def find(env: Mapping[str, str]) -> str | None:
    """Return the path of the NCCL that this Python would use under `env`, if there is one."""
    return next(map(os.path.abspath, filter(os.path.isfile, _candidates(env))), None)


def identify(env: Mapping[str, str]) -> str:
    """Return text that differs between builds of NCCL, and is the same for copies of one build."""
    if path := find(env):
        with suppress(OSError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return f"{size} {xxhash.xxh3_128_hexdigest(file.read(_HEAD_BYTES))}"
    return "none"


def _candidates(env: Mapping[str, str]) -> Iterator[str]:
    """Yield paths in the order of their precedence."""
    preloaded = re.split("[ :]", env.get("LD_PRELOAD", ""))
    named = [env.get(variable, "") for variable in _SERVER_VARIABLES]
    named += [path for path in preloaded if os.path.basename(path).startswith("libnccl.so")]
    yield from (path for path in named if "/" in path)  # a bare name is searched for, as below
    # PyTorch's libraries name the nvidia-nccl wheel's folder in their RPATH, which comes first.
    for folder in filter(None, [*env.get("PYTHONPATH", "").split(":"), *sys.path]):
        yield os.path.join(folder, "nvidia/nccl/lib", _NAME)
    for folder in filter(None, env.get("LD_LIBRARY_PATH", "").split(":")):
        yield os.path.join(folder, _NAME)
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
        strings = map(os.fsdecode, cache.read().split(b"\0"))
        yield from [path for path in strings if path.endswith(f"/{_NAME}")]
