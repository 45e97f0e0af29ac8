"""`ray-ckpt setup` against a mirror and a snapshot service on loopback.

Their packages are made from the CRIU that `make` has fetched, with the same command, from Debian.
"""

import functools
import hashlib
import http.server
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from datetime import datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ray_ckpt
from ray_ckpt import CheckpointError, Engine
from ray_ckpt.cli import debian_packages, fetch_programs
from ray_ckpt.cli.debian_packages import Package, Pins
from ray_ckpt.cli.main import app
from ray_ckpt.criu import command as criu
from ray_ckpt.errors import ConfigError
from tests.conftest import TOOLS
from tests.support.subjects import Plain

PATH = "pool/main/c/criu/criu_4.2+1~2_amd64.deb"
TIMES = ["20260101T000000Z", "20260102T000000Z"]
PROGRAMS = {"criu": "./usr/sbin/criu", "pasta": "./usr/bin/pasta"}
FILES = {
    name: PROGRAMS.get(name, f"./usr/lib/x86_64-linux-gnu/{name}")
    for name in os.listdir(TOOLS / "criu/lib")
}


@functools.cache
def deb(*names):
    """A package with these files of our CRIU's lib/."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
        for name in names:
            archive.add(TOOLS / "criu/lib" / name, FILES[name])
    members = {"debian-binary": b"2.0\n", "control.tar": b"odd", "data.tar": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(body):<10}`\n".encode() + body + b"\n" * (len(body) % 2)
        for name, body in members.items()
    )


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder of the mirror in apt's sources. Its archive/ is the snapshot service."""
    folder = tmp_path / "a mirror"
    data = deb(*FILES)
    write(folder / PATH, data)
    pins = Pins("testing", TIMES, [Package(PATH, len(data), sha256(data), FILES)])
    monkeypatch.setattr(debian_packages, "pinned", lambda: pins)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my $data"))
    monkeypatch.delenv("RAY_CKPT_CRIU")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        (folder / "debian").symlink_to(".")
        (tmp_path / "sources.list").write_text(f"deb {url}/debian bookworm main\n")
        monkeypatch.setattr(debian_packages, "APT", tmp_path)
        monkeypatch.setattr(debian_packages, "SNAPSHOT_SERVICE", f"{url}/archive")
        yield folder
        server.shutdown()


@pytest.fixture(scope="module")
def gpg():
    """Runs gpg with a new signing key, which stands for Debian's."""
    with tempfile.TemporaryDirectory() as home:  # short, for the path of its agent's socket

        def run(*arguments, text=None):
            command = ["gpg", f"--homedir={home}", "--batch", "--quiet", *arguments]
            return subprocess.check_output(command, input=text)

        run("--passphrase=", "--quick-generate-key", "archive", "ed25519")
        yield run
        subprocess.run(["gpgconf", f"--homedir={home}", "--kill", "gpg-agent"], check=True)


@pytest.fixture
def newer_mirror(mirror, gpg, monkeypatch):
    """The mirror has dropped the pinned package, and has newer ones in a signed index."""
    (mirror / PATH).unlink()
    monkeypatch.setattr(debian_packages, "SNAPSHOT_SERVICE", "http://127.0.0.1:1")
    contents = {"criu": deb("criu"), "passt": deb(), "libs": deb(*FILES.keys() - {"criu"})}
    index = ""
    for name, data in contents.items():
        path = f"pool/main/{name}_5+1_amd64.deb"
        write(mirror / path, data)
        index += f"Package: {name}\nVersion: 5+1\nArchitecture: amd64\n"
        index += "Depends: libs\n" if name == "criu" else ""
        index += f"Filename: {path}\nSize: {len(data)}\nSHA256: {sha256(data)}\n\n"
    write(mirror / "dists/testing/main/binary-amd64/Packages", index.encode())
    release = "Suite: testing\nDate: Thu, 01 Jan 2015 00:00:00 UTC\nComponents: main\n"
    release += f"SHA256:\n {sha256(index.encode())} {len(index)} main/binary-amd64/Packages\n"
    write(mirror / "dists/testing/InRelease", gpg("--clearsign", text=release.encode()))
    with tempfile.NamedTemporaryFile(suffix=".gpg") as keyring:
        Path(keyring.name).write_bytes(gpg("--export"))
        os.chmod(keyring.name, 0o644)  # apt checks signatures as a user of its own
        monkeypatch.setattr(debian_packages, "KEYRING", keyring.name)
        yield mirror


def setup_command(*flags):
    return CliRunner().invoke(app, ["setup", *map(str, flags)], catch_exceptions=False).output


