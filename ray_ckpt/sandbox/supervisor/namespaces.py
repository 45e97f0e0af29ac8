"""Makes the sandbox's namespaces and mounts."""

import fcntl
import os
import signal
import socket
import stat
import struct
from contextlib import suppress

from ray_ckpt.errors import Unsupported
from ray_ckpt.node import libc
from ray_ckpt.sandbox.supervisor import linux

SHM = "/dev/shm"
_CAPABILITIES = {
    "SYS_ADMIN": 21,
    "SYS_PTRACE": 19,
    "NET_ADMIN": 12,
    "SYS_TIME": 25,
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "SYS_CHROOT": 18,
}


def require_capabilities() -> None:
    """Check early. Without these, CRIU would hang, or fail only after a whole initialisation."""
    with open("/proc/self/status") as status:
        fields = dict(line.split(":", 1) for line in status)
    effective = int(fields["CapEff"], 16)
    if missing := [name for name, bit in _CAPABILITIES.items() if not effective >> bit & 1]:
        raise Unsupported(f"these capabilities are missing: {', '.join(missing)}")
    if int(fields.get("Seccomp", "0")):
        raise Unsupported("CRIU cannot work under a seccomp profile")
    if not all(map(os.path.exists, ("/proc/self/ns/time", "/proc/sys/kernel/ns_last_pid"))):
        raise Unsupported("this kernel lacks time namespaces or support for checkpoint/restore")


def become_pid_one() -> None:
    """Fork into a new PID namespace. Only the child returns; the parent waits for it and exits."""
    linux.unshare(linux.NEWPID)
    if child := os.fork():
        os.close(0)  # so that the owner's connection closes when the child ends
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # our end would kill the engine at once
        os.waitpid(child, 0)
        os._exit(0)
    linux.die_with_parent()


def isolate(run_dir: str, roots: dict[str, str], private_network: bool) -> list[str]:
    """Enter new namespaces. Returns the folders of the host's /dev/shm that stay visible."""
    linux.unshare(linux.NEWNS | linux.NEWIPC | (linux.NEWNET if private_network else 0))
    linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
    _mount_proc()

    folders = {f"{run_dir}/roots/{name}": folder for name, folder in roots.items()}
    # Folders in /dev/shm often contain models, so share them. Its plain files are the shared memory
    # of other programs, so hide them.
    shared = [entry.name for entry in os.scandir(SHM) if entry.is_dir(follow_symlinks=False)]
    folders |= {f"{SHM}/{name}": f"{SHM}/{name}" for name in shared if f"{SHM}/{name}" != run_dir}
    host_shm = os.open(SHM, libc.O_PATH)
    _mount_over(SHM, "mode=1777,size=100%", folders)
    os.makedirs(f"{run_dir}/roots/.shm")  # a recursive bind would show our own /dev/shm here
    linux.mount(f"/proc/self/fd/{host_shm}", f"{run_dir}/roots/.shm", flags=linux.BIND)
    os.close(host_shm)
    # CRIU needs a writable /tmp to probe the kernel, and a tmpfs on /run to cache the result.
    for folder, needs_tmpfs in (("/tmp", False), ("/run", True)):
        if os.statvfs(folder).f_flag & os.ST_RDONLY or (needs_tmpfs and not linux.is_tmpfs(folder)):
            make_writable(folder)

    if private_network:
        with socket.socket() as sock:
            fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    return shared


def _mount_proc() -> None:
    """Mount a /proc for the new PID namespace, with the same masks as the container's /proc.

    A mask is a mount that hides a path or makes it read-only. NVIDIA's container toolkit, for
    example, masks the setting that lets a process make device nodes for other GPUs.
    """
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        rows = [line.split() for line in table if " /proc" in line]
    # In a nested sandbox, one /proc is mounted on another. Only the masks on the top one apply.
    top = {row[0] for row in rows if row[4] == "/proc"}
    top -= {row[1] for row in rows if row[4] == "/proc"}
    masks = {}
    for _, parent, _, _, path, options, *rest in rows:
        first = path.split("/")[2] if parent in top else ""
        if first and first != "sys" and not first.isdigit():  # we and CRIU write in /proc/sys
            is_proc = rest[rest.index("-") + 1] == "proc"
            with suppress(OSError):
                masks[path] = os.open(path, libc.O_PATH), is_proc and options.startswith("ro")
    linux.mount("proc", "/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
    for path, (fd, only_read_only) in masks.items():
        if os.path.exists(path):
            source = path if only_read_only else f"/proc/self/fd/{fd}"
            linux.mount(source, path, flags=linux.BIND | linux.RECURSIVE)
            if only_read_only:
                linux.mount("", path, flags=linux.BIND | linux.REMOUNT | linux.READ_ONLY)
        os.close(fd)


def link_temporary(run_dir: str, host_folder: str, shared: list[str]) -> None:
    """Make the link by which native/trace/temporary.c finds the host's temporary folder."""
    if f"{host_folder}/".startswith(f"{SHM}/"):
        host_folder = f"{run_dir}/roots/.shm{host_folder.removeprefix(SHM)}"
    os.mkdir(f"{run_dir}/roots/.temporary")
    os.symlink(host_folder, f"{run_dir}/roots/.temporary/{'.tmp' if 'tmp' in shared else 'tmp'}")


def make_writable(folder: str) -> None:
    """Mount a tmpfs over a folder, and bind the folder's entries back into it."""
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith("criu.kdat")]
    links = {entry.path: os.readlink(entry) for entry in entries if entry.is_symlink()}
    _mount_over(folder, "mode=755", {e.path: e.path for e in entries if e.path not in links})
    for path, target in links.items():
        os.symlink(target, path)


def _mount_over(folder: str, options: str, kept: dict[str, str]) -> None:
    """Mount a tmpfs on `folder`, then bind each value of `kept` at its key."""
    sources = {}
    for target, source in kept.items():
        with suppress(FileNotFoundError):
            sources[target] = os.open(source, libc.O_PATH)
    linux.mount("tmpfs", folder, "tmpfs", linux.NOSUID | linux.NODEV, options)
    for target, fd in sources.items():
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            os.makedirs(target)
        else:
            os.mknod(target)
        with suppress(FileNotFoundError):  # removed meanwhile
            linux.mount(f"/proc/self/fd/{fd}", target, flags=linux.BIND | linux.RECURSIVE)
        os.close(fd)
