"""Replicas in less usual circumstances."""

import os
import re
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from ray_ckpt import CheckpointMixin, checkpointable
from ray_ckpt.workloads.python.inside import main
from tests.support import ray_cluster
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
QUICK = {"graceful_shutdown_wait_loop_s": 0.1, "max_constructor_retry_count": 1}


class Probe(CheckpointMixin):
    def __init__(self, label):
        self.token, self.config = os.urandom(8).hex(), None
        if label == "shard":
            self.shard = serve.get_replica_context().rank
        if label == "broken":
            raise ValueError("no weights here")

    def reconfigure(self, config):
        self.config = config

    def __call__(self):
        return {
            "info": self.checkpoint_info,
            "token": self.token,
            "config": self.config,
            "gpus": (os.environ.get("CUDA_VISIBLE_DEVICES"), ray.get_gpu_ids()),
            "in engine": main.running(),
            "replica": serve.get_replica_context().replica_tag,
        }

    def crash(self):
        os._exit(3)


def build(args):
    return serve.deployment(checkpointable(Probe), **QUICK).bind(args["label"])


class Forgetful:
    """Loading this argument in a replica turns its Ray into one that lacks a private name."""

    def __reduce__(self):
        return forget, ()


def forget():
    if os.environ.pop("FORGETFUL", None):
        del serve.handle._DeploymentResponseBase._fetch_future_result_async
    return Forgetful()


def target(label, name=None, mode=None, **options):
    deployment = serve.deployment(checkpointable(mode=mode)(Probe), **QUICK, **options)
    return serve.RunTarget(deployment.bind(label), name or label, route_prefix=None)


def in_env(**runtime_env):
    return {"ray_actor_options": {"runtime_env": runtime_env}}


def ask(name):
    return serve.get_app_handle(name).remote().result(timeout_s=120)


@pytest.fixture(autouse=True)
def no_applications_left(cluster):
    yield
    for name in serve.status().applications:
        serve.delete(name, _blocking=False)


def test_whatever_prevents_a_snapshot_it_serves_and_says_why(cluster):
    ray_cluster.deploy(
        target("no-criu", **in_env(env_vars={"RAY_CKPT_CRIU": "/absent/criu"})),
        target("shard"),
        target(object(), "no-encoding"),
        target(Forgetful(), "old-ray", **in_env(env_vars={"FORGETFUL": "1"})),
    )
    for name, reason in {
        "no-criu": "/absent/criu",
        "shard": "reads the replica's rank",
        "no-encoding": "no canonical encoding",
        "old-ray": "lacks ray.serve.handle._DeploymentResponseBase._fetch_future_result_async",
    }.items():
        seen = ask(name)
        assert (seen["info"].origin, seen["in engine"]) == ("cold", name != "old-ray")
        assert reason in seen["info"].reason
        assert reason in cluster.replica_log(seen["replica"])


class Index(CheckpointMixin):
    async def __init__(self, embedder):
        self.vectors = await embedder.remote()
        self.thread = threading.get_ident()

    def __call__(self):
        yield self.checkpoint_info.origin, serve.get_replica_context().replica_tag
        yield threading.get_ident() == self.thread


