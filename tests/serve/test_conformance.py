"""Every case runs three ways, and expects the same: undecorated, first replica, restored replica.

Each way is an application of its own, so a restored replica also has another name than the first.
"""

import contextlib
import dataclasses
import re
import time
from pathlib import Path

import grpc
import httpx
import numpy
import pytest
import ray
from ray import serve
from ray.serve import grpc_util
from ray.serve._private import constants, http_util
from ray.serve.exceptions import RequestCancelledError
from ray.serve.generated import serve_pb2_grpc
from ray.serve.generated.serve_pb2 import UserDefinedMessage
from ray.serve.handle import DeploymentHandle
from websockets.sync.client import connect

from ray_ckpt import checkpointable
from ray_ckpt.serve.shell import PUBLISHED
from tests.serve import deployments
from tests.serve.deployments import Core, Downstream, Refusal, web_class
from tests.support import ray_cluster
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
WAYS = {
    "undecorated": lambda cls: cls,
    "captured": checkpointable,
    "restored": checkpointable(mode="require"),
}
# One client, since making one takes long; no connection is kept, since some tests drop theirs.
http = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
QUICK = {
    "graceful_shutdown_wait_loop_s": 0.1,
    "health_check_period_s": 1,
    "max_constructor_retry_count": 1,
}


@dataclasses.dataclass
class Way:
    name: str
    cluster: ray_cluster.Cluster
    folder: Path
    core: object = None
    web: object = None
    reply: type = None

    def targets(self):
        downstream = serve.deployment(Downstream, max_ongoing_requests=20, **QUICK).bind()
        core = serve.deployment(
            WAYS[self.name](Core),
            max_ongoing_requests=20,
            user_config={"way": self.name},
            autoscaling_config={"min_replicas": 1, "max_replicas": 1},
            request_router_config={"request_routing_stats_period_s": 1},
            **QUICK,
        )
        core = core.bind({"nested": [downstream]}, str(self.folder))
        web, self.reply = web_class()
        web = serve.deployment(WAYS[self.name](web), **QUICK).bind(str(self.folder))
        yield serve.RunTarget(core, self.name, f"/{self.name}")
        yield serve.RunTarget(web, f"{self.name}-web", f"/{self.name}-web")

    def call(self, method, *args, **kwargs):
        return getattr(self.core, method).remote(*args, **kwargs).result(timeout_s=120)

    def stream(self, method, *args):
        return self.core.options(method_name=method, stream=True).remote(*args)

    def url(self, kind):
        return f"{self.cluster.url}/{self.name}?kind={kind}"

    def web_url(self, path):
        return f"{self.cluster.url}/{self.name}-web{path}"

    def wait_for(self, event, handle=None):
        eventually(lambda: (handle or self.core).saw.remote(event).result())

    def metric(self, name, *labels):
        """The values of the samples that have all these labels."""
        return [
            float(line.split()[-1])
            for line in self.cluster.metrics()
            if line.startswith(f"ray_{name}{{") and all(label in line for label in labels)
        ]