def test_what_it_fetches_is_found_before_an_old_criu_and_restores(mirror, tmp_path, monkeypatch):
    (tmp_path / "criu").write_text('#!/bin/sh\necho "Version: 3.17"\n')
    (tmp_path / "criu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "CRIU 4." in setup_command()
    with Engine.start(Plain), Engine.start(Plain, mode="require") as second:
        assert second.info.origin == "restored"


def test_it_fetches_again_only_when_a_file_is_missing(mirror):
    setup_command("--mirror", mirror)
    program = Path(criu.find()).resolve()
    setup_command("--mirror", mirror / "pool")  # has no package
    (program.parent.parent / "lib/libc.so.6").unlink()
    setup_command("--mirror", mirror)
    assert criu.checked_version(criu.find())
    assert not program.exists()


@pytest.mark.parametrize("has_mirror", [True, False])
def test_a_dropped_package_comes_from_the_snapshot_service_without_apt(
    mirror, tmp_path, monkeypatch, has_mirror
):
    (mirror / "archive" / TIMES[1]).mkdir(parents=True)
    shutil.move(mirror / "pool", mirror / "archive" / TIMES[1])
    if not has_mirror:
        (tmp_path / "sources.list").unlink()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "CRIU 4." in setup_command()


def test_without_the_snapshot_service_the_mirrors_current_packages_are_used(newer_mirror):
    said = setup_command()
    assert "Using the current packages" in said and "CRIU 4." in said
    assert sorted(os.listdir(Path(criu.find()).parent.parent / "lib")) == sorted(FILES)


@pytest.mark.parametrize("fault", ["another key", "no signature", "a changed package"])
def test_current_packages_must_have_debians_signature(newer_mirror, tmp_path, monkeypatch, fault):
    (tmp_path / "lax.conf").write_text(
        "Acquire::AllowInsecureRepositories true; APT::Get::AllowUnauthenticated true;\n"
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "lax.conf"))
    if fault == "another key":
        shutil.copyfile("/usr/share/keyrings/debian-archive-keyring.gpg", debian_packages.KEYRING)
        reason = "is not signed"
    elif fault == "no signature":
        signed = newer_mirror / "dists/testing/InRelease"
        release = signed.read_text().partition("\n\n")[2].partition("-----")[0]
        signed.with_name("Release").write_text(release)
        signed.unlink()
        reason = "is not signed"
    else:
        write(newer_mirror / "pool/main/criu_5+1_amd64.deb", deb("criu")[:-1] + b"!")
        reason = "Hash Sum mismatch"
    with pytest.raises(CheckpointError, match=reason):
        setup_command()
    assert not list((tmp_path / "my $data").rglob("criu"))


def test_a_package_that_nobody_has_is_named_with_each_place_and_the_fix(mirror):
    (mirror / PATH).unlink()
    places = rf"(?s)debian/pool\S+criu_4.*404.*archive/{TIMES[0]}/pool.*apt cannot.*--mirror"
    with pytest.raises(CheckpointError, match=places):
        setup_command()


def test_only_debians_own_archive_is_taken_from_apts_sources(mirror, tmp_path):
    (tmp_path / "sources.list").write_text(
        "# deb http://old.invalid/debian sid main\n"
        "deb [arch=amd64] http://a.invalid/debian/ sid main\n"
        "deb http://vendor.invalid/debian sid stable\ndeb http://b.invalid/ubuntu noble main\n"
    )
    (tmp_path / "mirrors").write_text("https://c.invalid/debian\n")
    (tmp_path / "sources.list.d").mkdir()
    (tmp_path / "sources.list.d/debian.sources").write_text(
        f"Types: deb\nURIs: mirror+file://{tmp_path}/mirrors\n# a remark\nComponents: main\n"
    )
    assert debian_packages.apt_mirrors() == ["http://a.invalid/debian", "https://c.invalid/debian"]


@pytest.mark.parametrize("reason", ["its SHA-256 is not the pinned", "does not report a CRIU"])
def test_a_bad_download_is_refused_and_the_old_programs_stay(mirror, tmp_path, reason):
    setup_command()
    before = sorted((tmp_path / "my $data").rglob("*"))
    (package,) = debian_packages.pinned().packages
    if "SHA-256" in reason:
        package.sha256 = "0" * 64
    else:
        package.files = {"criu": FILES["criu"]}  # without its libraries
    with pytest.raises(CheckpointError, match=reason):
        setup_command()
    assert sorted((tmp_path / "my $data").rglob("*")) == before


def test_a_mirror_that_is_neither_folder_nor_url(mirror):
    with pytest.raises(ConfigError, match="Give a folder, or a URL"):
        setup_command("--mirror", "mirror.example/debian")


def test_the_pins_name_both_programs_their_linker_and_times_for_the_snapshot_service():
    pins = debian_packages.pinned()
    names = {name for package in pins.packages for name in package.files}
    assert names >= {*fetch_programs.PROGRAMS, fetch_programs.LINKER, "libc.so.6"}
    assert [datetime.strptime(time, "%Y%m%dT%H%M%SZ") for time in pins.times]


def test_version():
    said = subprocess.check_output([sys.executable, "-m", "ray_ckpt.cli", "--version"], text=True)
    assert said == f"ray-ckpt {ray_ckpt.__version__}\n"
