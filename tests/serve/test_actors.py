"""@checkpointable on a plain Ray actor. Most tests run on an undecorated actor too."""

import socket

import numpy
import pytest
import ray
from ray.exceptions import RayActorError, TaskCancelledError

from ray_ckpt import checkpointable
from ray_ckpt.errors import Unsupported
from tests.serve import actors
from tests.serve.actors import LARGE, Refused
from tests.support.manual import opening_example
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
long = pytest.mark.long
KINDS = [pytest.param("plain", marks=long), "decorated"]


def get(reference):
    return ray.get(reference, timeout=200)


def remote(cls, **options):
    return ray.remote(checkpointable(**options)(cls))


def start(kind, cls, **options):
    """A decorated actor has an engine that came from a snapshot, as a captured one does too."""
    cls = checkpointable(cls) if kind == "decorated" else cls
    actor = ray.remote(num_cpus=0, **options)(cls).remote()
    origin, _ = get(actor.started.remote())
    assert (origin != "cold") == (kind == "decorated"), get(actor.reason.remote())
    return actor


@pytest.fixture(scope="module", params=KINDS)
def sync(request, cluster):
    return start(request.param, actors.Sync)


@pytest.fixture(scope="module", params=KINDS)
def asynchronous(request, cluster):
    return start(request.param, actors.Async, concurrency_groups={"side": 1})


def test_calls_run_in_order_on_the_thread_of_init(sync):
    assert get([sync.add.remote(), sync.add.remote(ray.put(2), times=3)]) == [1, 7]
    assert get(sync.__len__.remote()) == 7
    assert get(sync.__ray_call__.remote(lambda own, more: own.count + more, 1)) == 8
    assert get(sync.thread_state.remote()) == (True, "0.33333")
    assert get([sync.count_calls.remote(), sync.count_calls.remote()]) == [1, 2]
    assert get(sync.double.remote(4)) == 8
    with pytest.raises(TypeError, match="too many"):
        sync.add.remote(1, 2)


def test_the_options_of_a_method_apply(sync):
    assert get(sync.pair.remote()) == [1, "two"]
    assert get(sync.echo.options(num_returns=2).remote([3, 4])) == [3, 4]
    assert get(sync.flaky.remote()) == 3


def test_exceptions_keep_their_types(sync):
    with pytest.raises(Refused, match=r"(?s)in fail.*refused with 7") as raised:
        get(sync.fail.remote())
    assert raised.value.cause.code == 7
    assert get(sync.next_word.remote()) == "only"
    with pytest.raises(ray.exceptions.RayTaskError) as raised:
        get(sync.next_word.remote())
    assert type(raised.value.cause) is StopIteration


def test_a_generator_may_yield_one_array_again_and_again(sync):
    *items, last = sync.count_to.remote(3)
    assert [set(numpy.unique(get(item))) for item in items] == [{0}, {1}, {2}]
    with pytest.raises(Refused):
        get(last)


def test_a_result_is_not_changed_by_later_calls(sync):
    results = get([sync.fill.remote(value) for value in range(4)])
    assert [set(numpy.unique(result)) for result in results] == [{0}, {1}, {2}, {3}]


def test_a_large_argument_is_not_copied_and_lasts_as_long_as_it_is_kept(sync):
    for value in range(3):
        assert get(sync.keep.remote(numpy.full(LARGE, value))) == (False, True)
    # Twice the size of the object store passes through it. So what was not kept was given back.
    for value in range(50):
        assert get(sync.echo.remote(numpy.full(LARGE, value)))[-1] == value
    assert get(sync.kept_sums.remote()) == [0, LARGE, 2 * LARGE]


def test_async_and_sync_methods_share_the_loop_of_init(asynchronous):
    waiting = asynchronous.wait.remote()
    assert get([asynchronous.open.remote(), waiting]) == [True, "opened"]
    assert [get(it) for it in asynchronous.letters.remote("ab")] == [("a", True), ("b", True)]
    with pytest.raises(Refused):
        get(asynchronous.fail.remote())


def test_a_cancellation_reaches_an_async_method(asynchronous):
    hanging = asynchronous.hang.remote()
    get(asynchronous.until.remote("waiting"))
    ray.cancel(hanging)
    with pytest.raises(TaskCancelledError):
        get(hanging)
    assert get(asynchronous.until.remote("cancelled"))


def test_a_concurrency_group_runs_while_another_is_blocked(asynchronous):
    blocked = asynchronous.block.remote()
    assert ray.wait([blocked], timeout=0.2)[0] == []
    assert get([asynchronous.unblock.remote(), blocked]) == [False, True]


def test_an_actor_is_restored_with_its_own_options_and_again_when_its_engine_dies():
    first = remote(actors.Sync).options(num_gpus=0.5).remote()
    token = get(first.started.remote())[1]
    above = checkpointable(mode="require")(ray.remote(max_restarts=1)(actors.Sync))
    assert (above.LIMIT, above.double(2)) == (3, 4)
    environment = {"env_vars": {"FLAVOUR": "mint"}}
    options = {"name": "own", "num_gpus": 0.5, "runtime_env": environment, "max_concurrency": 70}
    actor = above.options(**options).remote()
    assert get(actor.started.remote()) == ("restored", token)
    assert get(actor.surroundings.remote()) == (["0", "mint"], [0], "own")
    assert sorted(get([actor.meet.remote() for _ in range(70)])) == list(range(70))

    with pytest.raises(Unsupported, match=r"`return ray.put\(1\)` needs a connection"):
        get(actor.use_ray.remote())
    with pytest.raises(Unsupported, match="get_task_id"):
        get(actor.task_id.remote())
    with pytest.raises(Unsupported, match="contains an ObjectRef"):
        get(actor.echo.remote([ray.put(1)]))

    assert get(actor.add.remote()) == 1
    with pytest.raises(RayActorError):
        get(actor.crash.remote())
    assert get(actor.add.options(max_task_retries=-1).remote()) == 1
    assert get(actor.started.remote()) == ("restored", token)


