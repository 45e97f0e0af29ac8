"""Prepares a Python process for a dump, and adapts a restored copy of it to the new launch."""

import ctypes
import gc
import os
import re
import sys

from ray_ckpt.inputs.inside import kept, recorder
from ray_ckpt.lifecycle.inside import generators, proc_environ, prometheus, psutil_handles, sqlite
from ray_ckpt.node import libc

# For each environment variable that differs, its value at capture and now. None means unset.
Changes = dict[str, tuple[str | None, str | None]]

# A private, anonymous area in /proc/self/smaps: its start, its end, its used KiB and its flags.
_AREA = re.compile(
    r"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\]|\[anon:.*\])?\n"
    r"(?:.*\n)*?Anonymous: +(\d+).*\n(?:.*\n)*?VmFlags:(.*)",
    re.MULTILINE,
)
_HUGE_PAGE = 2 << 20
_DENSE = 0.8  # the share of an area that must be in use, or huge pages would waste too much RAM


def prepare_for_dump() -> None:
    """Drop what a copy should not inherit."""
    gc.collect()  # garbage may have files and connections open
    sqlite.list_databases()
    psutil_handles.list_handles()
    for stream in (sys.stdout, sys.stderr):  # or every copy would print the buffered text again
        if stream and not stream.closed:
            stream.flush()


def shrink() -> None:
    """Give freed memory back, so that it is not saved. Call it after the steps that allocate."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    _advise_huge_pages()


def _advise_huge_pages() -> None:
    """Ask for huge pages. CRIU keeps that setting, so a restore takes 512 times fewer faults."""
    with open("/proc/self/smaps", errors="replace") as smaps:
        areas = _AREA.findall(smaps.read())
    madvise = ctypes.CDLL(None).madvise
    for first, last, resident_kib, flags in areas:
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        dense = int(resident_kib) << 10 >= _DENSE * size >= _DENSE * _HUGE_PAGE
        if dense and "nh" not in flags.split():  # "nh": the program has asked for small pages
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), libc.MADV_HUGEPAGE)


def adopt_launch(
    changes: Changes, umasks: tuple[int, int], nonce: bytes, stop_recording: bool
) -> set[tuple[bytes, str, str]]:
    """Give this copy the new launch's environment and umask, its own files, and new seeds.

    `umasks` are those of the captured launch and of this one. `nonce` is random, and is the same
    for all processes of one copy. Returns the reads that may have got a replaced value, since the
    program's threads are running already.
    """
    kept.update_copies(changes)
    proc_environ.update(changes)
    early_reads = recorder.reads_of(_replace_variables(changes))
    if stop_recording:
        recorder.stop()
    if handlers := sys.modules.get("wsgiref.handlers"):  # it gives each request this copy
        handlers.BaseHandler.os_environ.clear()
        handlers.BaseHandler.os_environ.update(handlers.read_environ())
    if umasks[0] != umasks[1] and (own := os.umask(umasks[1])) != umasks[0]:
        os.umask(own)  # the program set its own umask, so put that back
    # These modules remember the name and the MAC address of the host that made the snapshot.
    for module, cache in (("platform", "_uname_cache"), ("uuid", "_node")):
        if hasattr(sys.modules.get(module), cache):
            setattr(sys.modules[module], cache, None)
    prometheus.open_files()
    sqlite.adopt_databases()
    psutil_handles.renew_handles()
    generators.reseed(nonce)
    return early_reads


def _replace_variables(changes: Changes) -> set[str]:
    """Give the variables their new values, and return the names of those that were replaced."""
    values = vars(os.environ)["_data"]  # a read of os.environ itself would be recorded
    replaced = set()
    for name, (old, new) in changes.items():
        if values.get(os.fsencode(name)) != (None if old is None else os.fsencode(old)):
            continue  # the program set this one itself
        if new is None:
            del os.environ[name]
        else:
            os.environ[name] = new
        replaced.add(name)
    return replaced
