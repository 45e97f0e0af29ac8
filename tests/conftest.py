import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

TOOLS = Path(__file__).parent.parent / ".tools"
# Frequent garbage collection takes a quarter of the time of a large import. See scripts/install.sh.
GC_THRESHOLD = 50_000
# Each new HTTP client parses all trusted certificates, and no test can reach a public server.
ONE_CERTIFICATE = "/etc/ssl/certs/ISRG_Root_X1.pem"
RAY_ON_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",  # or the other groups of tests starve its workers
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    # Less polling by an idle cluster.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "long: run by `make test-long`, not by `make test`")
    if not os.environ.get("LOOPBACK_ONLY"):
        raise pytest.UsageError("Run the tests as: scripts/loopback.py .venv/bin/pytest")
    if (TOOLS / "criu/bin/criu").exists():
        os.environ.setdefault("RAY_CKPT_CRIU", str(TOOLS / "criu/bin/criu"))
        os.environ["PATH"] = f"{TOOLS}/criu/bin:{os.environ['PATH']}"  # for the fetched pasta
    os.environ.update(RAY_ON_A_BUSY_MACHINE, TESTS_GC_THRESHOLD=str(GC_THRESHOLD))
    if os.path.exists(ONE_CERTIFICATE):
        os.environ["SSL_CERT_FILE"] = ONE_CERTIFICATE
    gc.set_threshold(GC_THRESHOLD)
    # A shell's background job ignores Ctrl-C, and the servers under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python spend seconds on collecting garbage before they exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs a real NVIDIA GPU")


@pytest.fixture(autouse=True)
def own_store_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_CKPT_MODE", raising=False)
    monkeypatch.delenv("RAY_CKPT_KEY", raising=False)
    monkeypatch.delenv("RAY_CKPT_TRUST_STORE", raising=False)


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


@pytest.fixture(scope="session")
def sglang_capture(tiny_model, tmp_path_factory):
    """Here, because tests/vllm/ puts it behind a gateway too."""
    from tests.sglang.servers import first_launch

    with first_launch(tiny_model, tmp_path_factory.mktemp("capture")) as capture:
        yield capture


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    (folder := tmp_path / "app").mkdir()
    monkeypatch.chdir(folder)
    return folder
