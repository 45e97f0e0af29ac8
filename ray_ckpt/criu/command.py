"""Finds the CRIU program, builds its command lines, and explains its failures."""

import re
import subprocess

from ray_ckpt import settings
from ray_ckpt.errors import Unsupported
from ray_ckpt.node.programs import find_program

OLDEST = (4, 2)
_FIX = "Install CRIU 4.2 or later with `ray-ckpt setup`, or name your own in RAY_CKPT_CRIU."
_COMMON = [
    "--no-default-config",
    "--network-lock=skip",
    "--file-locks",
    "--manage-cgroups=ignore",
    "--file-validation=filesize",  # inputs/ compares content, before any process runs
    "--libdir=/dev/shm/.ray-ckpt/roots",  # a folder with no plugins; CRIU's would also use the GPU
]
# CRIU logs these as errors, but carries on. It tries /dev/net/tun whenever it probes the kernel.
_HARMLESS = ("RLIMIT_NOFILE", "FAILED", "Can't check tun support", "Unable to create tun")


def find() -> str:
    chosen = settings.criu_override()
    if path := find_program(chosen or "criu"):
        return path
    if chosen:
        problem = f"RAY_CKPT_CRIU is {chosen}, which is not a program."
        raise Unsupported(problem, fix=f"Unset it. {_FIX}")
    raise Unsupported("CRIU is not installed.", fix=_FIX)


def checked_version(path: str) -> str:
    """Return CRIU's version. Raises Unsupported if it does not run, or is too old."""
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unsupported(f"{path} does not run ({error}).", fix=_FIX) from None
    found = re.search(r"Version: ((\d+)\.(\d+)\S*)", said.decode(errors="replace"))
    if not found:
        raise Unsupported(f"{path} does not report a CRIU version.", fix=_FIX)
    if (int(found[2]), int(found[3])) < OLDEST:
        raise Unsupported(f"{path} is CRIU {found[1]}, which is too old.", fix=_FIX)
    return found[1]


def dump_command(path: str, pid: int, external: list[str], private_network: bool) -> list[str]:
    argv = [path, "dump", f"--tree={pid}", "--leave-running", "--link-remap", "--ghost-limit=2G"]
    return [*argv, *_COMMON, _tcp(private_network), *(f"--external={name}" for name in external)]


def restore_command(path: str, private_network: bool) -> list[str]:
    argv = [path, "restore", "--restore-detached", "--leave-stopped", "--skip-file-rwx-check"]
    return [*argv, *_COMMON, _tcp(private_network)]


def _tcp(private_network: bool) -> str:
    # On the host's network, close connections: all copies would share one that was opened just
    # before the dump.
    return "--tcp-established" if private_network else "--tcp-close"


def explain(status: int | None, log: str) -> str:
    """Say why CRIU failed, from its exit status (None if it timed out) and its log."""
    if status is None:
        return "it made no progress and was stopped"
    if status < 0:
        return f"it was killed by signal {-status}"
    lines = [line for line in log.splitlines() if not any(word in line for word in _HARMLESS)]
    errors = [re.sub(r".*?Error \(.*?\): ", "", line) for line in lines if "Error" in line]
    return "; ".join(errors[:3] or lines[-3:]) or f"it exited with status {status}"
