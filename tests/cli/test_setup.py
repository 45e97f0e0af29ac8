"""scripts/check-install.sh runs `setup` on the pinned packages. These are made from our CRIU."""

import functools
import hashlib
import http.server
import io
import os
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ray_ckpt
from ray_ckpt import CheckpointError, Engine
from ray_ckpt.cli import fetch_programs
from ray_ckpt.cli.fetch_programs import Package
from ray_ckpt.cli.main import app
from ray_ckpt.criu import command as criu
from ray_ckpt.errors import ConfigError
from tests.conftest import TOOLS
from tests.support.subjects import Plain

PATH = "pool/main/c/criu/criu_4.2+1~2_amd64.deb"


@functools.cache
def deb():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.add(TOOLS / "criu/lib", "./usr")
    members = {"debian-binary": b"2.0\n", "control.tar": b"odd", "data.tar": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(body):<10}`\n".encode() + body + b"\n" * (len(body) % 2)
        for name, body in members.items()
    )


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that stands for the mirror in apt's sources, served on loopback."""
    (folder := tmp_path / "a mirror").joinpath(PATH).parent.mkdir(parents=True)
    (folder / PATH).write_bytes(deb())
    files = {name: f"./usr/{name}" for name in os.listdir(TOOLS / "criu/lib")}
    package = Package(PATH, len(deb()), hashlib.sha256(deb()).hexdigest(), files)
    monkeypatch.setattr(fetch_programs, "pinned", lambda: [package])
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my $data"))
    monkeypatch.delenv("RAY_CKPT_CRIU")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        (folder / "debian").symlink_to(".")
        monkeypatch.setattr(fetch_programs, "APT", tmp_path)
        source = f"deb http://127.0.0.1:{server.server_port}/debian bookworm main\n"
        (tmp_path / "sources.list").write_text(source)
        yield folder
        server.shutdown()


def setup_command(*flags):
    return CliRunner().invoke(app, ["setup", *map(str, flags)], catch_exceptions=False).stdout


def test_what_it_fetches_is_found_before_an_old_criu_and_restores(mirror, tmp_path, monkeypatch):
    (tmp_path / "criu").write_text('#!/bin/sh\necho "Version: 3.17"\n')
    (tmp_path / "criu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "CRIU 4.2" in setup_command()
    with Engine.start(Plain), Engine.start(Plain, mode="require") as second:
        assert second.info.origin == "restored"


def test_it_fetches_again_only_what_is_not_whole(mirror):
    setup_command("--mirror", mirror)
    program = Path(criu.find()).resolve()
    setup_command("--mirror", mirror / "pool")  # has no package
    (program.parent.parent / "lib/libc.so.6").unlink()
    setup_command("--mirror", mirror)
    assert criu.checked_version(criu.find())
    assert not program.exists()


def test_a_package_that_the_mirror_has_dropped_is_named_with_the_way_out(mirror):
    (mirror / PATH).unlink()
    with pytest.raises(CheckpointError, match=r"criu_4.*404.*--mirror a dated copy"):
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
    assert fetch_programs._apt_mirrors() == ["http://a.invalid/debian", "https://c.invalid/debian"]


def test_another_distribution_is_asked_to_name_a_mirror(mirror, tmp_path):
    (tmp_path / "sources.list").unlink()
    with pytest.raises(ConfigError, match="no Debian mirror, so name one"):
        setup_command()


def test_a_wrong_download_is_refused_and_the_old_programs_stay(mirror, tmp_path):
    setup_command()
    before = sorted((tmp_path / "my $data").rglob("*"))
    fetch_programs.pinned()[0].sha256 = "0" * 64
    with pytest.raises(CheckpointError, match="its SHA-256 is not the pinned"):
        setup_command()
    assert sorted((tmp_path / "my $data").rglob("*")) == before


def test_a_mirror_that_is_neither_folder_nor_url(mirror):
    with pytest.raises(ConfigError, match="Give a folder, or a URL"):
        setup_command("--mirror", "mirror.example/debian")


def test_the_pins_hold_both_programs_and_their_loader():
    names = {name for package in fetch_programs.pinned() for name in package.files}
    assert names >= {*fetch_programs.PROGRAMS, fetch_programs.LOADER, "libc.so.6"}


def test_version():
    said = subprocess.check_output([sys.executable, "-m", "ray_ckpt.cli", "--version"], text=True)
    assert said == f"ray-ckpt {ray_ckpt.__version__}\n"
