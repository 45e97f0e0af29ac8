"""Ray nodes on this machine, each with its own cache, and a store on S3."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.fleet.replica import PROJECT
from tests.store.conftest import cached_blobs
from tests.support import ray_nodes
from tests.support.ray_cluster import deploy
from tests.support.ray_nodes import is_cached
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.long]


def serve_on(resource, **options):
    from ray import serve

    from tests.fleet.app import Model

    placed = Model.options(
        ray_actor_options={"num_cpus": 0, "resources": {resource: 0.1}}, **options
    )
    (handle,) = deploy(serve.RunTarget(placed.bind(), route_prefix=None))
    return handle


def command(*arguments):
    words = [sys.executable, "-m", "ray_ckpt.cli", *arguments, "--json"]
    done = subprocess.run(words, cwd=PROJECT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_second_node_restores_through_s3_and_prefetch_fills_both(bucket, tmp_path):
    with ray_nodes.cluster(tmp_path, {"RAY_CKPT_PREFETCH": "0"}) as nodes:
        one, two = (nodes.caches[nodes.add(spot=1, **{name: 1})] for name in ("one", "two"))
        origin, _, token, cache = serve_on("one").remote().result()
        assert (origin, cache) == ("captured", str(one))
        eventually(lambda: any(name.endswith("/manifest") for name in bucket.files()))
        assert serve_on("two").remote().result() == ("restored", "store", token, str(two))

        for cache in (one, two):
            shutil.rmtree(cache)
        everywhere = ["--cluster", "--address", nodes.address]
        outcomes = command("prefetch", "tests.fleet.app:app", *everywhere, "--resource", "spot")
        assert len({outcome["node"] for outcome in outcomes}) == 2
        assert cached_blobs(one) and cached_blobs(two)
        assert len(command("prefetch", outcomes[0]["key"][:8], *everywhere)) == 3

        bucket.relay.state = "down"
        expected = ("restored", outcomes[0]["tier"], token, str(one))
        assert serve_on("one").remote().result() == expected


def test_a_joining_node_fills_its_cache_and_takes_over_from_a_drained_one(bucket, tmp_path):
    import ray
    from ray import serve

    from ray_ckpt.serve import prefetcher

    def prefetchers():
        named = ray.util.list_named_actors(all_namespaces=True)
        return [it for it in named if it["namespace"] == prefetcher.NAMESPACE]

    with ray_nodes.cluster(tmp_path) as nodes:
        first = nodes.add(spot=1)
        handle = serve_on("spot")
        token = handle.remote().result()[2]
        unfit, second = nodes.add(other=1), nodes.add(spot=1)
        eventually(lambda: is_cached(nodes.caches[second]))
        eventually((nodes.caches[second] / "digests").exists)  # its inputs are hashed too

        nodes.drain(first, 120)
        moved = ("restored", "disk", token, str(nodes.caches[second]))
        eventually(lambda: handle.remote().result() == moved)  # a lost request raises
        shown = command("status", "--address", nodes.address)
        assert [it["origin"] for it in shown if it["node"] == second] == ["restored"]
        assert not nodes.caches[unfit].exists()

        assert len(prefetchers()) == 1
        serve.shutdown()
        eventually(lambda: not prefetchers())
