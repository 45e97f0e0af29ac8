"""Finds the system programs that we run."""

import os

from ray_ckpt import settings


def fetched_folder() -> str:
    """Where `ray-ckpt setup` puts its programs."""
    return os.path.join(settings.data_dir(), "programs")


def find_program(name: str) -> str | None:
    """Like `which`, but also in the sbin folders that an ordinary user's PATH leaves out.

    A program from `ray-ckpt setup` is preferred, since the distribution's may be too old.
    """
    folders = [f"{fetched_folder()}/bin", *os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"]
    for folder in [""] if os.sep in name else folders:
        path = os.path.join(folder, name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    return None
