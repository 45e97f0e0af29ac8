"""A cold start takes most of a minute, so all tests share one capture and one cold server."""

import pytest

from tests.sglang.servers import BIN, ON_CPU, Launched, require_installed
from tests.support.server_fixtures import launch, restore  # noqa: F401
from tests.support.servers import MODEL, node


@pytest.fixture(scope="session")
def installed():
    require_installed()


@pytest.fixture(scope="session")
def program(installed):
    return BIN / "sglang-fast-launch"


@pytest.fixture(scope="session")
def capture(sglang_capture):
    return sglang_capture


@pytest.fixture(scope="session")
def cold(installed, tiny_model, tmp_path_factory):
    """A launch without the privilege to make a sandbox."""
    folder = tmp_path_factory.mktemp("cold")
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    flags = ["--model-path", tiny_model, "--served-model-name", MODEL, *ON_CPU]
    flags += ["--api-key", "cold-key"]
    return Launched(flags, node(folder), folder, unprivileged).observe("cold-key", "/server_info")
