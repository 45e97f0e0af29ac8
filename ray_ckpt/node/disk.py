"""What is in a folder, and the size and kind of the file system that contains it."""

import os

from ray_ckpt.node import kernel

_UNLIMITED = 1 << 60  # a tmpfs without a size, and some FUSE mounts, report no blocks at all
_READ_AHEAD = 1 << 20  # the kernel truncates larger WILLNEED requests to a per-disk limit
_RAM = ("tmpfs", "ramfs")
_LOCAL = (
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "jfs"),
    *("overlay", "rootfs", "squashfs", "erofs"),
)


def free_space(folder: str) -> int:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize if status.f_blocks else _UNLIMITED


def capacity(folder: str) -> int:
    status = os.statvfs(folder)
    return status.f_blocks * status.f_frsize or _UNLIMITED


def paths_in(folder: str) -> list[str]:
    """The paths of what is in a folder. A folder that cannot be listed counts as empty."""
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return []


def read_ahead(fd: int, offset: int, size: int) -> None:
    """Ask the kernel to start reading this part of a file into the page cache."""
    for at in range(0, size, _READ_AHEAD):
        os.posix_fadvise(fd, offset + at, min(_READ_AHEAD, size - at), os.POSIX_FADV_WILLNEED)


def is_ram(folder: str) -> bool:
    return kind(folder) in _RAM


def is_remote(folder: str) -> bool:
    """Whether the folder may be on a file server, which can deny access even to root."""
    return kind(folder) not in (None, *_RAM, *_LOCAL)


def kind(folder: str) -> str | None:
    """The file system's type, such as "ext4" or "nfs4"."""
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((mount.kind for mount in kernel.mounts() if mount.device == number), None)
