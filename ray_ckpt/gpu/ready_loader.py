"""Keeps one loader ready for all of an owner's suspended engines, so a resume makes no context.

A job that succeeds returns the loader. One that fails or is cancelled ends it, which frees its
memory whatever state it was in, and a new one is started.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ray_ckpt.gpu.loader.protocol import Orders
from ray_ckpt.gpu.loader_client import LoaderClient

Key = frozenset[tuple[str, str]]

_mutex = threading.Lock()
_wanted: Counter[Key] = Counter()
_ready: dict[Key, LoaderClient] = {}


@contextmanager
def kept(env: Mapping[str, str]) -> Iterator[None]:
    """A loader for this environment's GPUs is ready, for as long as anyone is inside."""
    key = _key(env)
    with _mutex:
        _wanted[key] += 1
    try:
        start_if_wanted(env)
        yield
    finally:
        with _mutex:
            _wanted[key] -= 1
            unwanted = None if _wanted[key] else _ready.pop(key, None)
        if unwanted:
            unwanted.kill()
            threading.Thread(target=unwanted.reap, daemon=True).start()


def start_if_wanted(env: Mapping[str, str]) -> None:
    with _mutex:
        if _wanted[key := _key(env)] and key not in _ready:
            _ready[key] = LoaderClient(env)
            _ready[key].stand_by()


def take(env: Mapping[str, str]) -> LoaderClient:
    with _mutex:
        ready = _ready.pop(_key(env), None)
    if ready and not ready.threads.error and ready.process.poll() is None:
        return ready
    if ready:  # it was killed, or the GPU had no memory for it
        ready.close()
    return LoaderClient(env)


def give_back(env: Mapping[str, str], loader: LoaderClient) -> bool:
    """After a successful job. False if the caller must end the loader."""
    with _mutex:
        if not _wanted[key := _key(env)] or key in _ready:
            return False
        loader.send(Orders.finish)
        _ready[key] = loader
        return True


def _key(env: Mapping[str, str]) -> Key:
    return frozenset(item for item in env.items() if item[0].startswith(("CUDA_", "LD_LIBRARY")))
