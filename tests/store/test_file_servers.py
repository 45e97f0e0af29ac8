"""Stores and caches on a file server that does not trust root. FUSE stands in for NFS."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.container import UID, inside

PROGRAM = """
import mmap, os

class Mapped:
    def __init__(self):
        with open(os.environ["WEIGHTS"], "rb") as file:
            self.weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.drawn = os.urandom(8)

    def sample(self):
        return self.drawn + self.weights[-8:]
"""
OWNER = """
import os, shutil
from ray_ckpt import Engine

with Engine.start("program:Mapped") as engine:
    assert engine.info.origin == "captured", engine.info.reason
    sample = engine.call("sample")
os.unlink(os.environ["WEIGHTS"])
shutil.rmtree(os.environ["RAY_CKPT_CACHE_DIR"])
with Engine.start("program:Mapped", mode="require") as engine:
    assert engine.call("sample") == sample
"""


@contextmanager
def served(exported, mount, squashed_client):
    """Either only UID may enter, and root may not; or all files belong to nobody."""
    if squashed_client:
        command = ["bindfs", "--force-user=65534", "--chown-deny"]
    else:
        kept = "+sys_admin,+dac_override"
        command = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        command += [f"--inh-caps={kept}", f"--ambient-caps={kept}", "bindfs", "--no-allow-other"]
    subprocess.run([*command, exported, mount], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


@pytest.mark.long
@pytest.mark.parametrize("owner", ["user", "root"])
@pytest.mark.parametrize("sealed", [False, True], ids=["in-place", "through-the-cache"])
def test_root_needs_no_rights_in_the_store_or_the_cache(owner, sealed, tmp_path, monkeypatch):
    exported, mount = tmp_path / "exported", tmp_path / "nfs"
    for folder in (exported, mount):
        folder.mkdir()
    subprocess.run(["chown", f"{UID}:{UID}", exported, mount], check=True)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "weights").write_bytes(bytes(range(256)) * (12 << 10))
    monkeypatch.setenv("WEIGHTS", str(tmp_path / "weights"))
    monkeypatch.setenv("RAY_CKPT_STORE", str(mount / "store"))
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(mount / "cache"))
    monkeypatch.setenv("RAY_CKPT_KEY", "a sealing key for this test" * sealed)
    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "0" if sealed else "1")
    container = inside("--work", tmp_path, *["--user", "--sudo"] * (owner == "user"))
    with served(exported, mount, squashed_client=owner == "root"):
        for words in (["-c", OWNER], ["-m", "ray_ckpt.cli", "doctor"])[: 2 - sealed]:
            done = subprocess.run(
                [*container, sys.executable, *words], cwd=tmp_path, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
    assert not list(tmp_path.glob("ray-ckpt-*/_limbo/*"))
