"""Finds the program of a command."""

import os
import re

from ray_ckpt.errors import ConfigError


def find_executable(name: str) -> str:
    """Return the absolute path that a shell would run.

    Symbolic links are not resolved, since Python finds its virtual environment by the link's path.
    No message repeats what follows a space or a "=" in `name`, since that may be a secret.
    """
    folders = [""] if os.sep in name else os.get_exec_path()
    paths = [os.path.join(os.getcwd(), folder, name).replace("/./", "/") for folder in folders]
    files = list(filter(os.path.isfile, paths))
    if runnable := [path for path in files if os.access(path, os.X_OK)]:
        return runnable[0]
    if files:
        raise ConfigError(f"Cannot run {files[0]}: it is not executable.", fix="Use chmod +x.")
    first, *rest = re.split(r"[\s=]", name)
    if rest:
        raise ConfigError(
            f"Cannot run '{first}...': there is no such program.",
            fix="Give each argument by itself, and put `env` before variables or `sh -c` before "
            "a shell command.",
        )
    where = "there is no such file" if os.sep in name else "it is not on PATH"
    raise ConfigError(f"Cannot run {name!r}: {where}.")
