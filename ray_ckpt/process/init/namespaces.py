"""Builds the sandbox's view of the machine."""

import fcntl
import os
import socket
import struct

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

    # People keep models in folders of /dev/shm. Its plain files are others' shared memory.
    shared = [entry.name for entry in os.scandir(SHM) if entry.is_dir(follow_symlinks=False)]
    places = {f"{SHM}/{name}": f"{SHM}/{name}" for name in shared if f"{SHM}/{name}" != run_dir}
    places |= {f"{run_dir}/roots/{name}": folder for name, folder in roots.items()}
    sources = {}
    for target, source in places.items():
        try:
            sources[target] = os.open(source, os.O_PATH | os.O_DIRECTORY)
        except FileNotFoundError:
            continue
    linux.mount("shm", SHM, "tmpfs", linux.NOSUID | linux.NODEV, "mode=1777,size=100%")
    os.makedirs(f"{run_dir}/roots")
    for target, fd in sources.items():
        os.mkdir(target)
        try:
            linux.mount(f"/proc/self/fd/{fd}", target, flags=linux.BIND | linux.RECURSIVE)
        except FileNotFoundError:  # removed meanwhile
            os.rmdir(target)
        os.close(fd)

    if private_network:
        with socket.socket() as sock:
            fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    return shared
