"""Builds the sandbox's view of the machine."""

import fcntl
import os
import socket
import stat
import struct
from contextlib import suppress

from ray_ckpt.process.init import linux

SHM = "/dev/shm"


def become_pid_one() -> None:
    """Return in the first process of a new PID namespace; its parent only waits for it."""
    linux.unshare(linux.NEWPID)
    if child := os.fork():
        os.close(0)  # the owner must see the connection end with the child
        os.waitpid(child, 0)
        os._exit(0)
    linux.die_with_parent()


def isolate(run_dir: str, roots: dict[str, str], private_network: bool) -> list[str]:
    """Enter new namespaces. Returns the host's folders that still show in /dev/shm."""
    linux.unshare(linux.NEWNS | linux.NEWIPC | (linux.NEWNET if private_network else 0))
    linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
    linux.mount("proc", "/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)

    folders = {f"{run_dir}/roots/{name}": folder for name, folder in roots.items()}
    # People keep models in folders of /dev/shm. Its plain files are others' shared memory.
    shared = [entry.name for entry in os.scandir(SHM) if entry.is_dir(follow_symlinks=False)]
    folders |= {f"{SHM}/{name}": f"{SHM}/{name}" for name in shared if f"{SHM}/{name}" != run_dir}
    _cover(SHM, "mode=1777,size=100%", folders)
    os.makedirs(f"{run_dir}/roots", exist_ok=True)
    if os.statvfs("/tmp").f_flag & os.ST_RDONLY:  # CRIU makes a folder there to probe the kernel
        _cover("/tmp", "mode=755", {entry.path: entry.path for entry in os.scandir("/tmp")})

    if private_network:
        with socket.socket() as sock:
            fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    return shared


def _cover(folder: str, options: str, kept: dict[str, str]) -> None:
    """Mount a tmpfs on `folder`, and show in it what `kept` names, as target and source."""
    sources = {}
    for target, source in kept.items():
        with suppress(FileNotFoundError):
            sources[target] = os.open(source, os.O_PATH)
    linux.mount("tmpfs", folder, "tmpfs", linux.NOSUID | linux.NODEV, options)
    for target, fd in sources.items():
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            os.makedirs(target)
        else:
            os.mknod(target)
        with suppress(FileNotFoundError):  # removed meanwhile
            linux.mount(f"/proc/self/fd/{fd}", target, flags=linux.BIND | linux.RECURSIVE)
        os.close(fd)