def test_an_unpinned_handle_call_serves_cold_and_generators_stay_on_the_loop(
    cluster,
):
    embedder = serve.deployment(Probe, name="Embedder", **QUICK).bind("plain")
    on_the_loop = in_env(env_vars={"RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "0"})
    index = serve.deployment(checkpointable(Index), **QUICK, **on_the_loop).bind(embedder)
    (handle,) = ray_cluster.deploy(serve.RunTarget(index, "index", route_prefix=None))
    (origin, replica), same_thread = handle.options(stream=True).remote()
    assert (origin, same_thread) == ("cold", True)
    assert "took data from the deployment Embedder while it" in cluster.replica_log(replica)


class Translator(CheckpointMixin):
    def __init__(self):
        self.language = serve.get_replica_context().deployment
        self.after_restore()

    def after_restore(self):
        self.tag = serve.get_replica_context().replica_tag

    def __call__(self):
        is_own_tag = self.tag == serve.get_replica_context().replica_tag
        return self.checkpoint_info.origin, self.language, is_own_tag


@pytest.mark.long
def test_what_a_start_read_of_its_replica_is_an_input_unless_it_is_read_again():
    for app, language, origin in [
        ("first", "french", "captured"),
        ("second", "german", "captured"),
        ("third", "french", "restored"),
    ]:
        bound = serve.deployment(checkpointable(Translator), name=language, **QUICK).bind()
        (handle,) = ray_cluster.deploy(serve.RunTarget(bound, app, route_prefix=None))
        assert handle.remote().result() == (origin, language, True)


@pytest.mark.long
def test_only_a_shell_goes_without_a_thread_for_user_code():
    def wrapper_of(replica):
        return replica._replica_impl._user_callable_wrapper._run_user_code_in_separate_thread

    plain = serve.deployment(Probe, **QUICK).bind(checkpointable(Probe))
    ray_cluster.deploy(target("shell"), serve.RunTarget(plain, "plain", route_prefix=None))
    threaded = {}
    for name in ("shell", "plain"):
        actor = ray.get_actor(f"SERVE_REPLICA::{name}#Probe#{ask(name)['replica']}", "serve")
        threaded[name] = ray.get(actor.__ray_call__.remote(wrapper_of))
    assert threaded == {"shell": False, "plain": True}


@pytest.mark.long
def test_a_failed_start_gives_its_reason():
    with pytest.raises(RuntimeError, match=r'(?s)raise ValueError\("no weights here"\)'):
        ray_cluster.deploy(target("broken"))
    with pytest.raises(RuntimeError, match=r'(?s)Cannot restore Probe, and the mode is "require"'):
        ray_cluster.deploy(target("never built", "required", mode="require"))


@pytest.mark.long
def test_a_config_file_scales_and_reconfigures_on_fractions_of_a_gpu():
    def apply(replicas, config):
        deployment = {"name": "Probe", "num_replicas": replicas, "user_config": config}
        deployment["ray_actor_options"] = {"num_gpus": 0.5}
        application = {"name": "config", "import_path": f"{__name__}:build", "route_prefix": None}
        application |= {"args": {"label": "config"}, "deployments": [deployment]}
        # What `serve deploy` does, by way of the dashboard.
        serve.context._get_global_client().deploy_apps(
            ServeDeploySchema(applications=[application]), _blocking=True
        )

    def two_answers():
        seen = {(it := ask("config"))["replica"]: it for _ in range(20)}
        return len(seen) == 2 and all(it["config"] == {"n": 2} for it in seen.values()) and seen

    apply(1, {"n": 1})
    first = ask("config")
    assert (first["info"].origin, first["config"]) == ("captured", {"n": 1}), first["info"].reason
    apply(2, {"n": 2})
    seen = eventually(two_answers)
    assert seen.pop(first["replica"])["info"].origin == "captured"
    (second,) = seen.values()
    assert (second["info"].origin, second["token"]) == ("restored", first["token"])
    assert second["gpus"][0] == str(second["gpus"][1][0]) == "0"


def engine_of(name):
    controller = serve.context._get_global_client()._controller
    details = ray.get(controller.get_serve_instance_details.remote())["applications"][name]
    (replica,) = [
        it for it in details["deployments"]["Probe"]["replicas"] if it["state"] == "RUNNING"
    ]
    return next(
        process
        for process in psutil.Process(replica["pid"]).children(recursive=True)
        if "ray_ckpt.workloads.python.inside.main" in " ".join(process.cmdline())
    )


@pytest.mark.long
def test_a_dead_or_stuck_engine_is_replaced_and_its_callers_get_an_error(cluster):
    limits = {"health_check_period_s": 0.2, "health_check_timeout_s": 3}
    (handle,) = ray_cluster.deploy(target("mortal", **limits, graceful_shutdown_timeout_s=1))
    first = ask("mortal")
    with pytest.raises(ray.exceptions.ActorDiedError):
        handle.crash.remote().result(timeout_s=120)
    assert "exited with status 3" in cluster.replica_log(first["replica"])
    second = ask("mortal")
    assert (second["info"].origin, second["token"]) == ("restored", first["token"])

    engine = engine_of("mortal")
    engine.send_signal(signal.SIGSTOP)
    with pytest.raises(ray.exceptions.ActorDiedError):
        ask("mortal")
    assert ask("mortal")["replica"] != second["replica"]
    eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.long
def test_status_shows_how_each_replica_started(cluster):
    quick = {"ray_actor_options": {"num_cpus": 0}, **QUICK}
    model = serve.deployment(checkpointable(Probe), **quick)
    cold = serve.deployment(checkpointable(Probe, mode="off"), **quick)
    ray_cluster.deploy(
        serve.RunTarget(model.bind("status"), name="first", route_prefix=None),
        serve.RunTarget(cold.bind("status"), name="off", route_prefix=None),
    )
    ray_cluster.deploy(serve.RunTarget(model.bind("status"), name="second", route_prefix=None))
    address = ray.get_runtime_context().gcs_address
    words = [sys.executable, "-m", "ray_ckpt.cli", "status", "--address", address]
    lines = subprocess.check_output(words, text=True, timeout=200).splitlines()
    rows = {line.partition("/")[0]: line.split(None, 3)[-1] for line in lines}
    assert re.fullmatch(r"RUNNING +captured +\w+ +[\d.]+ s +- +\w.*snapshot.*", rows["first"])
    assert re.fullmatch(r"RUNNING +restored +\w+ +[\d.]+ s +-?[\d.]+ s", rows["second"])
    assert re.fullmatch(r'RUNNING +cold +- +[\d.]+ s +- +the mode is "off"', rows["off"])
    assert "Restores saved" in lines[-1]
