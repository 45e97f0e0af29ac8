"""Runs in each process of an engine, to make a restored copy differ where it must."""

import ctypes
import gc
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from ray_ckpt.engine.agent import environment_at_start

Changes = dict[str, tuple[str | None, str | None]]
Generator = tuple[Callable[[], Any], Callable[[Any], object], Callable[[int], object]]

_AREA = re.compile(
    r"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\]|\[anon:.*\])?\n"
    r"(?:.*\n)*?Anonymous: +(\d+).*\n(?:.*\n)*?VmFlags:(.*)",
    re.MULTILINE,
)
_HUGE_PAGE = 2 << 20
_DENSE = 0.8  # a sparser area would grow too much

_put_back: list[tuple[Callable[[Any], object], Any]] = []


def shrink() -> None:
    """Before a dump: let go of garbage, and of the files and connections that it holds."""
    gc.collect()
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
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def environment_changes(now: dict[str, str]) -> Changes:
    """In the main process: the old and new value of each variable in which the launches differ."""
    then = environment_at_start
    return {k: (then.get(k), now.get(k)) for k in {*then, *now} if then.get(k) != now.get(k)}


def adopt(changes: Changes, nonce: bytes) -> None:
    for name, (old, new) in changes.items():
        if os.environ.get(name) != old:
            continue  # the program set this one itself
        if new is None:
            del os.environ[name]
        else:
            os.environ[name] = new
    _reseed(nonce)


def _reseed(nonce: bytes) -> None:
    # Seeds follow from the old state, so ranks that were in step stay in step, and others apart.
    for get_state, _, seed in _generators():
        seed(int.from_bytes(hashlib.sha256(nonce + _as_bytes(get_state())).digest()[:7]))
    if (torch := sys.modules.get("torch")) and not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch.initial_seed())  # takes effect if CUDA starts later
    if tempfile := sys.modules.get("tempfile"):
        tempfile._name_sequence = None  # type: ignore[attr-defined]
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)


def keep_generators() -> None:
    """Before the canary, which may set a seed. A seed from `after_restore` must outlast it."""
    _put_back[:] = [(set_state, get_state()) for get_state, set_state, _ in _generators()]


def put_back_generators() -> None:
    while _put_back:
        set_state, state = _put_back.pop()
        set_state(state)


def _generators() -> list[Generator]:
    found: list[Generator] = []
    if random := sys.modules.get("random"):
        found.append((random.getstate, random.setstate, random.seed))
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state, lambda n: numpy.seed(divmod(n, 1 << 32))))
    if torch := sys.modules.get("torch"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            found.append((generator.get_state, generator.set_state, generator.manual_seed))
    return found


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, tuple):
        return b"".join(
            _as_bytes(part) if hasattr(part, "tolist") else repr(part).encode() for part in state
        )
    return repr(state.tolist() if hasattr(state, "tolist") else state).encode()
