import pytest

from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
from tests.support.gateway import Gateway, small
from tests.support.servers import node


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Two models, of which one is awake at a time."""
    folder = tmp_path_factory.mktemp("gateway")
    models = {"a": small("a", aliases=["org/first"], env={"OWN": "1.10"}), "b": small("b")}
    limits = {"max_awake": 1, "time_slice": 0.2, "max_queue": 8, "max_request_size": "4MiB"}
    env = node(folder, RAY_CKPT_API_KEY="the-key", RAY_CKPT_ADMIN_KEY="the-admin-key")
    with Gateway(folder, {"models": models, **limits}, env) as running:
        yield running
        assert "Traceback" not in running.log
