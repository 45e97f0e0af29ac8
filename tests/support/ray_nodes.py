"""Several Ray nodes on this machine, each with its own cache. The head runs no replica."""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from ray_ckpt.store.repository import Repository
from tests.support.ray_cluster import PROJECT

_SMALL = {"object_store_memory": 80 << 20, "num_cpus": 0}


def is_cached(folder):
    """Whether this cache holds all of some snapshot in the default store."""
    with mock.patch.dict(os.environ, RAY_CKPT_CACHE_DIR=str(folder)):
        repository = Repository(os.environ["RAY_CKPT_STORE"])
        for key in repository.catalog.all_keys():
            for snapshot in repository.store.cache.snapshots(key):
                snapshot.close()
                return True
    return False


@contextlib.contextmanager
def patient_start():
    """On a busy machine, a node would miss Ray's fixed 30 s for its start.

    So Ray gets a slower clock, and each node a session, by which Linux shares the cores.
    """
    from ray._private import node, services

    start = functools.partial(services.ConsolePopen, start_new_session=True)
    slow = mock.Mock(wraps=time, monotonic=lambda: time.monotonic() / 10)
    with mock.patch.object(services, "ConsolePopen", start), mock.patch.object(node, "time", slow):
        yield


class Nodes:
    def __init__(self, cluster, folder):
        self._cluster, self._folder, self._count = cluster, Path(folder), 0
        self.address, self.caches = cluster.address, {}

    def add(self, **resources):
        """Returns its id."""
        self._count += 1
        cache = self._folder / f"node-{self._count}"
        with mock.patch.dict(os.environ, RAY_CKPT_CACHE_DIR=str(cache)), patient_start():
            node = self._cluster.add_node(resources=resources, **_SMALL)
        self.caches[node.node_id] = cache
        return node.node_id

    def drain(self, node_id, seconds):
        """What `ray drain-node` does on a notice of preemption."""
        import ray
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline = round((time.time() + seconds) * 1000)
        gcs = ray._raylet.GcsClient(address=self.address)
        accepted, why = gcs.drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, "spot", deadline)
        assert accepted, why

    def kill(self, node_id):
        """All its processes end at once, as when its machine is taken away."""
        (node,) = (it for it in self._cluster.worker_nodes if it.node_id == node_id)
        processes = []
        with contextlib.suppress(psutil.NoSuchProcess):
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            processes = [raylet, *raylet.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def cluster(folder, env=None, **serve_options):
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from ray_ckpt.serve.commands.shutdown import disconnect

    with contextlib.ExitStack() as stack:
        # Not under `folder`: the path of a Unix socket has at most 107 bytes.
        scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        settings = {
            "PYTHONPATH": str(PROJECT),
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",  # or other work on the machine starves them
            "RAY_TMPDIR": stack.enter_context(scratch),
            "RAY_CKPT_CACHE_DIR": str(Path(folder, "head")),
            **(env or {}),
        }
        stack.enter_context(mock.patch.dict(os.environ, settings))
        nodes = Cluster()
        stack.callback(nodes.shutdown)
        with patient_start():
            nodes.add_node(include_dashboard=False, **_SMALL)
        ray.init(address=nodes.address, log_to_driver=False)
        stack.callback(disconnect)
        stack.callback(serve.shutdown)
        serve.start(**serve_options or {"proxy_location": "Disabled"})
        yield Nodes(nodes, folder)
