"""Files and folders that only their owner can read: a snapshot is code and secrets."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray_ckpt.errors import CheckpointError, NoRoom, StoreError


def make_folder(path: str) -> None:
    """Like os.makedirs, which gives its mode to the last folder only."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, "Not a directory", path) from None


def create(path: str, dir_fd: int | None = None) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=dir_fd)


def open_plain(path: str, dir_fd: int | None = None) -> int:
    """Open for reading. A FIFO in a file's place is an error here, not a wait without end."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=dir_fd)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    os.set_blocking(fd, True)
    return fd


def write_file(path: str, data: bytes, dir_fd: int | None = None) -> None:
    """Readers see the old content or the new, never a part."""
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
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def check_cache(path: str) -> None:
    """Refuse a cache folder in which someone else could plant a snapshot. It need not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return
    if not is_trusted(status):
        raise StoreError(
            f"Another user can write the cache {path} (owner {status.st_uid}, mode "
            f"{stat.S_IMODE(status.st_mode):o}), so it is not used. Make it yours with mode 700, "
            "or set RAY_CKPT_CACHE_DIR to a new folder, which may be inside it."
        )


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def translate(error: OSError, place: str) -> CheckpointError:
    if is_full(error):
        return NoRoom(f"{place} is full. Free some space there, for example with `ray-ckpt gc`.")
    return StoreError(f"Cannot use {place}: {error}. Check the path and its permissions.")


@contextmanager
def translated(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise translate(error, place) from error
