"""Runs a command the way a container would, in a mount namespace that changes nothing outside.

python container.py --work DIR [--user] [--sudo] [--read-only] [--capabilities A,B] -- COMMAND...
"""

import argparse
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from ray_ckpt.sandbox.supervisor import linux, namespaces

UID = 1000
# What Docker and containerd cover or make read-only.
MASKED = ["/proc/kcore", "/proc/keys", "/proc/timer_list"]
READ_ONLY = ["/proc/sys", "/proc/bus", "/proc/fs", "/proc/irq", "/proc/sysrq-trigger"]


def inside(*flags):
    return [sys.executable, __file__, *map(str, flags), "--"]


def bind(source, target):
    linux.mount(str(source), str(target), flags=linux.BIND | linux.RECURSIVE)


def make_read_only(path):
    linux.mount("", path, flags=linux.BIND | linux.REMOUNT | linux.READ_ONLY)


def open_up(paths):
    """Let anyone walk down to these folders, such as a Python that lives in root's home."""
    wanted = {Path(path).resolve() for path in paths if os.path.isdir(path)}
    closed = {up for path in wanted for up in path.parents if not up.stat().st_mode & stat.S_IXOTH}
    for folder in sorted(closed):
        below = [path for path in wanted if folder in path.parents]
        names = {path.relative_to(folder).parts[0] for path in below}
        fds = {name: os.open(folder / name, os.O_PATH) for name in names}
        linux.mount("tmpfs", str(folder), "tmpfs", options="mode=755")
        for name, fd in fds.items():
            (folder / name).mkdir()
            bind(f"/proc/self/fd/{fd}", folder / name)


def add_user(etc, sudo):
    files = {
        "passwd": f"root:x:0:0::/root:/bin/sh\nray:x:{UID}:{UID}::/tmp:/bin/sh\n",
        "shadow": "root:*:1::::::\nray:*:1::::::\n",
        "sudoers": "Defaults !fqdn\n" + ("ray ALL=NOPASSWD: ALL\n" if sudo else ""),
    }
    for name, text in files.items():
        (etc / name).write_text(text)
        (etc / name).chmod(0o440 if name == "sudoers" else 0o644)
        bind(etc / name, f"/etc/{name}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--user", action="store_true")
    parser.add_argument("--sudo", action="store_true")
    parser.add_argument("--work", required=True, help="the one folder that stays writable")
    parser.add_argument("--read-only", action="store_true")
    parser.add_argument("--capabilities")
    parser.add_argument("--no-tun", action="store_true")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()

    linux.unshare(linux.NEWNS)
    linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
    linux.mount("shm", "/dev/shm", "tmpfs", linux.NOEXEC, "mode=1777,size=64m")
    work, limits = Path(options.work), []
    bind(work, work)
    if options.user:
        add_user(Path(tempfile.mkdtemp(dir=work)), options.sudo)
        os.chown(work, UID, UID)
        needed = [sys.base_prefix, sys.prefix, Path(__file__).parent, os.environ["HF_HOME"]]
        open_up([*needed, work])
        limits += [f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
    if options.no_tun:
        namespaces.make_writable("/dev")
        subprocess.run(["umount", "--lazy", "/dev/net"], check=True)
        os.rmdir("/dev/net")
        linux.mount("run", "/run", "tmpfs")  # without CRIU's record of the host's kernel
    if options.read_only:
        for path in filter(os.path.exists, MASKED):
            bind(os.devnull, path)
        for path in filter(os.path.exists, READ_ONLY):
            bind(path, path)
            make_read_only(path)
        make_read_only("/")
    if options.capabilities:
        kept = ",".join(f"+{name.lower()}" for name in options.capabilities.split(","))
        limits += [f"--bounding-set=-all,{kept}", "--inh-caps=-all"]
    env = {**os.environ, "HOME": str(work), "TMPDIR": str(work), "USER": "ray", "LOGNAME": "ray"}
    sys.exit(subprocess.call(["setpriv", *limits, *options.command], env=env))


if __name__ == "__main__":
    main()
