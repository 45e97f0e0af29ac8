import asyncio
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from ray_ckpt import CheckpointError, Pool
from ray_ckpt.errors import ConfigError, EngineDied
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.sleep_plan import STANDBY
from ray_ckpt.pool import engines
from ray_ckpt.pool.placement import GPU_RESERVE
from ray_ckpt.pool.ram import RAM_RESERVE
from tests.gpu.programs import MIB, Buffers
from tests.support.cuda import CONTEXT_SIZE
from tests.support.waiting import eventually


class Named:
    def __init__(self, name):
        if not name:
            raise ValueError("it has no name")
        self.identity = name, uuid.uuid4().hex

    def who(self):
        return self.identity

    def rename(self, identity):
        self.identity = identity

    def crash(self):
        os._exit(3)


def call(pool, name, method):
    with pool.use(name) as engine:
        return engine.call(method)


def states(pool):
    return {name: row["state"] for name, row in pool.status().items()}


def test_engines_take_turns_for_threads_and_coroutines():
    with Pool(max_awake=1, time_slice=0) as pool, ThreadPoolExecutor(8) as threads:
        for name in ("a", "b", ""):
            pool.add(name or "bad", Named, args=[name])
        first = {name: call(pool, name, "who") for name in "ab"}
        assert states(pool) == {"a": "stopped", "b": "awake", "bad": "stopped"}
        with pytest.raises(CheckpointError, match=r"bad is not available.*it has no name"):
            call(pool, "bad", "who")
        answers = threads.map(lambda name: call(pool, name, "who"), "ab" * 8)
        assert list(answers) == [first["a"], first["b"]] * 8

        async def ask(name):
            async with pool.use(name) as engine:
                return await engine.acall("who")

        async def give_up_and_ask():
            async with pool.use("a"):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(ask("b"), 0.1)
                assert pool.status()["b"]["queued"] == 0
            return await ask("b")

        assert asyncio.run(give_up_and_ask()) == first["b"]
        with pytest.raises(EngineDied):
            call(pool, "b", "crash")
        assert call(pool, "b", "who") == first["b"]

        with pool.use("b", changes=True) as engine:
            engine.call("rename", "changed")
        assert call(pool, "a", "who") == first["a"]
        assert call(pool, "b", "who") == "changed"
        with pytest.raises(EngineDied):
            call(pool, "b", "crash")
        with pytest.raises(CheckpointError, match="needs a restart"):
            call(pool, "b", "who")
        pool.restart("b")
        assert call(pool, "b", "who") == first["b"]

        pool.remove("b")
        with pytest.raises(ConfigError, match="no model 'b'"):
            call(pool, "b", "who")
    with pytest.raises(CheckpointError, match="closed"):
        call(pool, "a", "who")


def test_every_gpu_is_used_and_a_sleeper_keeps_its_state(simulated, monkeypatch):
    monkeypatch.setattr("ray_ckpt.pool.meter.resident", lambda pid: 0)  # count only GPU memory
    simulated.equip(gpus=(1, 2), capacity=GPU_RESERVE + 60 * MIB)
    idle = Devices(os.environ).free()
    with Pool() as pool:
        for name, size in (("a", 32), ("b", 34), ("c", 36)):
            pool.add(name, Buffers, args=[[size * MIB]])
        call(pool, "a", "scribble")
        digest = call(pool, "a", "digest")
        assert {*call(pool, "a", "uuids"), *call(pool, "b", "uuids")} == set(
            map(simulated.uuid, (1, 2))
        )
        with pool.use("b"):
            call(pool, "c", "digest")
            assert states(pool) == {"a": "asleep", "b": "awake", "c": "awake"}
            assert pool.status()["a"]["host_bytes"] == 2 * MIB  # the chunk that was changed
            assert call(pool, "a", "digest") == digest
            assert states(pool) == {"a": "awake", "b": "awake", "c": "standby"}
            assert pool.status()["a"]["host_bytes"] == 0
    eventually(lambda: Devices(os.environ).free() == idle)


def test_a_model_without_a_snapshot_copies_its_weights_only_once(simulated, monkeypatch):
    with Pool(max_awake=1, time_slice=0, keep_resident=False) as pool:
        for name in "ab":
            pool.add(name, Buffers, args=[[16 * MIB]], mode="off")
        with pool.use("a") as engine:
            sleeper = engine._sleeper

        def sleep_and_wake():
            """The MiB that the sleep has copied, and those that stay in RAM after the wake."""
            digest = call(pool, "a", "digest")
            call(pool, "b", "digest")
            copied = sleeper.sizes().saved_in_ram
            assert call(pool, "a", "digest") == digest
            return copied // MIB, sleeper.sizes().kept_in_ram // MIB

        assert [sleep_and_wake(), sleep_and_wake()] == [(10, 10), (0, 10)]
        call(pool, "a", "scribble")
        assert sleep_and_wake() == (2, 10)
        with pool.use("b"):
            monkeypatch.setattr("ray_ckpt.gpu.sleep.ram_headroom", lambda: 9 * MIB)
        call(pool, "a", "digest")
        assert sleeper.sizes().kept_in_ram == 0
        monkeypatch.setattr("ray_ckpt.gpu.sleep.ram_headroom", lambda: 1 << 30)
        assert sleep_and_wake() == (10, 10)