@long
@pytest.mark.parametrize("kind", ["plain", "decorated"])
def test_an_actor_may_end_itself(kind, tmp_path):
    actor = start(kind, actors.Sync, max_restarts=1)
    with pytest.raises(RayActorError) as raised:
        get(actor.leave.remote(str(tmp_path / "farewell")))
    assert "exit_actor" in str(raised.value)
    eventually((tmp_path / "farewell").exists)
    assert (tmp_path / "farewell").read_text() == "after the hook"
    with pytest.raises(RayActorError, match="INTENDED_USER_EXIT"):  # so it is not restarted
        get(actor.add.options(max_task_retries=-1).remote())
    with pytest.raises(RayActorError):
        get(start(kind, actors.Sync).quit.remote())


@long
def test_a_method_may_return_its_object_and_name_its_class():
    actor = ray.remote(actors.Importable).remote()
    copy = get(actor.itself.remote())
    assert isinstance(copy, actors.Importable)
    assert get(actor.started.remote()) == ("captured", copy.token)

    @ray.remote
    @checkpointable
    class Local(actors.Importable):
        LIMIT = 4

        def limit(self):
            return Local.LIMIT

    actor = Local.remote()
    assert get(actor.limit.remote()) == 4
    assert get(actor.started.remote())[0] == "captured", get(actor.reason.remote())
    assert get(Local.remote().started.remote())[0] == "restored"


@long
def test_a_reference_as_an_argument_counts_by_its_value():
    cls = remote(actors.Sync)
    starts = []
    for value in (11, 12, 11):
        actor = cls.remote(ray.put(value))
        starts.append((get(actor.add.remote(0)), get(actor.started.remote())[0]))
    assert starts == [(11, "captured"), (12, "captured"), (11, "restored")]


@long
def test_a_class_that_needs_ray_to_start_runs_undecorated_and_says_why():
    peer = ray.remote(actors.Sync).options(name="peer").remote()

    class NamesPeer(actors.Base):
        def ask(self):
            return ray.get(peer.add.remote())

    hooked = {"worker_process_setup_hook": "os.getpid"}
    cases = [
        (remote(actors.UsesRay).remote("peer"), "ray.get_actor(name)` needs a connection"),
        (remote(actors.GivenPeer).remote([peer]), "contains an ActorHandle"),
        (remote(NamesPeer).remote(), "refers to an ActorHandle"),
    ]
    for count, (actor, reason) in enumerate(cases, 1):
        assert get(actor.ask.remote()) == count
        assert reason in get(actor.reason.remote())
    actor = remote(actors.Base).options(runtime_env=hooked).remote()
    assert "worker_process_setup_hook" in get(actor.reason.remote())
    with pytest.raises(RayActorError, match="Cannot restore GivenPeer"):
        get(remote(actors.GivenPeer, mode="require").remote([peer]).ask.remote())


@long
def test_what_init_asks_of_ray_is_never_another_actors_answer():
    cls = remote(actors.Asks)
    actor = cls.options(max_restarts=1).remote("was_current_actor_reconstructed")
    assert (get(actor.told.remote()), get(actor.started.remote())[0]) == (False, "captured")
    with pytest.raises(RayActorError):
        get(actor.crash.remote())
    assert get(actor.told.options(max_task_retries=-1).remote()) is True

    actor = cls.remote("get_session_name")
    assert get(actor.told.remote()) == ray.get_runtime_context().get_session_name()
    assert get(actor.started.remote())[0] == "cold"
    assert "get_session_name" in get(actor.reason.remote())


@long
@pytest.mark.timeout(900)
def test_twenty_actors_that_start_together_capture_once():
    cls = remote(actors.Base, version="twenty")
    started = [cls.options(num_cpus=0).remote() for _ in range(20)]
    origins, tokens = zip(*ray.get([it.started.remote() for it in started]), strict=True)
    assert sorted(origins) == ["captured"] + ["restored"] * 19
    assert len(set(tokens)) == 1


@long
def test_if_the_capturing_actor_dies_another_takes_over():
    cls = remote(actors.Gated, version="1")
    with socket.create_server(("127.0.0.1", 0)) as gate:
        gate.settimeout(200)
        first = cls.remote(gate.getsockname()[1])
        with gate.accept()[0]:
            others = [cls.remote(gate.getsockname()[1]) for _ in range(2)]
            ray.kill(first)
            gate.accept()[0].close()
        origins = [get(it.started.remote())[0] for it in others]
    assert sorted(origins) == ["captured", "restored"]


def test_the_page():
    exec(opening_example("docs/actors.md"), {"__name__": "__main__"})
