"""Files and folders that only their owner can read, since snapshots contain code and secrets."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray_ckpt.errors import CheckpointError, NoRoom, StoreError
from ray_ckpt.node import disk

# For each device on a file server, the user who owns the files that we create there.
_mapped_uids: dict[int, int] = {}


def make_folder(path: str) -> None:
    """Like os.makedirs, but every new parent gets mode 0700 too."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, "Not a directory", path) from None


def create(path: str, dir_fd: int | None = None) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=dir_fd)


def open_regular(path: str, dir_fd: int | None = None) -> int:
    """Open a regular file for reading. A FIFO raises instead of blocking."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=dir_fd)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    os.set_blocking(fd, True)
    return fd


def write_file(path: str, data: bytes, dir_fd: int | None = None) -> None:
    """Replace a file atomically."""
    temporary = f"{path}.{os.urandom(6).hex()}.part"
    try:
        with open(create(temporary, dir_fd), "wb") as file:
            file.write(data)
        os.rename(temporary, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=dir_fd)
        raise


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user, or root, can write the file."""
    return is_ours(status) and not status.st_mode & 0o022


def is_ours(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid(), _mapped_uids.get(status.st_dev))


def learn_owner(folder: str) -> None:
    """Find out who owns the files that we create in this folder, so that `is_ours` accepts them.

    A file server may give our files to another user, as NFS does with root_squash.
    """
    with suppress(OSError):
        if not is_ours(status := os.stat(folder)) and disk.is_remote(folder):
            probe = os.path.join(folder, f"{os.urandom(6).hex()}.part")
            os.close(create(probe))
            _mapped_uids[status.st_dev] = os.lstat(probe).st_uid
            os.unlink(probe)


def local_folder(preferred: str) -> str:
    """Make a private folder that root can use too, and return it.

    That is `preferred`, unless it is on a file server, which may refuse the user root, as NFS does.
    """
    make_folder(preferred)
    if not disk.is_remote(preferred):
        return preferred
    folder = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"ray-ckpt-{os.geteuid()}")
    make_folder(folder)
    if not is_trusted(os.lstat(folder)):
        raise StoreError(f"Another user can write {folder}.", fix="Remove it, or set TMPDIR.")
    return folder


def check_cache(path: str) -> None:
    """Refuse a cache folder that another user can write. It need not exist."""
    learn_owner(path)
    try:
        status = os.stat(path)
    except OSError:
        return
    if not is_trusted(status):
        raise StoreError(
            f"Another user can write the cache {path} (owner {status.st_uid}, mode "
            f"{stat.S_IMODE(status.st_mode):o}), so it is not used.",
            fix="Make it yours with mode 700, or set RAY_CKPT_CACHE_DIR to a new folder. "
            "A new subfolder of this one will do.",
        )


def translate(error: OSError, place: str) -> CheckpointError:
    """Turn a file system's error into one of ours, which names `place` and the fix."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return NoRoom(
            f"{place} is full.", fix="Free some space there, for example with `ray-ckpt gc`."
        )
    return StoreError(f"Cannot use {place}: {error}.", fix="Check the path and its permissions.")


@contextmanager
def translated(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise translate(error, place) from error


def new_socket_folder_name() -> str:
    """A path for a new temporary folder, short enough for the 107 bytes of a socket's path."""
    import tempfile

    parent = "/dev/shm"
    with suppress(FileNotFoundError):  # in a read-only container, there may be no other
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else parent
    return os.path.join(parent, f"ray-ckpt-{os.urandom(8).hex()}")
