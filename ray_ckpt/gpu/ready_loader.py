"""Keeps one loader ready for all of an owner's sleeping engines, so a wake need not start one.

The loader has a CUDA context while any of those engines is on standby. After a job that succeeds it
can be used again. After one that fails or is cancelled it is ended, which frees all its memory.
"""

import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from ray_ckpt.gpu.loader_client import LoaderClient, LoaderProcess

Key = frozenset[tuple[str, str]]

# Seconds before a ready loader makes its context. In a swap, another engine wakes right after this
# one sleeps, and the driver would make that wake wait while our context is being made.
_CONTEXT_DELAY = 0.4

_mutex = threading.Lock()
_wanted: Counter[tuple[Key, bool]] = Counter()  # by GPUs, and whether with a context
_wanted_gpus: Counter[tuple[Key, str]] = Counter()  # where those contexts are, by UUID
_ready: dict[Key, LoaderClient] = {}
_working: Counter[Key] = Counter()


@contextmanager
def kept(env: Mapping[str, str], with_context: bool, gpus: Collection[str]) -> Iterator[None]:
    """Keep a loader ready for this environment's GPUs until the last such block has been left.

    `gpus` are the UUIDs of those that it will fill.
    """
    contexts = [(_key(env), uuid) for uuid in gpus if with_context]
    with _mutex:
        _wanted[_key(env), with_context] += 1
        _wanted_gpus.update(contexts)
    try:
        _update(env)
        yield
    finally:
        with _mutex:
            _wanted[_key(env), with_context] -= 1
            _wanted_gpus.subtract(contexts)
        _update(env)


def _update(env: Mapping[str, str]) -> None:
    """Start, prepare or end the ready loader, as is wanted now."""
    key = _key(env)
    with _mutex:
        needs_context = _wanted[key, True]
        is_wanted = needs_context or _wanted[key, False]
        if key in _ready and not (needs_context if _ready[key].has_context else is_wanted):
            _ready.pop(key).close_in_background()
        if is_wanted and key not in _ready and not _working[key]:
            with suppress(OSError):  # then the wake starts one
                _ready[key] = LoaderClient(env)
                _ready[key].wait_for_job()
        if needs_context and key in _ready:
            gpus = [uuid for of_key, uuid in +_wanted_gpus if of_key == key]
            _ready[key].make_context(_CONTEXT_DELAY, gpus)


def take(env: Mapping[str, str]) -> LoaderClient:
    """The ready loader, or else a new one. Call `give_back` when its job is over."""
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
    """Keep the loader if one is wanted, or end it. After a failure, wait until it has ended."""
    if not succeeded:
        loader.close()
    with _mutex:
        _working[key := _key(env)] -= 1
        if succeeded and _wanted[key, True] and key not in _ready:
            loader.send(LoaderProcess.finish)
            _ready[key] = loader
        elif succeeded:
            loader.close_in_background()
    _update(env)


def _key(env: Mapping[str, str]) -> Key:
    return frozenset(item for item in env.items() if item[0].startswith(("CUDA_", "LD_LIBRARY")))
