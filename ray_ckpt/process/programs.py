"""Finds the system programs that we run."""

import os


def find_program(name: str) -> str | None:
    """Like `which`, but also in the sbin folders that an ordinary user's PATH leaves out."""
    folders = [""] if os.sep in name else [*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"]
    for folder in folders:
        path = os.path.join(folder, name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    return None
