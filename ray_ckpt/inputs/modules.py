"""Finds where a launch would get top-level modules and programs from, without loading them."""

import os
from collections.abc import Iterable
from importlib.machinery import BYTECODE_SUFFIXES, EXTENSION_SUFFIXES, SOURCE_SUFFIXES

from ray_ckpt.inputs.homes import homes
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.snapshot.launch import Launch

SUFFIXES = (*EXTENSION_SUFFIXES, *SOURCE_SUFFIXES, *BYTECODE_SUFFIXES)  # in Python's order
_LIKELY_FIRST = (*SOURCE_SUFFIXES, *EXTENSION_SUFFIXES, *BYTECODE_SUFFIXES)


def search_path(launch: Launch) -> list[str]:
    """The launch's sys.path, in absolute paths of the host."""
    entries = (os.path.join(launch.cwd, launch.outside(entry)) for entry in launch.sys_path)
    return list(dict.fromkeys(map(os.path.normpath, entries)))


def search_path_inside(launch: Launch) -> list[bytes]:
    return [os.fsencode(launch.inside(folder)) for folder in search_path(launch)]


def movable_folders(launch: Launch) -> list[str]:
    """The homes and sys.path, as the sandbox sees them. Another launch may have them elsewhere."""
    return [*homes(launch).values(), *map(launch.inside, search_path(launch))]


def locate(names: Iterable[str], launch: Launch) -> dict[str, list[bytes]]:
    """The file or folder of each module, as the sandbox sees it.

    A module that is not found has none, and a namespace package may have several.
    """
    found: dict[str, list[bytes]] = {name: [] for name in names}
    wanted = set(found)
    for folder in search_path(launch):
        entries = _entries(folder)
        inside = launch.inside(folder).rstrip("/")
        for name in wanted.intersection([entry.partition(".")[0] for entry in entries]):
            base = f"{folder}/{name}"
            if name in entries and _is_package(base, name, entries):
                entry = name
            else:
                entry = next((name + end for end in SUFFIXES if name + end in entries), "")
            if entry:
                found[name] = [os.fsencode(f"{inside}/{entry}")]
                wanted.remove(name)
            elif name in entries and os.path.isdir(base):
                found[name].append(os.fsencode(f"{inside}/{name}"))
    return found


def program_path(launch: Launch) -> list[str]:
    entries = launch.env.get("PATH", os.defpath).split(":")
    return [os.path.normpath(os.path.join(launch.cwd, entry)) for entry in entries]


def locate_programs(names: Iterable[str], launch: Launch) -> dict[str, bytes]:
    """The file that PATH leads to for each name, as the sandbox sees it. Empty if none."""
    folders = program_path(launch)
    found = {}
    for name in names:
        paths = (f"{folder}/{name}" for folder in folders)
        path = next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)
        found[name] = os.fsencode(launch.inside(stable(os.path.realpath(path)))) if path else b""
    return found


def _is_package(base: str, name: str, entries: set[str]) -> bool:
    if f"{name}/" in entries:  # in an archive
        return True
    return any(os.access(f"{base}/__init__{end}", os.F_OK) for end in _LIKELY_FIRST)


def _entries(folder: str) -> set[str]:
    """The names in a folder or zip archive. An archive's folders also appear with a final "/"."""
    try:
        return set(os.listdir(folder))
    except NotADirectoryError:
        import zipfile

        try:
            with zipfile.ZipFile(folder) as archive:
                tops = [name.partition("/") for name in archive.namelist()]
        except (OSError, zipfile.BadZipFile):
            return set()
        return {top for top, _, _ in tops} | {top + slash for top, slash, _ in tops}
    except OSError:
        return set()
