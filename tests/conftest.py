import os
import signal
import tempfile
from pathlib import Path

import pytest

TOOLS = Path(__file__).parent.parent / ".tools"


def pytest_configure(config):
    config.addinivalue_line("markers", "long: run by `make test-long`, not by `make test`")
    if not os.environ.get("LOOPBACK_ONLY"):
        raise pytest.UsageError("Run the tests as: scripts/loopback.py .venv/bin/pytest")
    if (TOOLS / "criu/bin/criu").exists():
        os.environ.setdefault("RAY_CKPT_CRIU", str(TOOLS / "criu/bin/criu"))
    # A shell's background job ignores Ctrl-C, and the servers under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs a real NVIDIA GPU")


@pytest.fixture(autouse=True)
def own_store_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_CKPT_MODE", raising=False)
    monkeypatch.delenv("RAY_CKPT_KEY", raising=False)


@pytest.fixture(autouse=True)
def no_stale_bytecode(request, monkeypatch):
    """Quick tests edit a module twice in a second, and Python would reuse the first bytecode."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.fixture
def store_in_ram(own_store_and_cache, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("RAY_CKPT_STORE", folder)
        yield Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small chat model with random weights."""
    from tests.support.tiny_model import write

    return write(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    (folder := tmp_path / "app").mkdir()
    monkeypatch.chdir(folder)
    return folder
