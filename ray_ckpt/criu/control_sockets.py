"""Gives a restored copy its control socket at the usual path; see `resources.is_control_socket`.

CRIU would delete what is at that path and bind the socket there. It would do so even for a snapshot
that then turns out to be outdated, and of two restores at the same moment one could fail. So CRIU
binds the socket in a new folder, and we move it to its path once the restore has worked.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ray_ckpt.inputs.places import ancestors, temporary_path_in
from ray_ckpt.snapshot.launch import RUN_DIR, Launch


def path_in_image(index: int) -> str:
    """Where CRIU binds a snapshot's control socket. `placed` makes the folder."""
    return f"{RUN_DIR}/scratch/socket-{index}/socket"


@contextmanager
def placed(paths: Sequence[str], run_folder: str, launch: Launch) -> Iterator[None]:
    """Run CRIU within this. A server whose socket cannot have its path serves without it."""
    with ExitStack() as stack:
        moves = {}
        for index, path in enumerate(map(launch.outside, paths)):
            link = run_folder + os.path.dirname(path_in_image(index)).removeprefix(RUN_DIR)
            # A socket can be moved only within its file system.
            nearest = next(filter(os.path.isdir, ancestors(path)), "/")
            folder = temporary_path_in(nearest)
            try:
                os.mkdir(folder, 0o700)
            except OSError:
                os.mkdir(link)
            else:
                stack.callback(_remove, folder)
                os.symlink(folder, link)
                moves[f"{folder}/socket"] = path
        yield
        for bound, path in moves.items():
            with suppress(OSError):
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                os.rename(bound, path)


def _remove(folder: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{folder}/socket")
    with suppress(OSError):
        os.rmdir(folder)
