import shutil
import tempfile
from pathlib import Path

import pytest

from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
from tests.support.ports import free_port
from tests.workloads.command.launches import HERE, compile_server


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working folder, with what app.py and server.c read."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(HERE / "app.py", folder)
    (folder / "data.txt").write_text("one")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def port():
    return free_port()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    return compile_server(tmp_path_factory.mktemp("compiled") / "server")


@pytest.fixture
def public_folder():
    """An empty folder that other users may read, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        yield folder
