"""Starts and stops the recording in a Python process.

It logs what the preloaded library cannot see or interpret: reads of os.environ, the searches of the
import system, questions about the machine, and requests to the Hugging Face hub. A snapshot is
dumped while recording is still on, so each restored copy must call `stop`.
"""

from __future__ import annotations

import _frozen_importlib_external as _external
import os
import resource
import socket
import sys

from ray_ckpt.inputs.inside import callers, entropy, environment, http_requests, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

_METADATA_READERS = ("importlib.metadata", "importlib_metadata", "pkg_resources")
_HOST_NAME_WORDS = {"gethostname", "getfqdn", "nodename", "node"}
_PRINTERS = {"print", "debug", "info", "warning"}
# The functions whose results differ between launches, under the names that inputs.facts uses.
_FACTS = {
    "cores": [(os, "sched_getaffinity")],
    "processors": [(os, "cpu_count")],
    "umask": [(os, "umask")],
    "priority": [(os, "getpriority"), (os, "nice")],
    "resource limits": [(resource, "getrlimit")],
    "host name": [(os, "uname"), (socket, "gethostname")],
}


def start() -> None:
    """Begin to record, if this process belongs to a capture that has not ended."""
    folder = os.environ.get(log.FOLDER_VARIABLE)
    if log.folder or not folder or not os.path.isdir(folder):
        return
    log.folder = folder
    log.write(log.STARTED, "")
    for name, module in list(sys.modules.items()):
        if "." not in name and getattr(getattr(module, "__spec__", None), "has_location", False):
            log.write(log.IMPORTED, name)
    sys._ray_ckpt_stacks = {}  # type: ignore[attr-defined]  # native/trace/stacks.c fills it
    environment.watch()
    entropy.watch()
    http_requests.watch()
    _watch_imports()
    for fact, functions in _FACTS.items():
        for module, name in functions:
            _watch_fact(fact, module, name)


def survey() -> None:
    """Before a dump: log which data files were needed, and what the user's objects have kept."""
    if log.folder:
        from ray_ckpt.inputs.inside import kept, necessity

        stacks = vars(sys).pop("_ray_ckpt_stacks", {})
        own_code = kept.log_values()
        necessity.log_verdicts(stacks, own_code)
        log.forget_logged()  # or each restored copy would spend time on freeing these records


def start_afresh() -> None:
    """In a copy: log what is read from now on, even if initialisation has read it before."""
    log.forget_logged()
    _call_library("ray_ckpt_record_afresh")


def reads_of(names: Collection[str]) -> set[tuple[bytes, str, str]]:
    """In a copy, before `stop`: the events since `survey` that may have read these variables."""
    import ctypes

    found = {
        (kind, name, base)
        for kind, name, base in log.logged()
        if kind in (log.SCANNED, log.SETTING)
        or (kind in (log.VARIABLE, log.OWN_VARIABLE) and name in names)
    }
    library = ctypes.CDLL(None)
    if was_read := getattr(library, "ray_ckpt_was_read", None):
        found.update((log.VARIABLE, name, "") for name in names if was_read(os.fsencode(name)))
        if library.ray_ckpt_was_exposed():
            found.add((log.EXPOSED, "", ""))
    return found


def stop() -> None:
    log.end()
    _call_library("ray_ckpt_stop_recording")
    vars(sys).pop("_ray_ckpt_stacks", None)
    environment.enumerated.clear()
    os.environ.pop(log.FOLDER_VARIABLE, None)


def _call_library(name: str) -> None:
    import ctypes

    if function := getattr(ctypes.CDLL(None), name, None):
        function()


def loaded_libraries() -> list[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.rstrip(b"\n").split(None, 5) for line in maps]
    return sorted({row[5] for row in rows if len(row) == 6 and b"x" in row[1]})


def _watch_fact(fact: str, module: Any, name: str) -> None:
    def note(*_: Any, **__: Any) -> None:
        if callers.on_users_behalf():
            log.write(log.OWN_FACT, fact)
            if fact == "host name" and _uses_host_name():
                log.write(log.USED_HOST_NAME, "")

    log.replace(module, name, log.Watched(getattr(module, name), note))


def _uses_host_name() -> bool:
    """Whether the user's line of code uses the host name, and does not just print it.

    A line that calls uname only for another of its fields does not use it.
    """
    import dis

    frame = next(filter(callers.is_own, callers.frames()))
    instructions = dis.get_instructions(frame.f_code)
    on_line = (it for it in instructions if it.positions and it.positions.lineno == frame.f_lineno)
    names = {it.argval for it in on_line if it.opcode in dis.hasname}
    return bool(names & _HOST_NAME_WORDS) and not names & _PRINTERS


def _watch_imports() -> None:
    finder: Any = _external.FileFinder
    find = finder.find_spec
    fill = finder._fill_cache

    def find_spec(self: Any, fullname: str, target: Any = None) -> Any:
        package, _, name = fullname.rpartition(".")
        if not package:
            log.write(log.IMPORTED, name)
        log.write(log.SEARCHED, name, self.path)
        return find(self, fullname, target)

    def _fill_cache(self: Any) -> None:
        log.write(log.FOR_IMPORT, self.path, once=False)
        fill(self)

    log.replace(finder, "find_spec", find_spec)
    log.replace(finder, "_fill_cache", _fill_cache)
    log.replace(os, "listdir", log.Watched(os.listdir, _note_listing))
    os.supports_fd.add(os.listdir)


def _note_listing(path: Any = None) -> None:
    """Log that a listing is a search for installed packages, so that other entries do not count."""
    caller = callers.module(next(callers.frames(), None))
    if isinstance(path, str) and caller.startswith(_METADATA_READERS):
        log.write(log.FOR_METADATA, path, once=False)
