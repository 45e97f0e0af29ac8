"""The policies under real Ray Serve, with real restores."""

import os
import time

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from benchmarks.serve import autoscaling_live as live
from ray_ckpt.serve.autoscaling import restore_aware_config
from tests.support.ray_cluster import PROJECT
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def controller_log(cluster):
    return "".join(path.read_text() for path in cluster.logs.glob("serve/controller*.log"))


@pytest.mark.long
def test_bursts_drive_a_deployment_from_zero_to_two_and_back(cluster, tmp_path):
    # With no value on waiting, the idle time stays in proportion on a slow machine.
    handle = live.deploy(live.two_replicas(0), str(tmp_path), graceful_shutdown_wait_loop_s=0.1)
    bursts = [live.burst(handle, 0) for _ in range(3)]
    serve.delete(live.APP)

    assert [len(burst.answers) for burst in bursts] == [len(burst.arrivals) for burst in bursts]
    replicas = dict.fromkeys(answer for burst in bursts for answer in burst.answers)
    assert [origin for _, origin, _ in replicas] == ["captured"] + ["restored"] * 5
    assert len({token for _, _, token in replicas}) == 1
    assert "Policy failed" not in controller_log(cluster)


@pytest.mark.long
def test_one_request_from_a_starved_caller_starts_one_replica(cluster, tmp_path):
    """The caller is stopped while the replica starts, as if a busy host gave it no CPU."""
    go = tmp_path / "go"
    config = restore_aware_config(max_replicas=2, initial_replicas=0, wait_cost=100)

    @serve.deployment(autoscaling_config=config, ray_actor_options={"num_cpus": 0})
    class Model:
        def __init__(self):
            eventually(go.exists)

        def __call__(self):
            return "answered"

    @ray.remote(num_cpus=0)
    class Caller:
        def pid(self):
            return os.getpid()

        def call(self):
            return serve.get_app_handle(live.APP).remote().result()

    serve.run(Model.bind(), name=live.APP, route_prefix=None)
    caller = Caller.remote()
    process = psutil.Process(ray.get(caller.pid.remote()))
    answer = caller.call.remote()
    eventually(lambda: live.replica_states().get("STARTING"))
    time.sleep(1)  # the caller's next reports cover only the time in which the request has waited
    process.suspend()
    try:
        go.touch()
        eventually(lambda: live.replica_states().get("RUNNING"))
        time.sleep(3)  # four times the age that the counts have on an idle host
        assert sum(live.replica_states().values()) == 1
    finally:
        process.resume()
    assert ray.get(answer) == "answered"
    serve.delete(live.APP)


def apply(config, status):
    _get_global_client().deploy_apps(ServeDeploySchema(**config))
    eventually(lambda: getattr(application(), "status", None) == status, 300)


def application():
    return serve.status().applications.get("autoscaled")


@pytest.mark.long
def test_the_example_yaml_deploys_and_a_bad_setting_in_it_fails_the_deployment(cluster):
    config = yaml.safe_load((PROJECT / "examples/autoscaling.yaml").read_text())
    config["applications"][0]["args"] = {"load_s": 0}
    policy = config["applications"][0]["deployments"][0]["autoscaling_config"]["policy"]

    policy["policy_kwargs"] = {"wait_cost": -1}
    apply(config, "DEPLOY_FAILED")
    assert "wait_cost is -1. Give a number" in application().deployments["Model"].message

    policy["policy_kwargs"] = {"wait_cost": 0}
    apply(config, "RUNNING")
    assert httpx.get(cluster.url, timeout=120).json()["origin"] in ("captured", "restored")
    assert "'RestoreAwarePolicy' with kwargs: {'wait_cost': 0}" in controller_log(cluster)
