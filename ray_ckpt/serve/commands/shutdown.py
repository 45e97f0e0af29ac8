"""A command's connection to Ray, which ends so that its exit status can be trusted."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from ray_ckpt.errors import CheckpointError


@contextmanager
def connected(address: str) -> Iterator[None]:
    """To a running cluster."""
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"Cannot reach a Ray cluster at {address!r}: {error}") from None
    try:
        yield
    finally:
        disconnect()


def disconnect() -> None:
    """For a program of our own, never a user's: native exit handlers will not run.

    Ray stops its metrics exporter only at a process's first shutdown. A later one runs on, and
    crashes if it logs while those handlers destroy the logger. Python's own exit is unchanged.
    """
    ray.shutdown()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)  # the newest handler runs first, and is given the status
