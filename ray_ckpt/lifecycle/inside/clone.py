"""Runs in each process of an engine, to make a restored copy differ where it must."""

import ctypes
import gc
import os
import re
import sys

from ray_ckpt.inputs.inside import kept, recorder
from ray_ckpt.lifecycle.inside import generators, prometheus, sqlite
from ray_ckpt.node import libc

Changes = dict[str, tuple[str | None, str | None]]

_AREA = re.compile(
    r"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\]|\[anon:.*\])?\n"
    r"(?:.*\n)*?Anonymous: +(\d+).*\n(?:.*\n)*?VmFlags:(.*)",
    re.MULTILINE,
)
_HUGE_PAGE = 2 << 20
_DENSE = 0.8  # a sparser area would grow too much


def shrink() -> None:
    """Before a dump: collect garbage, which may hold files and connections."""
    gc.collect()
    sqlite.list_databases()
    for stream in (sys.stdout, sys.stderr):  # or every clone would print it again
        if stream and not stream.closed:
            stream.flush()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    _advise_huge_pages()


def _advise_huge_pages() -> None:
    """The advice survives CRIU, and spares the page fill 511 of every 512 faults."""
    with open("/proc/self/smaps", errors="replace") as smaps:
        areas = _AREA.findall(smaps.read())
    madvise = ctypes.CDLL(None).madvise
    for first, last, resident_kib, flags in areas:
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        dense = int(resident_kib) << 10 >= _DENSE * size >= _DENSE * _HUGE_PAGE
        if dense and "nh" not in flags.split():  # or the program has asked for small pages
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), libc.MADV_HUGEPAGE)


def adopt(changes: Changes, umasks: tuple[int, int], nonce: bytes, stop_recording: bool) -> None:
    """Each pair holds the value of the captured launch, then that of this one."""
    if stop_recording:
        recorder.stop()
    kept.update_copies(changes)
    for name, (old, new) in changes.items():
        if os.environ.get(name) != old:
            continue  # the program set this one itself
        if new is None:
            del os.environ[name]
        else:
            os.environ[name] = new
    if umasks[0] != umasks[1] and (own := os.umask(umasks[1])) != umasks[0]:
        os.umask(own)
    for module, cache in (("platform", "_uname_cache"), ("uuid", "_node")):  # facts of the host
        if hasattr(sys.modules.get(module), cache):
            setattr(sys.modules[module], cache, None)
    prometheus.open_files()
    sqlite.adopt_databases()
    generators.reseed(nonce)
