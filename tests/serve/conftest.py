"""A Ray cluster takes seconds to start and to stop, so the modules in this folder share one."""

from contextlib import ExitStack

import pytest

from tests.support import ray_cluster
from tests.support.ray_cluster import PROJECT
from tests.support.ray_nodes import patient_start
from tests.support.waiting import eventually

SERVICER = "ray.serve.generated.serve_pb2_grpc.add_UserDefinedServiceServicer_to_server"
SETTINGS = {
    "PYTHONPATH": f"{PROJECT}:{PROJECT / 'examples'}",
    "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1",
    "RAY_SERVE_REPLICA_AUTOSCALING_METRIC_RECORD_INTERVAL_S": "1",
    "RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "1",  # not the default in older Ray
}


# Not for the session: a process joins one cluster at a time, and other folders start their own.
@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    starting = ray_cluster.cluster(folder, grpc_servicers=[SERVICER], env=SETTINGS, num_gpus=1)
    with ExitStack() as stack:
        with patient_start():
            started = stack.enter_context(starting)
        yield started


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    """The shared cluster, with no applications. Snapshots of earlier modules stay in its store."""
    from ray import serve

    yield shared_cluster
    for name in serve.status().applications:
        serve.delete(name, _blocking=False)
    eventually(lambda: not serve.status().applications)
