import os
import subprocess
import sys
from pathlib import Path

import pytest

from ray_ckpt.store.remote.workers import Workers
from ray_ckpt.store.repository import Repository
from tests.support.cli import cli  # noqa: F401
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.snapshots import SECRET

KINDS = ["local", "local-sealed", "s3", "s3-sealed"]
ROOT = Path(__file__).parents[2]


class LocalStore:
    """The same handles as a Bucket has."""

    def __init__(self, path):
        self.path, self.url = path, str(path)

    def files(self):
        paths = (path for path in self.path.rglob("*") if path.is_file())
        return sorted(str(path.relative_to(self.path)) for path in paths)

    def read(self, name):
        return (self.path / name).read_bytes()

    def write(self, name, data):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def delete(self, name):
        (self.path / name).unlink()


def stores(*kinds):
    """Run a test with these kinds of `store`. Without any, the last of all four is a long test."""
    marks = {"s3": [pytest.mark.slow], "s3-sealed": [pytest.mark.slow]}
    marks["s3-sealed"] += [] if kinds else [pytest.mark.long]
    kinds = [pytest.param(kind, marks=marks.get(kind, [])) for kind in kinds or KINDS]
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.fixture
def store(request, tmp_path, monkeypatch, own_store_and_cache):
    kind = getattr(request, "param", "local")
    if kind.endswith("sealed"):
        monkeypatch.setenv("RAY_CKPT_KEY", SECRET)
    return request.getfixturevalue("bucket") if "s3" in kind else LocalStore(tmp_path / "store")


@pytest.fixture
def node(tmp_path, monkeypatch, own_store_and_cache):
    """Makes the default store's Repository as the named node has it, with that node's cache."""

    def on(name, **options):
        monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / name))
        return Repository(os.environ["RAY_CKPT_STORE"], options)

    return on


@pytest.fixture
def worker_results(monkeypatch):
    """Has two worker processes download any snapshot, and lists whether each request succeeded."""
    results = []

    class Noted(Workers):
        def copy(self, *args):
            results.append(result := super().copy(*args))
            return result

    monkeypatch.setattr(
        Workers, "if_worthwhile", lambda catalog, _, stall: Noted(catalog, 2, stall)
    )
    return results


@pytest.fixture
def python():
    """Starts a script in another process, where `repository` is the default store."""
    started = []
    preamble = (
        "import os, sys, time\n"
        "from ray_ckpt.store.repository import Repository\n"
        "from tests.support.snapshots import *\n"
        "repository = Repository(os.environ['RAY_CKPT_STORE'])\n"
    )

    def start(code, wrapper=()):
        command = [*wrapper, sys.executable, "-c", preamble + code]
        started.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def small_mount(tmp_path):
    """Mounts a RAM file system of a given size."""
    mounted = []

    def mount(name, size):
        path = tmp_path / name
        path.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", path]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        mounted.append(path)
        return path

    yield mount
    for path in mounted:
        subprocess.run(["umount", "--lazy", path], check=True)


def cached_blobs(folder):
    return sorted(path for path in Path(folder).rglob("*.blob*"))
