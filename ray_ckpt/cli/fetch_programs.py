"""Unpacks CRIU and pasta into a folder from which they run on any x86-64 Linux.

Each program is started by Debian's dynamic linker with Debian's libraries, so the libraries of this
machine do not matter.
"""

import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec

from ray_ckpt.cli import debian_packages
from ray_ckpt.cli.debian_packages import Downloads, Package
from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError, ConfigError, Unsupported
from ray_ckpt.node.programs import fetched_folder
from ray_ckpt.store.location import hide_secrets

PROGRAMS = ("criu", "pasta")
LINKER = "ld-linux-x86-64.so.2"
_DIGEST_LENGTH = 12
# -p stops the shell from giving up root's rights when the real user is not root, as under sudo.
_WRAPPER = f"""#!/bin/sh -p
self=$0
[ ! -L "$self" ] || self=$(readlink -f "$self")
lib=${{self%/*}}/../lib
exec "$lib/{LINKER}" --library-path "$lib" "$lib/NAME" "$@"
"""


def install(mirror: str | None) -> Path:
    """Return the folder of the programs. If anything fails, the previous programs stay usable."""
    if (machine := os.uname().machine) != "x86_64":
        raise Unsupported(f"This machine is {machine}. ray-ckpt runs on x86-64 only.")
    mirrors = debian_packages.apt_mirrors() if mirror is None else [_as_url(mirror)]
    pins = debian_packages.pinned()
    link = Path(fetched_folder())
    try:
        link.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with open(f"{link}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_installed(link, pins.packages):
                print(f"Fetching {len(pins.packages)} Debian packages.", file=sys.stderr)
                _replace(link, debian_packages.download(pins, mirrors))
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {link}: {error}.", fix="Set XDG_DATA_HOME to a writable folder."
        ) from None
    return link


def _as_url(mirror: str) -> str:
    if mirror.startswith(("http://", "https://", "file://")):
        return mirror.rstrip("/")
    if not os.path.isdir(mirror):
        raise ConfigError(
            f"--mirror is {hide_secrets(mirror)!r}.",
            fix="Give a folder, or a URL. Debian lists its mirrors at www.debian.org/mirror/list.",
        )
    return Path(mirror).resolve().as_uri()


def _digest(packages: list[Package]) -> str:
    """The part of a folder's name that says which packages it was made from."""
    return hashlib.sha256(msgspec.json.encode([packages, _WRAPPER])).hexdigest()[:_DIGEST_LENGTH]


def _is_installed(link: Path, packages: list[Package]) -> bool:
    files = [f"lib/{name}" for package in packages for name in package.files]
    files += [f"bin/{name}" for name in PROGRAMS]
    return _digest(packages) in link.resolve().name and all((link / it).is_file() for it in files)


def _replace(link: Path, downloads: Downloads) -> None:
    """Unpack into a new folder, and point the link at it only when its CRIU is known to run."""
    digest = _digest([package for package, _ in downloads])
    folder = Path(tempfile.mkdtemp(prefix=f"{link.name}-{digest}-", dir=link.parent))
    try:
        for package, deb in downloads:
            _unpack(package, deb, folder / "lib")
        for name in PROGRAMS:
            _write_executable(folder / "bin" / name, _WRAPPER.replace("NAME", name).encode())
        criu.checked_version(f"{folder}/bin/criu")
        folder.chmod(0o755)
        (folder / "link").symlink_to(folder.name)
        (folder / "link").replace(link)
    finally:
        for other in link.parent.glob(f"{link.name}-{'[0-9a-f]' * _DIGEST_LENGTH}-*"):
            if other.resolve() != link.resolve():
                shutil.rmtree(other, ignore_errors=True)


def _unpack(package: Package, deb: bytes, folder: Path) -> None:
    with debian_packages.open_data(deb) as archive:
        for name, member in package.files.items():
            content = archive.extractfile(member)
            assert content is not None  # each member is a regular file, or a link to one
            _write_executable(folder / name, content.read())


def _write_executable(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    path.chmod(0o755)
