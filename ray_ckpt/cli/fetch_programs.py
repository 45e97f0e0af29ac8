"""Unpacks pinned Debian packages into a folder whose programs run on any x86-64 Linux.

Each program is started by Debian's own loader with Debian's libraries, so the host's do not matter.
"""

import fcntl
import hashlib
import http.client
import io
import os
import re
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import msgspec

from ray_ckpt.errors import CheckpointError, ConfigError, Unsupported
from ray_ckpt.node.programs import fetched_folder
from ray_ckpt.store.location import hide_secrets

PROGRAMS = ("criu", "pasta")
LOADER = "ld-linux-x86-64.so.2"
PINS = Path(__file__).with_name("programs.json")  # written by scripts/pin-programs.py
PINNED_ON = "2026-12-29"  # a day on which Debian had them all
APT = Path("/etc/apt")
_MIRROR_LIST = "Debian lists its mirrors at www.debian.org/mirror/list."
# -p keeps root's rights when the real user is another, as it is under sudo.
_WRAPPER = f"""#!/bin/sh -p
self=$0
[ ! -L "$self" ] || self=$(readlink -f "$self")
lib=${{self%/*}}/../lib
exec "$lib/{LOADER}" --library-path "$lib" "$lib/NAME" "$@"
"""


class Package(msgspec.Struct):
    path: str  # within a mirror
    size: int
    sha256: str
    files: dict[str, str]  # the package's member for each file of lib/


def pinned() -> list[Package]:
    return msgspec.json.decode(PINS.read_bytes(), type=list[Package])


def install(packages: list[Package], mirror: str | None) -> Path:
    """Returns the folder. Whatever fails, the programs that were there before stay usable."""
    if (machine := os.uname().machine) != "x86_64":
        raise Unsupported(f"This machine is {machine}. ray-ckpt runs on x86-64 only.")
    mirrors = _apt_mirrors() if mirror is None else [_as_url(mirror)]
    link = Path(fetched_folder())
    digest = hashlib.sha256(msgspec.json.encode([packages, _WRAPPER])).hexdigest()[:12]
    try:
        link.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with open(f"{link}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(link, packages, digest):
                _replace(link, packages, mirrors, digest)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {link}: {error}. Set XDG_DATA_HOME to a folder that you can write."
        ) from None
    return link


def _apt_mirrors() -> list[str]:
    """The Debian archives among apt's sources, in either format, or in a list that they name."""
    entries = []
    for path in sorted([*APT.glob("sources.list"), *APT.glob("sources.list.d/*")]):
        if path.suffix in (".list", ".sources"):
            entries += _read(path).split("\n" if path.suffix == ".list" else "\n\n")
    words = [word for entry in entries if "main" in entry.split() for word in entry.split()]
    for word in [word for word in words if word.startswith("mirror+file:")]:
        words += _read(Path(word.removeprefix("mirror+file:"))).split()
    urls = (word.rstrip("/") for word in words if re.fullmatch(r"https?://\S+/debian/?", word))
    return list(dict.fromkeys(urls))


def _read(path: Path) -> str:
    try:
        return re.sub(r"(?m)^#.*\n?|#.*", "", path.read_text(errors="replace"))
    except OSError:
        return ""


def _as_url(mirror: str) -> str:
    if mirror.startswith(("http://", "https://", "file://")):
        return mirror.rstrip("/")
    if not os.path.isdir(mirror):
        raise ConfigError(
            f"--mirror is {hide_secrets(mirror)!r}. Give a folder, or a URL. {_MIRROR_LIST}"
        )
    return Path(mirror).resolve().as_uri()


def _is_whole(link: Path, packages: list[Package], digest: str) -> bool:
    files = [f"lib/{name}" for package in packages for name in package.files]
    files += [f"bin/{name}" for name in PROGRAMS]
    return digest in link.resolve().name and all((link / name).is_file() for name in files)


def _replace(link: Path, packages: list[Package], mirrors: list[str], digest: str) -> None:
    if not mirrors:
        raise ConfigError(
            "This machine is configured with no Debian mirror, so name one: "
            f"ray-ckpt setup --mirror https://HOST/debian. {_MIRROR_LIST}"
        )
    megabytes = sum(package.size for package in packages) / 1e6
    print(f"Fetching {len(packages)} Debian packages, {megabytes:.0f} MB.", file=sys.stderr)
    folder = Path(tempfile.mkdtemp(prefix=f"{link.name}-{digest}-", dir=link.parent))
    try:
        (folder / "lib").mkdir()
        (folder / "bin").mkdir()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda one: _unpack(one, _download(one, mirrors), folder), packages))
        for name in PROGRAMS:
            _write(folder / "bin" / name, _WRAPPER.replace("NAME", name).encode())
        folder.chmod(0o755)
        (folder / "link").symlink_to(folder.name)
        (folder / "link").replace(link)
    finally:
        for other in link.parent.glob(f"{link.name}-{'[0-9a-f]' * len(digest)}-*"):
            if other.resolve() != link.resolve():
                shutil.rmtree(other, ignore_errors=True)


def _download(package: Package, mirrors: list[str]) -> bytes:
    problems = []
    for url in (f"{mirror}/{quote(package.path)}" for mirror in mirrors):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                data: bytes = response.read(package.size + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            problems.append(f"{url} ({error})")
            continue
        if hashlib.sha256(data).hexdigest() == package.sha256:
            return data
        problems.append(f"{url} (its SHA-256 is not the pinned {package.sha256})")
    raise CheckpointError(
        f"Cannot fetch {hide_secrets(' or '.join(problems))}. Nothing was changed. Check the "
        "network. A mirror drops a package when its successor arrives: then give --mirror a dated "
        f"copy of the archive from Debian's snapshot service, as of {PINNED_ON}."
    )


def _unpack(package: Package, deb: bytes, folder: Path) -> None:
    with open_data(deb) as archive:
        for name, member in package.files.items():
            content = archive.extractfile(member)
            assert content is not None  # the pins name regular files
            _write(folder / "lib" / name, content.read())


def open_data(deb: bytes) -> tarfile.TarFile:
    """A package's files. It is an ar archive, which the standard library cannot read."""
    at = 8
    while True:
        name, size, at = deb[at : at + 16], int(deb[at + 48 : at + 58]), at + 60
        if name.startswith(b"data.tar"):
            return tarfile.open(fileobj=io.BytesIO(deb[at : at + size]))
        at += size + size % 2


def _write(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    path.chmod(0o755)
