"""Keeps one loader ready for all of an owner's suspended engines, so a resume need not start one.

It has a CUDA context while one of those engines keeps its own. A job that succeeds returns the
loader. One that fails or is cancelled ends it, which frees its memory whatever state it was in.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ray_ckpt.gpu.loader.protocol import Orders
from ray_ckpt.gpu.loader_client import LoaderClient

Key = frozenset[tuple[str, str]]

# In a swap another engine wakes first, and the driver would keep it waiting for our context.
_CONTEXT_DELAY = 0.4

_mutex = threading.Lock()
_wanted: Counter[tuple[Key, bool]] = Counter()  # by GPUs, and whether with a context
_ready: dict[Key, LoaderClient] = {}
_working: Counter[Key] = Counter()


@contextmanager
def kept(env: Mapping[str, str], with_context: bool) -> Iterator[None]:
    """A loader for this environment's GPUs is ready, for as long as anyone is inside."""
    with _mutex:
        _wanted[_key(env), with_context] += 1
    try:
        _update(env)
        yield
    finally:
        with _mutex:
            _wanted[_key(env), with_context] -= 1
        _update(env)


def _update(env: Mapping[str, str]) -> None:
    """Start, prepare or end the ready loader, as is wanted now."""
    key = _key(env)
    with _mutex:
        needs_context, is_wanted = _wanted[key, True], _wanted[key, True] or _wanted[key, False]
        if key in _ready and not (needs_context if _ready[key].has_context else is_wanted):
            _ready.pop(key).close_in_background()
        if is_wanted and key not in _ready and not _working[key]:
            with suppress(OSError):  # then the resume starts one
                _ready[key] = LoaderClient(env)
                _ready[key].stand_by()
        if needs_context and key in _ready:
            _ready[key].make_context(_CONTEXT_DELAY)


def take(env: Mapping[str, str]) -> LoaderClient:
    """Call `give_back` afterwards."""
    with _mutex:
        loader = _ready.pop(_key(env), None)
    if loader and (loader.threads.error or loader.process.poll() is not None):
        loader.close()  # it was killed, or the GPU had no memory for it
        loader = None
    loader = loader or LoaderClient(env)
    with _mutex:
        _working[_key(env)] += 1
    return loader


def give_back(env: Mapping[str, str], loader: LoaderClient, succeeded: bool) -> None:
    """After a failure, it waits until the loader's memory is free."""
    if not succeeded:
        loader.close()
    with _mutex:
        _working[key := _key(env)] -= 1
        if succeeded and _wanted[key, True] and key not in _ready:
            loader.send(Orders.finish)
            _ready[key] = loader
        elif succeeded:
            loader.close_in_background()
    _update(env)


def _key(env: Mapping[str, str]) -> Key:
    return frozenset(item for item in env.items() if item[0].startswith(("CUDA_", "LD_LIBRARY")))
