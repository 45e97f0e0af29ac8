"""Downloads the Debian packages that contain CRIU, pasta and their libraries, and verifies them.

Normally these are the pinned packages, which programs.json lists with their SHA-256. A mirror drops
a package when its successor arrives, so Debian's snapshot service, which keeps every package, is
tried next. If that cannot be reached either, apt downloads the versions that the mirror has now,
and verifies them against Debian's signature.
"""

import hashlib
import http.client
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from ray_ckpt.errors import CheckpointError
from ray_ckpt.store.location import hide_secrets

PINS = Path(__file__).with_name("programs.json")  # written by scripts/pin-programs.py
APT = Path("/etc/apt")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# SNAPSHOT_SERVICE/TIME is a mirror that shows Debian's archive as it was at that time.
SNAPSHOT_SERVICE = "https://snapshot.debian.org/archive/debian"
# The members of a package that we keep: the two programs, and libraries under their load names.
_WANTED = re.compile(r"\./usr/(s?bin/(criu|pasta)|lib/x86_64-linux-gnu/[^/]+\.so\.\d+)")
# apt reads this after the machine's own settings. It keeps apt's state in the working folder, and
# overrides the settings that would let an unsigned package through. Whether an expired index is
# accepted stays the machine's choice. Its hooks are cleared, since they act on its own files.
_APT_SETTINGS = """
Dir::Etc { SourceList "./sources.list"; SourceParts "-"; Preferences "-"; PreferencesParts "-"; };
Dir { State "./"; State::Lists "./lists"; State::status "/dev/null"; };
Dir { Cache "./"; Cache::pkgcache "packages.bin"; Cache::srcpkgcache "sources.bin"; };
APT { Default-Release ""; Install-Recommends false; Get::AllowUnauthenticated false; };
Acquire { AllowInsecureRepositories false; AllowWeakRepositories false; };
APT::Update::Error-Mode any;
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


class Package(msgspec.Struct):
    path: str  # relative to a mirror
    size: int
    sha256: str
    files: dict[str, str]  # for each file that we put in lib/, the member that it comes from


class Pins(msgspec.Struct):
    suite: str  # the Debian release that the packages belong to
    times: list[str]  # when to look for them in the snapshot service, as YYYYMMDDTHHMMSSZ
    packages: list[Package]


Downloads = list[tuple[Package, bytes]]


def pinned() -> Pins:
    return msgspec.json.decode(PINS.read_bytes(), type=Pins)


def download(pins: Pins, mirrors: list[str]) -> Downloads:
    """Download the pinned packages or, if nobody has them, the current ones of a mirror."""
    sources = [*mirrors, *(f"{SNAPSHOT_SERVICE}/{time}" for time in pins.times)]
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda one: (one, _download_pinned(one, sources)), pins.packages))
    except CheckpointError as error:
        problems = [str(error)]
    for mirror in mirrors if shutil.which("apt-get") else []:
        try:
            current = download_current(mirror, pins.suite)
        except CheckpointError as error:
            problems.append(str(error))
        else:
            notice = f"{problems[0]}\nUsing the current packages of {mirror}, which apt verified."
            print(hide_secrets(notice), file=sys.stderr)
            return current
    raise CheckpointError(
        hide_secrets("\n".join([*problems, "Nothing was changed."])),
        fix="Check the network, or name a Debian mirror with --mirror.",
    )


def _download_pinned(package: Package, sources: list[str]) -> bytes:
    problems = []
    for url in (f"{source}/{quote(package.path)}" for source in sources):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                data: bytes = response.read(package.size + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            problems.append(f"{url} ({error})")
            continue
        if hashlib.sha256(data).hexdigest() == package.sha256:
            return data
        problems.append(f"{url} (its SHA-256 is not the pinned {package.sha256})")
    raise CheckpointError("Cannot fetch a pinned package from:\n  " + "\n  ".join(problems))


def download_current(mirror: str, suite: str) -> Downloads:
    """Download the versions that a mirror has now. apt installs nothing, and needs no root."""
    with tempfile.TemporaryDirectory() as folder:
        source = f"deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n"
        Path(folder, "sources.list").write_text(source)
        Path(folder, "apt.conf").write_text(_APT_SETTINGS)
        Path(folder, "lists").mkdir()
        _apt(folder, "update")
        plan = _apt(folder, "install", "--simulate", "criu", "passt")
        names = re.findall(r"(?m)^Inst (criu|passt|lib\S+) ", plan)
        listing = _apt(folder, "download", "--print-uris", *names)
        _apt(folder, "download", *names)
        downloads = []
        for path, file in sorted(re.findall(r"/(pool/main/\S+)' (\S+)", listing)):
            data = Path(folder, file).read_bytes()
            members = filter(_WANTED.fullmatch, open_data(data).getnames())
            if files := {os.path.basename(member): member for member in members}:
                digest = hashlib.sha256(data).hexdigest()
                downloads.append((Package(unquote(path), len(data), digest, files), data))
        return downloads


def _apt(folder: str, *arguments: str) -> str:
    command = ["apt-get", "-qq", "--config-file=apt.conf", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CheckpointError(f"apt cannot fetch the current packages:\n{done.stderr.strip()}")
    return done.stdout


def apt_mirrors() -> list[str]:
    """The Debian mirrors in apt's sources, which have two formats and may name a mirror list."""
    entries = []
    for path in sorted([*APT.glob("sources.list"), *APT.glob("sources.list.d/*")]):
        if path.suffix in (".list", ".sources"):
            entries += _uncommented(path).split("\n" if path.suffix == ".list" else "\n\n")
    words = [word for entry in entries if "main" in entry.split() for word in entry.split()]
    for word in [word for word in words if word.startswith("mirror+file:")]:
        words += _uncommented(Path(word.removeprefix("mirror+file:"))).split()
    urls = (word.rstrip("/") for word in words if re.fullmatch(r"https?://\S+/debian/?", word))
    return list(dict.fromkeys(urls))


def _uncommented(path: Path) -> str:
    try:
        return re.sub(r"(?m)^#.*\n?|#.*", "", path.read_text(errors="replace"))
    except OSError:
        return ""


def open_data(deb: bytes) -> tarfile.TarFile:
    """Open the files of a package. A .deb is an ar archive, which Python has no module for."""
    at = len(b"!<arch>\n")
    while True:
        header = deb[at : at + 60]
        size = int(header[48:58])
        at += len(header)
        if header.startswith(b"data.tar"):
            return tarfile.open(fileobj=io.BytesIO(deb[at : at + size]))
        at += size + size % 2  # each member is padded to an even length
