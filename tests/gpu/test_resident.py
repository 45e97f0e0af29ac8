"""Sleeps that leave memory on the GPU, and a KV cache that has memory only where it is used."""

import hashlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
from msgspec.structs import replace

from ray_ckpt import Engine
from ray_ckpt.errors import NoRoom
from ray_ckpt.gpu.inside.tiles import TILE
from ray_ckpt.gpu.sleep_plan import ASLEEP, EVERYTHING, STANDBY, SleepPlan
from tests.gpu.programs import MIB, U64, Buffers, Cuda

RESIDENT = SleepPlan(keeps=EVERYTHING, has_lazy_cache=True)
SLOT = 4 * MIB
SLOTS = 32
WEIGHTS = [8 * MIB] * 4
CACHE = 2 * SLOTS * SLOT  # keys and values


class Talker(Buffers):
    """Weights, and a KV cache that it treats as SGLang and vLLM do under ray-ckpt."""

    def __init__(self):
        from ray_ckpt.workloads.server.inside.paged_cache import PagedCache

        super().__init__(WEIGHTS)
        self.cache = PagedCache(SLOTS)
        self.used = numpy.zeros(SLOTS, dtype=bool)
        self.halves = [self.cuda.malloc(SLOTS * SLOT) for _ in "kv"]
        for address in self.halves:
            tensor = SimpleNamespace(
                data_ptr=address.__int__,
                nbytes=SLOTS * SLOT,
                shape=(SLOTS, SLOT),
                stride=lambda: (SLOT, 1),
                element_size=lambda: 1,
                device=SimpleNamespace(type="cuda"),
            )
            assert self.cache.add(tensor, [(tensor, 0)])

    def talk(self, slots):
        """Returns whether the slots held nothing but zeros before."""
        assert self.cuda.cudaSetDevice(0) == 0
        self.cache.require(slots)
        self.used[slots] = True
        places = [half + slot * SLOT for half in self.halves for slot in slots]
        was_clear = not any(self.cuda.read(at, SLOT).strip(b"\0") for at in places)
        for at in places:
            self.cuda.write(at, os.urandom(4096) * (SLOT // 4096))
        return was_clear

    def forget(self, slots):
        self.used[slots] = False

    def set_aside(self):
        from ray_ckpt.gpu.inside import unused
        from ray_ckpt.workloads.server.inside import kv_cache

        unused.forget()
        self.cache.release(self.used)
        kv_cache.drop_unused(self.cache, self.used)

    def memory(self):
        assert self.cuda.cudaSetDevice(0) == 0
        slots = numpy.flatnonzero(self.used).tolist()
        said = [self.cuda.read(half + at * SLOT, SLOT) for half in self.halves for at in slots]
        return self.digest(), hashlib.sha1(b"".join(said)).hexdigest()

    def allocate_spare(self):
        return self.cuda.malloc(2 * MIB)

    def peek(self, slot):
        assert self.cuda.cudaSetDevice(0) == 0
        return any(self.cuda.read(self.halves[0] + slot * SLOT, 4096))

    def write_unannounced(self, slot):
        assert self.cuda.cudaSetDevice(0) == 0
        return self.cuda.driver.cuMemcpyHtoD_v2(U64(self.halves[0] + slot * SLOT), b"x", U64(1))


def free(address):
    return Cuda().cudaFree(U64(address))


def sleep(engine, plan):
    if not engine._sleeper.is_sleeping:
        engine.call("set_aside")
    return engine._sleeper.sleep(plan, 60)


def keeping(size):
    return replace(RESIDENT, keeps=size)


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_it_gives_up_the_unused_cache_then_its_weights_and_then_its_conversations(gpu, mode):
    with Engine.start(Talker, mode=mode) as engine:
        sizes = engine._sleeper.sizes
        engine.call("talk", [0, 1, 20])
        expected = engine.call("memory")
        used = gpu.used
        in_use = 4 * TILE

        assert sleep(engine, RESIDENT) == sizes().unbacked == CACHE - in_use
        assert (sizes().resident, sizes().saved_in_ram) == (32 * MIB + in_use, 0)
        assert used - gpu.used == CACHE - in_use - TILE  # the tile of zeros is new

        assert sleep(engine, keeping(in_use + 20 * MIB)) >= 16 * MIB
        assert sizes().resident == in_use + 16 * MIB
        weights_in_ram = sizes().saved_in_ram
        assert sleep(engine, keeping(in_use)) == 16 * MIB
        assert sizes().saved_in_ram == weights_in_ram

        assert sleep(engine, keeping(in_use - 1)) == in_use
        assert (sizes().resident, sizes().saved_in_ram) == (0, weights_in_ram + 6 * SLOT)
        engine.resume()
        assert engine.call("memory") == expected
        assert sizes().unbacked == CACHE - in_use


def test_any_order_of_sleeps_keeps_the_weights_and_the_conversations(gpu):
    draw = random.Random(0)
    plans = [RESIDENT, keeping(2 * TILE + 24 * MIB), keeping(2 * TILE), STANDBY, ASLEEP]
    with Engine.start(Talker) as engine:
        for _ in range(12):
            engine.call("forget", draw.sample(range(1, SLOTS), 24))
            engine.call("talk", draw.sample(range(1, SLOTS), draw.randrange(3)))
            engine.call("scribble")
            expected = engine.call("memory")
            for at in sorted(draw.sample(range(len(plans)), draw.randint(1, 3))):
                sleep(engine, replace(plans[at], has_lazy_cache=True))
            engine.resume()
            assert engine.call("memory") == expected
    gpu.wait_until_idle()


def test_memory_that_a_cache_gains_has_nothing_of_another_model(gpu):
    everything = list(range(8, SLOTS))
    with Engine.start(Talker, mode="off") as one, Engine.start(Talker, mode="off") as two:
        sleep(two, RESIDENT)
        for awake, other in [(one, two), (two, one)]:
            awake.call("talk", everything)
            awake.call("forget", everything)
            sleep(awake, RESIDENT)
            other.resume()
            assert not other.call("peek", SLOTS - 1)
            assert other.call("talk", everything)


def test_a_free_while_it_is_partly_resident_waits_for_the_wake(simulated):
    with ThreadPoolExecutor() as threads, Engine.start(Talker, mode="off") as engine:
        expected = engine.call("memory")
        spare = engine.call("allocate_spare")
        sleep(engine, keeping(2 * TILE + 20 * MIB))
        freeing = threads.submit(engine._replica.tree.main.call, free, spare)
        sleep(engine, STANDBY)
        assert not freeing.done()
        engine.resume()
        assert freeing.result(60) == 0
        assert engine.call("memory") == expected


def test_a_write_to_an_empty_tile_fails(simulated):
    with Engine.start(Talker, mode="off") as engine:
        sleep(engine, RESIDENT)
        engine.resume()
        assert engine.call("write_unannounced", 20) != 0
        assert not engine.call("peek", 28)


def test_a_cache_that_must_grow_waits_for_memory(simulated):
    simulated.equip(capacity=2 << 30)
    with Engine.start(Talker, mode="off") as engine, ThreadPoolExecutor() as threads:
        sleep(engine, RESIDENT)
        engine.resume()
        with simulated.occupied(2 << 30):
            talking = threads.submit(engine.call, "talk", [20])
            with pytest.raises(TimeoutError):
                talking.result(1.5)
        assert talking.result(60)


def test_a_cache_stays_whole_while_the_gpu_has_no_room_to_divide_it(simulated):
    simulated.equip(capacity=2 << 30)
    with Engine.start(Talker, mode="off") as engine:
        engine.call("talk", [20])
        expected = engine.call("memory")
        with simulated.occupied(2 << 30):
            assert sleep(engine, RESIDENT) == 0
        sleep(engine, STANDBY)
        engine.resume()
        assert sleep(engine, RESIDENT) == CACHE - 4 * TILE
        engine.resume()
        assert engine.call("memory") == expected


@pytest.mark.parametrize("was_resident", [False, True])
def test_nothing_is_lost_if_the_conversations_do_not_fit_in_ram(gpu, monkeypatch, was_resident):
    with Engine.start(Talker) as engine:
        engine.call("talk", [1, 2, 3])
        expected = engine.call("memory")
        if was_resident:
            sleep(engine, keeping(2 * TILE))
        for module in ("ray_ckpt.gpu.sleep", "ray_ckpt.lifecycle.sleep"):
            monkeypatch.setattr(f"{module}.ram_headroom", lambda: 10 * MIB)
        with pytest.raises(NoRoom, match="RAM"):
            sleep(engine, STANDBY)
        assert engine._sleeper.is_sleeping == was_resident
        engine.resume()
        assert engine.call("memory") == expected