def test_an_engine_gives_up_only_the_weights_that_the_next_one_needs_room_for(simulated):
    simulated.equip(capacity=GPU_RESERVE + 200 * MIB)
    with Pool(time_slice=0) as pool:
        for name in "ab":
            pool.add(name, Buffers, args=[[8 * MIB] * 15])
        digests = {name: call(pool, name, "digest") for name in "ab"}
        assert {name: call(pool, name, "digest") for name in "ab"} == digests
        assert states(pool) == {"a": "resident", "b": "awake"}
        assert 16 * MIB < pool.status()["a"]["gpu_bytes"] < 80 * MIB
        assert call(pool, "a", "digest") == digests["a"]


class KeepsContextsOnTwoGpus(engines._Member):
    """On two GPUs, it answers the pool as a server does whose ranks share GPU memory."""

    def start(self, env):
        self._must_keep_context = "," in env["CUDA_VISIBLE_DEVICES"]
        return super().start(env)

    def sleep(self, plan):
        super().sleep(STANDBY if self._must_keep_context else plan)

    def sizes(self):
        return replace(super().sizes(), must_keep_context=self._must_keep_context)


@pytest.fixture
def two_gpus(simulated, monkeypatch):
    """A pool on two GPUs. Its model `ranks` takes both, is cold and must keep its contexts."""
    monkeypatch.setattr("ray_ckpt.pool.meter.resident", lambda pid: 0)  # count only GPU memory
    monkeypatch.setattr(engines, "_Member", KeepsContextsOnTwoGpus)
    simulated.equip(gpus=(1, 2), capacity=GPU_RESERVE + 60 * MIB)
    with Pool(max_awake=1, time_slice=0) as pool:
        pool.add("ranks", Buffers, args=[[18 * MIB], 2], gpus=2, mode="restore")
        yield pool


def test_contexts_that_must_stay_are_freed_only_when_they_are_in_the_way(two_gpus, caplog):
    pool = two_gpus
    pool.add("large", Buffers, args=[[46 * MIB]], mode="off")
    pool.add("bad", Named, args=[""], mode="off")
    digest = call(pool, "ranks", "digest")
    call(pool, "large", "digest")  # a first start, for which any other model would go asleep
    row = pool.status()["ranks"]
    assert (row["state"], row["must_keep_context"], len(row["gpus"])) == ("standby", True, 2)
    assert row["gpu_bytes"] == 2 * CONTEXT_SIZE
    assert row["host_bytes"] == 2 * 12 * MIB  # all of its memory that is not zero
    assert call(pool, "ranks", "digest") == digest

    call(pool, "large", "digest")  # its size is known now, and leaves no room for the contexts
    assert states(pool)["ranks"] == "stopped"
    assert call(pool, "ranks", "digest") != digest

    pool.remove("large")
    with pytest.raises(CheckpointError, match="it has no name"):
        call(pool, "bad", "who")
    assert states(pool)["ranks"] == "stopped"
    assert caplog.text.count("Trying again without the contexts") == 1


def test_a_snapshot_makes_way_for_the_weights_of_a_model_that_has_none(two_gpus, monkeypatch):
    pool = two_gpus
    for name in ("old", "new"):
        pool.add(name, Buffers, args=[[2 * MIB]])
        call(pool, name, "digest")
    digest = call(pool, "ranks", "digest")

    def free_ram():
        return MIB if states(pool)["old"] != "stopped" else 100 * MIB

    monkeypatch.setattr("ray_ckpt.lifecycle.sleep.ram_headroom", free_ram)
    monkeypatch.setattr("ray_ckpt.pool.meter.ram_headroom", lambda: RAM_RESERVE + free_ram())
    call(pool, "new", "digest")
    assert states(pool) == {"ranks": "standby", "old": "stopped", "new": "awake"}
    assert call(pool, "ranks", "digest") == digest


@pytest.mark.parametrize("wrong", [{"max_awake": 0}, {"max_queue": 1.5}, {"idle_seconds": "5"}])
def test_wrong_limits_are_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Pool(**wrong)
