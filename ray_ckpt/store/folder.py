"""A snapshot's folder on a local file system, and the locks that say who is using it.

The kernel drops a lock with its holder, and containers that share a folder share its locks. They
only save work and space: where a file system has none, every lock counts as taken by us.
"""

import errno
import fcntl
import os
import struct
import time
from contextlib import suppress

from ray_ckpt.errors import Damaged
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store import layout, private

# Each lock is one byte of the folder's lock file.
IN_USE, WRITER, FIRST_BLOB = 0, 1, 2
_FLOCK = struct.Struct("hhqqi4x")


def set_lock(fd: int, byte: int, kind: int) -> bool:
    """Take or drop a lock without waiting. False if someone else is in the way."""
    if fd < 0:
        return True
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def is_locked(path: str, byte: int) -> bool:
    try:
        with open(private.open_plain(os.path.join(path, layout.LOCK)), "rb") as file:
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
            return bool(
                _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK
            )
    except OSError:
        return False


class Folder:
    """Holds a folder in use. It stays readable through this object wherever it is moved."""

    def __init__(self, path: str, *, writable: bool = False) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._lock = -1
        try:
            try:
                flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY | os.O_NONBLOCK
                if not self.has(layout.LOCK) and os.fstat(self.fd).st_uid == os.geteuid():
                    flags |= os.O_CREAT  # a copy of a remote store has none
                self._lock = os.open(layout.LOCK, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.fd)
            except OSError:
                if writable:
                    raise
            if not set_lock(self._lock, IN_USE, fcntl.F_RDLCK) or not self.is_at(path):
                raise FileNotFoundError(errno.ENOENT, "It is being deleted", path)
        except BaseException:
            self.close()
            raise

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except OSError:
            return False

    def claim(self, byte: int) -> bool:
        """Take a lock until close."""
        return set_lock(self._lock, byte, fcntl.F_WRLCK)

    def clone(self) -> "Folder":
        """A second hold, with locks of its own."""
        clone = Folder(f"/proc/self/fd/{self.fd}", writable=True)
        clone.path = self.path
        return clone

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd)

    def unlink(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)

    def open_blob(self, blob: Blob) -> int:
        try:
            fd = private.open_plain(layout.blob_file(blob.name), self.fd)
        except FileNotFoundError:
            raise Damaged(f"The blob {blob.name} is missing from {self.path}.") from None
        if (size := os.fstat(fd).st_size) != blob.size:
            os.close(fd)
            raise Damaged(f"The blob {blob.name} in {self.path} has {size} bytes, not {blob.size}.")
        return fd

    def close(self) -> None:
        if self._lock >= 0:
            # Closing is not enough once the owner has forked.
            with suppress(OSError):
                everything = _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
                fcntl.fcntl(self._lock, fcntl.F_OFD_SETLK, everything)
            os.close(self._lock)
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = self._lock = -1


class Limbo:
    """Where a folder lives only for as long as someone holds it."""

    def __init__(self, root: str) -> None:
        self.path = os.path.join(root, layout.LIMBO)

    def create(self) -> Folder:
        attempts = 0
        while True:
            path = self._new_path()
            os.mkdir(path, 0o700)
            try:
                return Folder(path, writable=True)
            except FileNotFoundError:  # swept before we held it
                if (attempts := attempts + 1) == 10:
                    raise

    def take(self, path: str) -> None:
        """Make a folder vanish in one step. Its bytes go when its last user is done."""
        with suppress(FileNotFoundError):
            os.rename(path, self._new_path())
        self.sweep()

    def leftovers(self) -> list[str]:
        try:
            paths = [os.path.join(self.path, name) for name in os.listdir(self.path)]
        except OSError:
            return []
        return [path for path in paths if _is_stale(path) and not is_locked(path, IN_USE)]

    def sweep(self) -> None:
        for path in self.leftovers():
            import shutil

            with suppress(OSError):
                flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                lock = os.open(os.path.join(path, layout.LOCK), flags, 0o600)
                try:
                    if not set_lock(lock, IN_USE, fcntl.F_WRLCK):
                        continue
                    # A writer whose lock we cannot see must not publish what is half deleted.
                    os.rename(path, path := self._new_path())
                finally:
                    os.close(lock)
                shutil.rmtree(path, ignore_errors=True)

    def _new_path(self) -> str:
        private.make_folder(self.path)
        return os.path.join(self.path, f"{os.urandom(8).hex()}.{_boot()}")


def _is_stale(path: str) -> bool:
    """Another host's locks may be invisible on a network mount, so its folders get time."""
    try:
        age = time.time() - os.lstat(path).st_mtime
    except OSError:
        return False
    return path.endswith(f".{_boot()}") or age > layout.ABANDONED_SECONDS


def _boot() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read(8)
    except OSError:
        return os.uname().nodename
