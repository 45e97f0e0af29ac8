"""Two Ray nodes on this machine, each with its own cache, and a store on S3."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.fleet.replica import PROJECT
from tests.store.conftest import cached_blobs
from tests.support.ray_cluster import deploy, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def address(bucket, tmp_path, monkeypatch):
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from ray_ckpt.serve.leaving import disconnect

    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    with ExitStack() as stack:
        # Not under tmp_path: the path of a Unix socket has at most 107 bytes.
        scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        monkeypatch.setenv("RAY_TMPDIR", stack.enter_context(scratch))
        head = {"include_dashboard": False}
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        for name, extra in (("one", head), ("two", {})):
            with mock.patch.dict(os.environ, RAY_CKPT_CACHE_DIR=str(tmp_path / name)):
                cluster.add_node(
                    num_cpus=0, resources={name: 1}, object_store_memory=80 << 20, **extra
                )
        ray.init(address=cluster.address)
        stack.callback(disconnect)
        stack.callback(serve.shutdown)
        serve.start(proxy_location="Disabled")
        yield cluster.address


def serve_on(node):
    from ray import serve

    from tests.fleet.app import Model

    placed = Model.options(ray_actor_options={"num_cpus": 0, "resources": {node: 0.1}})
    (handle,) = deploy(serve.RunTarget(placed.bind(), route_prefix=None))
    return handle.remote().result()


def prefetch(*arguments):
    command = [sys.executable, "-m", "ray_ckpt.cli", "prefetch", *arguments, "--json"]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_second_node_restores_through_s3_and_prefetch_fills_both(address, bucket, tmp_path):
    origin, _, token, cache = serve_on("one")
    assert (origin, cache) == ("captured", str(tmp_path / "one"))
    eventually(lambda: any(name.endswith("/manifest") for name in bucket.files()))
    assert serve_on("two") == ("restored", "store", token, str(tmp_path / "two"))

    for node in ("one", "two"):
        shutil.rmtree(tmp_path / node)
    outcomes = prefetch("tests.fleet.app:app", "--cluster", "--address", address)
    assert len({outcome["node"] for outcome in outcomes}) == 2
    assert cached_blobs(tmp_path / "one") and cached_blobs(tmp_path / "two")
    key = outcomes[0]["key"]
    assert len(prefetch(key[:8], "--cluster", "--address", address, "--resource", "two")) == 1

    bucket.relay.state = "down"
    assert serve_on("one") == ("restored", outcomes[0]["tier"], token, str(tmp_path / "one"))
