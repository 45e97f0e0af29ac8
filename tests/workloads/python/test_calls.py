"""Engine: calls to a restored engine."""

import asyncio
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.errors import EngineDied
from tests.support.waiting import eventually
from tests.workloads.python.models import Model, Refusal


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_CKPT_CACHE_DIR", str(folder / "cache"))
        Engine.start(Model, store=folder / "store").close()
    return folder / "store"


@pytest.fixture
def engine(store):
    with Engine.start(Model, store=store, mode="require") as engine:
        yield engine


def wait_for(engine, event):
    eventually(lambda: event in engine.call("get", "events"))


@pytest.fixture
def wait_for_a_paused_call(monkeypatch, caplog):
    monkeypatch.setattr("ray_ckpt.workloads.python.engine._REMINDER_SECONDS", 0)
    return lambda: eventually(lambda: "A call is waiting for resume()" in caplog.text)


def test_calls_of_each_kind(engine):
    assert engine.call("echo", 1, method=2, self_=3) == ((1,), {"method": 2, "self_": 3})
    assert engine.call("echo", lambda: 5)[0][0]() == 5
    assert engine.call("shout", "a") == asyncio.run(engine.acall("shout", "a")) == "A"
    assert engine.call("on_init_thread")


def test_calls_run_at_once_and_get_their_own_answers(engine):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: engine.call("meet"), range(4))) == [0, 1, 2, 3]

    async def many():
        return await asyncio.gather(*(engine.acall("echo", n) for n in range(500)))

    assert [args[0] for args, _ in asyncio.run(many())] == list(range(500))
    assert engine.call("on_init_thread")


def test_large_values_arrive_whole_and_writable(engine):
    big = numpy.random.default_rng(0).random((2000, 1000))
    values = (big, big.T, big[::2], big.tobytes(), [big[row] + 1 for row in range(3)], b"")
    echoed, _ = engine.call("echo", *values)
    for sent, got in zip(values, echoed, strict=True):
        assert numpy.array_equal(sent, got)
    assert echoed[0].flags.writeable
    many, _ = engine.call("echo", *[numpy.full(40_000, n % 256, "uint8") for n in range(1500)])
    assert [int(array[-1]) for array in many] == [n % 256 for n in range(1500)]


def test_a_generator_may_reuse_its_array(engine):
    seen = [(array.min(), array.max()) for array in engine.stream("refill", 30_000_000)]
    assert seen == [(0, 0), (1, 1), (2, 2)]


def test_exceptions_keep_their_type_and_traceback(engine):
    with pytest.raises(Refusal, match=r"^model says 7$") as caught:
        engine.call("throw", "custom")
    assert caught.value.code == 7
    shown = "".join(traceback.format_exception(caught.value))
    assert "in throw\n    raise errors[kind] from" in shown
    assert repr(caught.value.__cause__) == "KeyError('deeper')"
    with pytest.raises(FileNotFoundError) as caught:
        engine.call("throw", "missing file")
    assert caught.value.filename == "weights.bin"


def test_no_error_harms_the_engine(engine):
    for call, kind, text in [
        (("throw", "lock"), ValueError, "holds a lock"),
        (("throw", "exit"), RuntimeError, "SystemExit: 3"),
        (("throw", "stop"), RuntimeError, "StopIteration"),
        (("unpicklable",), TypeError, "pickle"),
        (("absent",), AttributeError, "absent"),
        (("count",), TypeError, "stream"),
    ]:
        with pytest.raises(kind, match=text):
            engine.call(*call)
    with pytest.raises(TypeError, match="not a generator"):
        list(engine.stream("shout", "a"))
    assert engine.call("shout", "a") == "A"


@pytest.mark.parametrize("method", ["count", "acount"])
def test_streams(engine, method):
    async def collect():
        return [item async for item in engine.astream(method, 200)]

    assert list(engine.stream(method, 200)) == asyncio.run(collect()) == list(range(1, 201))


@pytest.mark.parametrize("method", ["count", "acount"])
def test_an_endless_stream_waits_for_its_reader_and_stops_with_it(engine, method):
    stream = engine.stream(method)
    assert next(stream) == 1
    # An unrestrained stream would have got far ahead during as many other calls.
    assert max(engine.call("get", "yielded") for _ in range(200)) < 64
    stream.close()
    wait_for(engine, f"{method} ended")


def test_an_error_in_a_stream_comes_after_its_items(engine):
    stream = engine.stream("break_midway")
    assert next(stream) == "first"
    with pytest.raises(KeyError, match="midway"):
        next(stream)


def test_cancellation_reaches_the_method(engine):
    async def give_up():
        task = asyncio.create_task(engine.acall("wait_for_ever"))
        await asyncio.to_thread(wait_for, engine, "waiting")
        task.cancel()

    asyncio.run(give_up())
    wait_for(engine, "cancelled")


def test_a_dead_engine_fails_running_and_later_calls(engine):
    stream = engine.stream("count")
    next(stream)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.call, "wait_for_ever")
        wait_for(engine, "waiting")
        for call in (lambda: engine.call("die"), waiting.result, lambda: list(stream)):
            with pytest.raises(EngineDied, match="status 7"):
                call()
    with pytest.raises(EngineDied):
        engine.call("shout", "a")


def test_closing_fails_running_calls(engine):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.call, "wait_for_ever")
        wait_for(engine, "waiting")
        engine.close()
        with pytest.raises(EngineDied, match="closed"):
            waiting.result(60)


def test_suspend_lets_running_calls_finish(engine, wait_for_a_paused_call):
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(engine.call, "block")
        wait_for(engine, "blocked")
        with pytest.raises(CheckpointError, match="still running"):
            engine.suspend(timeout=0.05)
        engine.call("release_later", 0.2)
        engine.suspend()
        assert blocked.result(60) == "released"
        waiting = pool.submit(engine.call, "shout", "a")
        wait_for_a_paused_call()
        assert not waiting.done()
        list(pool.map(Engine.resume, [engine] * 4))
        assert waiting.result(60) == "A"


@pytest.mark.parametrize("end", [Engine.close, lambda engine: engine._replica.tree.sandbox.kill()])
def test_a_call_does_not_wait_for_a_sleeping_engine_that_ended(engine, end, wait_for_a_paused_call):
    engine.suspend(keep_context=True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.call, "shout", "a")
        wait_for_a_paused_call()
        end(engine)
        with pytest.raises(EngineDied):
            waiting.result(60)
