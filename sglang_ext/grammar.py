"""A description of the installed SGLang's parser, which takes seconds to import.

It is derived once for each installation, and kept in the node cache and in the store.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash

from ray_ckpt import __version__, settings
from ray_ckpt.errors import ConfigError
from ray_ckpt.store.repository import Repository
from sglang_ext.errors import Declined

DESCRIBE = [sys.executable, "-P", "-m", "sglang_ext.inside.describe"]


class Flag(msgspec.Struct, array_like=True, gc=False):
    dest: str
    nargs: int | str | None
    type: str | None = None  # the converter's name; None if the action does more than store
    choices: list[str] | None = None
    sets: dict[str, Any] | None = None  # the effect of a flag that takes no value
    rejected: bool = False  # --help, and flags that were removed


class Grammar(msgspec.Struct):
    flags: dict[str, Flag]  # by each of their spellings
    defaults: dict[str, Any]
    config_switches: list[str]
    config_refused: list[str]


def installation() -> str:
    """SGLang's folder, found without importing it."""
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:
        raise ConfigError(
            f"SGLang is not installed for {sys.executable}. Run: pip install 'ray-ckpt[sglang]'"
        )
    return os.path.dirname(spec.origin)


def version() -> str:
    for line in _read(os.path.join(installation(), "_version.py")).decode().splitlines():
        if line.startswith("__version__ ="):
            return line.rpartition("=")[2].strip(" '\"")
    return "of unknown version"


def load(options: settings.Options, announce: Callable[[str], None]) -> Grammar:
    name = f"sglang-flags-{_fingerprint()}"
    path = os.path.join(settings.cache_dir(), f"{name}.json")
    if grammar := _decode(_read(path)):
        return grammar
    repo = Repository(options.effective_store, options.storage_options)
    data = repo.note(name) or b""
    if not (grammar := _decode(data)):
        announce("Reading this SGLang's flags, once")
        data = _derive()
        grammar = msgspec.json.decode(data, type=Grammar)
        repo.keep_note(name, data)
    _keep(path, data)
    return grammar


def _fingerprint() -> str:
    """By content: a checkout changes its flags without changing its version."""
    folder = installation()
    paths = [os.path.join(folder, name) for name in ("_version.py", "srt/server_args.py")]
    with contextlib.suppress(OSError), os.scandir(f"{folder}/srt/arg_groups/fields") as entries:
        paths += sorted(entry.path for entry in entries if entry.name.endswith(".py"))
    paths.append(os.path.join(os.path.dirname(__file__), "inside", "describe.py"))
    return xxhash.xxh3_64_hexdigest(b"".join([__version__.encode(), *map(_read, paths)]))


def _derive() -> bytes:
    import subprocess
    import tempfile

    with tempfile.TemporaryFile() as out:
        done = subprocess.run(
            [*DESCRIBE, "describe", str(out.fileno())],
            pass_fds=[out.fileno()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode != 0:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Declined(f"Cannot read the flags of SGLang {version()}: {last}.")
        out.seek(0)
        return out.read()


def _decode(data: bytes) -> Grammar | None:
    try:
        return msgspec.json.decode(data, type=Grammar)
    except ValueError:
        return None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _keep(path: str, data: bytes) -> None:
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:  # the next launch asks the store again
        with contextlib.suppress(OSError):
            os.unlink(partial)
