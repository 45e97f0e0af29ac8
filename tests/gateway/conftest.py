import re
import sys
from contextlib import ExitStack

import pytest

from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
from tests.support.gateway import Gateway, small
from tests.support.servers import node


@pytest.fixture(scope="module")
def running_gateway(tmp_path_factory):
    """Starts gateways that the tests of one file share."""
    started = []
    with ExitStack() as stack:

        def start(config, **env):
            folder = tmp_path_factory.mktemp("gateway")
            started.append(stack.enter_context(Gateway(folder, config, node(folder, **env))))
            return started[-1]

        yield start
        for gateway in started:
            # A real server prints tracebacks of its own, from its own environment.
            ours = rf'File "({re.escape(sys.prefix)}|.*/ray_ckpt/(gateway|pool))/.*'
            assert re.findall(ours, gateway.log) == []


@pytest.fixture(scope="module")
def gateway(running_gateway):
    """Two models, of which one is awake at a time."""
    models = {"a": small("a", aliases=["org/first"], env={"OWN": "1.10"}), "b": small("b")}
    limits = {"max_awake": 1, "time_slice": 0.2, "max_queue": 8, "max_request_size": "4MiB"}
    config = {"models": models, "allowed_origins": "HTTPS://Chat.example:443/", **limits}
    return running_gateway(config, RAY_CKPT_API_KEY="the-key", RAY_CKPT_ADMIN_KEY="the-admin-key")