@pytest.fixture(scope="module")
def ways(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    ways = {name: Way(name, cluster, folder) for name in WAYS}
    ray_cluster.deploy(*ways["undecorated"].targets(), *ways["captured"].targets())
    ray_cluster.deploy(*ways["restored"].targets())
    for way in ways.values():
        way.core, way.web = map(serve.get_app_handle, (way.name, f"{way.name}-web"))
        for handle in (way.core, way.web) if way.name != "undecorated" else ():
            info = getattr(handle, PUBLISHED).remote().result()
            assert info["origin"] == way.name, info["reason"]
    return ways


@pytest.fixture(params=WAYS)
def way(request, ways):
    return ways[request.param]


@pytest.fixture(params=["captured", "restored"])
def decorated(request, ways):
    return ways[request.param]


@pytest.fixture
def stub(way):
    with grpc.insecure_channel(way.cluster.grpc_address) as channel:
        yield serve_pb2_grpc.UserDefinedServiceStub(channel)


def test_restored_replicas_never_ran_init(ways):
    for deployment in ("core", "web"):
        plain, first, copy = (
            getattr(way, deployment).whoami.remote().result() for way in ways.values()
        )
        assert plain["token"] != first["token"] == copy["token"]
        assert first["replica"] != copy["replica"]


def test_replica_context(way):
    me = way.call("whoami")
    assert (me["app"], me["deployment"], me["is servable"]) == (way.name, "Core", True)


def test_calls(way):
    assert way.call("echo", 1, name="two") == ((1,), {"name": "two"})
    assert way.core.remote("plain call").result() == "plain call"
    assert way.call("static") == "static"
    assert way.call("local_class").value == 5
    with pytest.raises(Exception, match=r"does not exist.*echo"):
        way.call("absent")


def test_a_class_sent_by_value_is_one_class(way):
    recognised, reply = way.web.answer.remote(way.reply()).result()
    assert recognised
    assert type(reply) is way.reply


def test_large_arrays(way):
    array = numpy.random.default_rng(0).random((1000, 1000))
    (echoed,), _ = way.call("echo", array)
    assert numpy.array_equal(echoed, array)
    (echoed, _), _ = way.call("echo", array, Path("with another type"))
    assert numpy.array_equal(echoed, array)


def test_sync_methods_run_at_once(way):
    responses = [way.core.meet.remote() for _ in range(4)]
    assert sorted(response.result() for response in responses) == [0, 1, 2, 3]


def test_a_task_made_in_init_keeps_running(way):
    ticks = way.call("get", "ticks")
    eventually(lambda: way.call("get", "ticks") > ticks)


def test_exceptions(way):
    with pytest.raises(Refusal) as caught:
        way.call("refuse")
    assert 'raise Refusal("not today")' in str(caught.value)
    assert type(caught.value.cause) is Refusal


def test_generators(way):
    assert list(way.stream("count", 200)) == list(range(200))
    stream = way.stream("acount", 2)
    assert [next(stream), next(stream)] == [0, 1]
    with pytest.raises(Refusal, match="no more"):
        next(stream)


def test_the_wrong_kind_of_call(way):
    with pytest.raises(TypeError, match="'count' returned a generator"):
        way.call("count", 1)
    with pytest.raises(TypeError, match="did not return a generator"):
        list(way.stream("echo"))


def test_cancelling_a_call(way):
    response = way.core.hang.remote("call")
    way.wait_for("call began")
    response.cancel()
    way.wait_for("call cancelled")
    with pytest.raises(RequestCancelledError):
        response.result()


def test_cancelling_a_stream(way):
    stream = way.stream("drip")
    assert next(stream) == "first"
    way.wait_for("drip began")
    stream.cancel()
    way.wait_for("drip cancelled")


def test_batching(way):
    responses = [way.core.batched.remote(number) for number in range(4)]
    assert [response.result() for response in responses] == [(0, 4), (2, 4), (4, 4), (6, 4)]
    streams = [way.stream("batched_stream", word) for word in "ab"]
    assert [list(stream) for stream in streams] == [["a0", "a1"], ["b0", "b1"]]


def test_multiplexing(way):
    def model(name):
        return way.core.options(multiplexed_model_id=name).multiplexed.remote().result()

    first = model("a")
    assert first.startswith("a:")
    assert model("a") == first
    router = way.core._router._asyncio_router.request_router
    eventually(lambda: any("a" in each.multiplexed_model_ids for each in router._replicas.values()))
    model("b"), model("c")
    assert model("a") != first


def test_reconfigure_gets_todays_config(way):
    assert way.call("get", "configs") == [({"way": way.name}, 0)]


def test_serve_calls_the_hooks(way):
    for event in ("health checked", "routing stats", "autoscaling stats"):
        way.wait_for(event)
    assert way.call("saw", "metadata") == hasattr(constants, "RECORD_REPLICA_METADATA_METHOD")


def test_composition(way):
    assert way.call("compose") == {
        "chained": (way.name, ((way.name, (1,)), 2)),
        "again": (way.name, (1,)),
        "stream": list(range(100)),
        "by name": (way.name, ()),
        "handle app": way.name,
        "same request": True,
    }
    assert way.call("compose_sync") == ((way.name, (1,)), [0, 1, 2])


def test_handles_as_values(way):
    other = serve.get_deployment_handle("Downstream", "captured")
    assert way.call("call_handle", other) == ("captured", ())
    assert way.call("give_handle").remote().result() == (way.name, ())
    assert way.call("call_app", "undecorated") == "static"


@pytest.mark.skipif(not hasattr(DeploymentHandle, "broadcast"), reason="not in this Ray")
def test_broadcast(way):
    assert way.call("compose_broadcast") == [(way.name, (7,))]


def test_errors_from_downstream(way):
    with pytest.raises(Refusal, match="downstream"):
        way.call("compose_error")
    assert way.call("saw", "caught downstream")


def test_cancellation_goes_on_downstream(way):
    downstream = serve.get_deployment_handle("Downstream", way.name)
    response = way.core.compose_hang.remote()
    way.wait_for("child began", downstream)
    response.cancel()
    way.wait_for("child cancelled", downstream)
    assert way.call("compose_timeout") == "timed out"


def test_runtime_context(way):
    assert way.call("runtime") == (ray.get_runtime_context().get_node_id(), [])


def test_http(way):
    reply = http.post(way.url("json"), json=[1], headers={"x-test": "yes"})
    assert reply.json() == {"body": [1], "header": "yes"}
    reply = http.get(way.url("text"))
    assert (reply.text, reply.headers["content-type"]) == ("text", "text/plain; charset=utf-8")
    assert http.get(way.url("none")).content == b""
    reply = http.get(way.url("fail"))
    assert (reply.status_code, reply.text) == (500, "Internal Server Error")


def test_http_responses(way):
    reply = http.get(way.url("response"))
    assert (reply.status_code, reply.headers["x-made"], reply.content) == (201, "yes", b"made")
    way.wait_for("background")
    assert http.get(way.url("file")).text == Path(deployments.__file__).read_text()


def test_http_upload(way):
    chunks = (b"x" * 100_000 for _ in range(80))
    assert http.post(way.url("size"), content=chunks).json() == 8_000_000


def test_http_disconnects(way):
    with http.stream("GET", way.url("stream")) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "first"
        way.wait_for("response began")
    way.wait_for("response cancelled")


@pytest.mark.skipif(
    not hasattr(http_util, "parse_request_timeout_header"), reason="not in this Ray"
)
def test_http_timeout(way):
    reply = http.get(way.url("hang"), headers={"x-request-timeout-seconds": "1"})
    assert reply.status_code == 408
    way.wait_for("request cancelled")


def test_fastapi(way):
    def add(count):
        item = {"name": "a", "count": count}
        return http.post(way.web_url("/items/3"), json=item, headers={"x-user": "me"})

    reply = add(1)
    assert reply.json() == {"shelf": 3, "item": {"name": "a", "count": 1}, "who": "me"}
    assert reply.headers["x-stamp"] == "middleware"
    assert [add(-1).status_code, add("many").status_code] == [409, 422]
    assert http.get(way.web_url("/crash")).status_code == 500
    assert http.get(way.web_url("/absent")).status_code == 404
    assert http.get(way.web_url("/state")).json() == "by lifespan"


def test_fastapi_docs_and_routes(way):
    assert "swagger" in http.get(way.web_url("/docs")).text
    assert "/items/{shelf}" in http.get(way.web_url("/openapi.json")).json()["paths"]
    controller = serve.context._get_global_client()._controller
    details = ray.get(controller.get_serve_instance_details.remote())["applications"]
    assert details[f"{way.name}-web"]["docs_path"] == "/docs"
    assert http.get(way.web_url("/route/7")).json() == f"/{way.name}-web/route/{{n}}"


def test_websockets(way):
    with connect(way.web_url("/chat").replace("http", "ws"), open_timeout=60) as socket:
        for word in ("one", "two"):
            socket.send(word)
            assert socket.recv(60) == word.upper()
    way.wait_for("closed 1000", way.web)


def test_grpc(way, stub):
    to = {"metadata": [("application", way.name)], "timeout": 60}
    reply, call = stub.Method1.with_call(UserDefinedMessage(name="a", num=2), **to)
    assert (reply.greeting, reply.num_x2) == ("hello a", 4)
    assert ("seen", "a") in call.trailing_metadata()
    replies = stub.Streaming(UserDefinedMessage(num=3), **to)
    assert [reply.num_x2 for reply in replies] == [0, 2, 4]
    with pytest.raises(grpc.RpcError) as caught:
        stub.Method2(UserDefinedMessage(), **to)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert caught.value.details() == "no such thing"


@pytest.mark.skipif(not hasattr(grpc_util, "gRPCInputStream"), reason="not in this Ray")
def test_grpc_request_streams(way, stub):
    to = {"metadata": [("application", way.name)], "timeout": 60}
    messages = [UserDefinedMessage(name=name, num=2) for name in "abc"]
    assert stub.ClientStreaming(iter(messages), **to).num_x2 == 6
    assert [reply.greeting for reply in stub.BidiStreaming(iter(messages), **to)] == list("abc")


def test_logs_and_metrics_are_this_replicas(way):
    replica = way.call("whoami")["replica"]
    response = way.core.report.remote(way.name)
    response.result()
    line = rf"{replica} {response.request_id} -- user says {way.name}"
    eventually(lambda: re.search(line, way.cluster.replica_log(replica)))
    assert "whispers" not in way.cluster.replica_log(replica)
    outputs = list(way.cluster.logs.glob("worker-*.out"))
    eventually(lambda: any(f"user prints {way.name}" in path.read_text() for path in outputs))
    mine = (f'replica="{replica}"', f'application="{way.name}"')
    if ray.__version__.startswith("2.55."):
        # Its agent deadlocks if it is scraped just as it first hears of a metric.
        way.call("set_level")
        time.sleep(4)
    assert eventually(lambda: way.metric("core_events_total", *mine)) == [3]
    assert way.metric("core_loads_total", *mine) == [1]  # counted in __init__
    # Ray keeps a gauge for two seconds here.
    assert eventually(lambda: way.call("set_level") or way.metric("core_level", *mine)) == [42]


def test_operators_see_each_start(decorated):
    way, replica = decorated, decorated.call("whoami")["replica"]
    (line,) = re.findall(r".*origin=.*", way.cluster.replica_log(replica))
    assert re.search(rf"origin={way.name} key=\w+ tier=\w+ bytes=\d+ .*=\d", line)
    mine = (f'replica="{replica}"', f'origin="{way.name}"')
    assert eventually(lambda: way.metric("ckpt_starts_total", *mine)) == [1]
    assert way.metric("ckpt_snapshot_bytes_total", *mine)[0] > 1e6
    assert way.metric("ckpt_start_seconds_count", *mine, 'phase="total"') == [1]
    missed = way.metric("ckpt_failures_total", mine[0], 'cause="miss"')
    assert missed == ([1] if way.name == "captured" else [])


def test_the_dashboard_names_metrics_that_exist(ways):
    dashboard = (ray_cluster.PROJECT / "examples/grafana_dashboard.json").read_text()
    names = set(re.findall(r"ray_(ckpt_\w+)", dashboard))
    assert len(names) == 4
    eventually(lambda: all(ways["restored"].metric(name) for name in names))


def test_ray_core_is_refused_by_name(decorated):
    with pytest.raises(Exception, match=r"ray\.put\(1\).*DeploymentHandle"):
        decorated.call("use_ray")


@pytest.mark.long
def test_a_failed_health_check_replaces_the_replica(ways):
    def replaced(way):
        with contextlib.suppress(ray.exceptions.ActorDiedError):  # the router may hear of it late
            return way.call("whoami")["replica"] != before[way.name]

    before = {name: way.call("whoami")["replica"] for name, way in ways.items()}
    for way in ways.values():
        way.call("fall_sick")
    for name, way in ways.items():
        eventually((way.folder / before[name]).exists)  # written by __del__
        eventually(lambda way=way: replaced(way))


def test_shutdown_ends_the_lifespan(ways):
    replicas = [way.web.whoami.remote().result()["replica"] for way in ways.values()]
    for way in ways.values():
        serve.delete(f"{way.name}-web", _blocking=False)
    for replica in replicas:
        eventually((ways["restored"].folder / replica).exists)
