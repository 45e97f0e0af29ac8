"""Ends a command's connection to Ray, so that its exit status can be trusted."""

import ctypes

import ray


def disconnect() -> None:
    """For a program of our own, never a user's: native exit handlers will not run.

    Ray stops its metrics exporter only at a process's first shutdown. A later one runs on, and
    crashes if it logs while those handlers destroy the logger. Python's own exit is unchanged.
    """
    ray.shutdown()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)  # the newest handler runs first, and is given the status
