"""Tells from a path what kind of file it is, such as installed software, weights or hub data."""

import functools
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.own_code import PACKAGE
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch

_LIBRARY = re.compile(r"\.so(\.\d[\w.]*)?$")
_SYSTEM = re.compile(
    r"(/usr|/usr/local)?/(lib|lib32|lib64|libexec|bin|sbin)/|/usr/local/(cuda[^/]*|nvidia)/"
    r"|/usr/share/(locale|zoneinfo)/|/nix/store/|.*/(site|dist)-packages/"
)
_IN_HUB = (
    r"/(models|datasets|spaces)--[^/]+(/(refs|snapshots|blobs|trees|\.no_exist)(/|$)|/?$)"
    r"|/blobs/[0-9a-f]{2}/[0-9a-f]{64}$"  # the files that repositories share
)
_WEIGHTS = r"\.(safetensors|bin|pth?|gguf|onnx|ckpt|np[yz]|h5|engine|plan|model)$|/tokenizer\.json$"
_LARGEST_SETTINGS = 1 << 20  # a larger file is taken for weights


def is_library(path: str) -> bool:
    return _LIBRARY.search(path) is not None


def is_system(path: str) -> bool:
    """Whether the path is in a folder that a package manager fills."""
    return _SYSTEM.match(path) is not None


def in_hub(path: str) -> bool:
    """Whether the path is in a repository's folder of a Hugging Face cache, in any location."""
    return ("--" in path or "/blobs/" in path) and re.search(_IN_HUB, path) is not None


def is_weights(path: str, size: int) -> bool:
    return size > _LARGEST_SETTINGS or re.search(_WEIGHTS, path) is not None


def is_software(path: str, launch: Launch) -> bool:
    """Whether the path belongs to an installed package, and not to the user's project or data."""
    if is_system(path) or re.search(r"^/usr/include/|/node_modules/|/pyvenv\.cfg$", path):
        return True
    toolkit = launch.env.get("CUDA_HOME") or launch.env.get("CUDA_PATH") or ""
    return path.startswith(_software_folders(launch.cwd, tuple(launch.sys_path), toolkit))


@functools.cache
def _software_folders(cwd: str, sys_path: tuple[str, ...], toolkit: str) -> tuple[str, ...]:
    """The folders of Python and of the CUDA toolkit, and those filled by `pip install --target`."""
    prefixes = {sys.prefix, sys.base_prefix}
    if toolkit:
        prefixes |= {os.path.normpath(toolkit), os.path.realpath(toolkit)}
    parts = ("bin", "lib", "lib64", "include", "ssl", "nvvm", "targets")
    folders = [f"{prefix}/{part}/" for prefix in prefixes for part in parts]
    for folder in sys_path:
        with suppress(OSError):
            if folder != cwd and any(name.endswith(".dist-info") for name in os.listdir(folder)):
                folders.append(f"{folder}/")
    return tuple(folders)


def is_installed(path: str, launch: Launch, exclusions: Exclusions) -> bool:
    """Whether another node with the same software has this file, unlike data and caches."""
    if path.startswith(f"{ROOTS_DIR}/."):  # the host's own /dev/shm
        return False
    prefixes = {sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(launch.argv[0]))}
    folders = [f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64")]
    folders += [PACKAGE, ROOTS_DIR, *launch.roots.values()]
    vendored = path.startswith(("/usr/", "/opt/")) and is_library(path)
    if vendored:  # it counts only on a search path; elsewhere it may be a compiler's output
        lists = (launch.env.get(name, "") for name in ("PYTHONPATH", "LD_LIBRARY_PATH"))
        entries = [*launch.sys_path, *":".join(lists).split(":")]
        folders += [entry.rstrip("/") for entry in entries if entry.strip("/")]
    return bool(
        _SYSTEM.match(path)
        or (vendored and re.search(r"/lib(64)?/", path))
        or path.startswith(tuple(f"{folder}/" for folder in folders))
    ) and not exclusions.is_exempt_location(os.path.normpath(path))


def ancestors(path: str) -> list[str]:
    """The folders above a path, from its parent up to the root."""
    found = []
    while (parent := os.path.dirname(path)) != path:
        found.append(parent)
        path = parent
    return found


def with_ancestors(paths: Iterable[str]) -> set[str]:
    return {it for path in paths for it in (path, *ancestors(path))}


def status(path: str | bytes, follow: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except OSError:
        return None


def shown(path: str | bytes) -> str:
    """A path for a message, with escapes for any bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def temporary_path_in(folder: str) -> str:
    """A new path for something that is moved or linked to its own path once it is complete."""
    return os.path.join(folder, f".ray-ckpt-{os.urandom(6).hex()}.incomplete")
