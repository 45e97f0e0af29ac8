import random

import pytest

from benchmarks.gateway.gateway_simulation import Hardware, Simulation
from benchmarks.gateway.trace_requests import TraceRequest as Request
from ray_ckpt.pool.meter import Meter
from ray_ckpt.pool.placement import GPU_RESERVE
from ray_ckpt.pool.policy import outlooks, plan
from ray_ckpt.pool.ram import RAM_RESERVE
from ray_ckpt.pool.spread import Outlook
from ray_ckpt.pool.state import Limits, Model, Node
from tests.support.cuda import EIGHT_GPUS

GB, NOW = 1 << 30, 1000.0


def awake(name, size=None, gpu="0", **more):
    place = {"size": size * GB, "context": GB, "gpus": (gpu,)} if size else {}
    return Model(name=name, **{"state": "awake", "last_used": NOW - 10, **place, **more})


def sleeping(name, size, state="standby", **more):
    return awake(name, size, state=state, has_snapshot=True, **more)


def ranks(name, size, state="standby", **more):
    """A server on two GPUs, which has no snapshot and must keep its contexts."""
    place = {"gpus": ("0", "1"), "gpu_count": 2, "must_keep_context": True}
    return awake(name, size, state=state, **{**place, **more})


def lazy(name, state="awake", keeps=0, cache=0, **more):
    """A server with a right to 72 GiB, of which its KV cache has not taken 52."""
    sizes = {"unbacked": 52 * GB, "resident": keeps * GB, "resident_cache": cache * GB}
    able = {"can_be_resident": True, "can_pause_generation": True}
    return sleeping(name, 72, state, **{**sizes, **able, **more})


def wanted(model, since=NOW - 1):
    model.waiting_since = since
    return model


def decide(*models, gpus=(80,), ram=100 * GB, unreported=0, links=(), ask=plan, **limits):
    capacity = {str(at): size * GB for at, size in enumerate(gpus)}
    free = {
        gpu: size - unreported * GB - sum(it.allocated for it in models if gpu in it.gpus)
        for gpu, size in capacity.items()
    }
    return ask(models, Node(free, capacity, ram, dict(links)), Limits(**limits), NOW)


def moves(*models, **node):
    return [(move.name, move.to) for move in decide(*models, **node).moves]


def test_models_that_fit_are_awake_together():
    assert moves(awake("a", 30), wanted(sleeping("b", 30))) == [("b", "awake")]
    assert moves(awake("a", 30), wanted(sleeping("b", 30)), max_awake=1) == [("a", "standby")]


@pytest.mark.parametrize("limits", [{}, {"max_awake": 1}])
def test_a_model_with_an_overlong_request_is_not_drained_and_blocks_others(limits):
    def plan_if_running_for(seconds):
        busy = awake("a", 50, running=1, running_since=NOW - seconds)
        return decide(busy, wanted(sleeping("b", 1 if limits else 50)), **limits)

    assert (plan_if_running_for(119).draining, plan_if_running_for(119).blocked) == ({"a"}, set())
    held = plan_if_running_for(120)
    assert (held.draining, held.held, held.blocked, held.moves) == (set(), {"a"}, {"b"}, [])


def test_a_start_that_needs_the_ram_of_a_held_model_is_blocked():
    held = awake("a", running=1, running_since=NOW - 500, gpu_count=0)
    start = wanted(Model(name="b", ram=8 * GB, gpu_count=0))
    assert decide(held, start, ram=4 * GB).blocked == {"b"}


def test_a_blocked_model_keeps_no_other_from_its_turn():
    held = awake("held", 50, running=1, running_since=NOW - 500)
    blocked = wanted(sleeping("blocked", 50), since=NOW - 50)
    assert moves(held, blocked, wanted(sleeping("fits", 10))) == [("fits", "awake")]

    busy = awake("busy", 5, running=1, running_since=NOW - 1)
    assert decide(held, busy, wanted(sleeping("c", 5)), max_awake=2).draining == {"busy"}


def test_the_new_version_of_a_model_takes_no_slot():
    new = wanted(Model(name="a (new)", size=10 * GB, is_extra=True))
    assert moves(awake("a", 10), new, max_awake=1) == [("a (new)", "awake")]
    assert moves(awake("a", 10), awake("a (new)", 10, is_extra=True), max_awake=1) == []


def test_an_outlook_names_the_models_that_a_wake_would_evict():
    old, new = awake("old", 30, last_used=NOW - 50), awake("new", 30)
    others = sleeping("fits", 10), sleeping("large", 30), Model(name="unknown")
    assert decide(old, new, *others, sleeping("huge", 90, "asleep"), ask=outlooks) == {
        "old": Outlook(state="awake"),
        "new": Outlook(state="awake", is_in_use=True),
        "fits": Outlook(state="standby"),
        "large": Outlook(state="standby", victims=("old",)),
        "unknown": Outlook(victims=("old", "new")),
        "huge": Outlook(state="asleep", is_failing=True),
    }
    assert decide(old, new, *others, ask=outlooks, max_awake=2)["fits"].victims == ("old",)


@pytest.mark.parametrize(
    "how", [{"draining_since": NOW}, {"target": "asleep"}, {"must_stop": True}]
)
def test_a_model_that_takes_no_more_requests_has_no_outlook_of_being_awake(how):
    assert decide(awake("a", 30, **how), ask=outlooks)["a"].state != "awake"


def test_restored_ranks_are_awake_beside_no_other_model_but_a_pinned_one():
    def restored(state):
        return ranks("ranks", 10, state, must_keep_context=False, needs_gpus_alone=True)

    def on_two(*models):
        return moves(*models, gpus=(80, 80))

    assert on_two(awake("a", 10), wanted(restored("standby"))) == [("a", "standby")]
    assert on_two(awake("a", 10, running=1), wanted(restored("standby"))) == []
    assert on_two(sleeping("a", 10), wanted(restored("standby"))) == [("ranks", "awake")]
    assert on_two(restored("awake"), wanted(sleeping("a", 10))) == [("ranks", "standby")]
    both = wanted(sleeping("a", 10)), wanted(sleeping("b", 10, gpu="1"))
    assert on_two(restored("awake"), *both) == [("ranks", "standby")]
    assert on_two(awake("a", 10, pinned=True), wanted(restored("standby"))) == [("ranks", "awake")]


def test_the_least_recently_used_yields_and_no_other():
    old, new = awake("old", 30, last_used=NOW - 50), awake("new", 30)
    small = awake("small", 2, last_used=NOW - 99)
    assert moves(small, new, old, wanted(sleeping("b", 30))) == [("old", "standby")]


def test_contexts_are_released_only_as_memory_requires():
    old, new = sleeping("old", 70, last_used=NOW - 50), sleeping("new", 70)
    assert moves(new, old, wanted(sleeping("b", 76))) == [("b", "awake")]
    assert moves(new, old, wanted(sleeping("b", 77))) == [("old", "asleep")]
    assert moves(awake("a", 70), wanted(sleeping("b", 78))) == [("a", "asleep")]
    assert moves(wanted(sleeping("b", 80))) == [("b", "awake")]


def test_a_changed_model_sleeps_where_another_would_be_stopped():
    other = wanted(Model(name="b"))
    assert moves(awake("a"), other, gpus=(), max_awake=1) == [("a", "stopped")]
    assert moves(awake("a", is_changed=True), other, gpus=(), max_awake=1) == [("a", "asleep")]

    busy = awake("busy", 70, running=1, awake_since=NOW)
    assert moves(busy, wanted(sleeping("a", 70)), gpus=(80, 80)) == [("a", "stopped")]
    assert moves(busy, wanted(sleeping("a", 70, is_changed=True)), gpus=(80, 80)) == []

    changed = sleeping("changed", 10, is_changed=True, last_used=NOW - 50)
    assert moves(changed, sleeping("plain", 10), ram=0) == [("plain", "stopped")]
    assert moves(changed, ram=0) == [("changed", "stopped")]


def test_a_model_that_has_lost_its_changes_is_not_started_even_if_pinned():
    assert moves(Model(name="a", pinned=True, has_lost_changes=True)) == []


def test_a_first_start_gets_the_whole_gpu():
    new = wanted(Model(name="new"))
    assert moves(awake("a", 10), new) == [("a", "asleep")]
    assert moves(sleeping("a", 10), new) == [("a", "asleep")]
    assert moves(awake("a", 10, pinned=True), new) == [("new", "awake")]
    assert decide(awake("a", 10), new, gpus=(80, 80)).moves == [("new", "awake", ("1",), 0)]


def test_a_busy_model_has_its_time_slice_and_then_drains():
    busy, other = awake("a", 70, running=1, awake_since=NOW - 4), wanted(sleeping("b", 70))
    assert decide(busy, other).draining == set()
    over = decide(busy, other, time_slice=3)
    assert (over.draining, over.moves) == ({"a"}, [])


def test_one_long_request_does_not_hold_up_a_model_that_another_could_yield_to():
    stuck = awake("stuck", running=1, draining_since=NOW - 1)
    models = stuck, awake("busy", running=1, awake_since=1), wanted(Model(name="c"))
    assert decide(*models, gpus=(), max_awake=2).draining == {"stuck"}
    stuck.draining_since = NOW - 6
    assert decide(*models, gpus=(), max_awake=2).draining == {"stuck", "busy"}


def test_a_small_model_does_not_overtake_a_large_one_that_waits():
    large, small = wanted(sleeping("large", 70), NOW - 2), wanted(sleeping("small", 5))
    assert moves(awake("a", 30, running=1), small, large) == []


def test_a_sleeper_moves_to_a_free_gpu_rather_than_wait_for_a_busy_one():
    busy, sleeper = awake("a", 70, running=1), wanted(sleeping("b", 70))
    assert moves(busy, sleeper, gpus=(80, 80)) == [("b", "stopped")]
    assert moves(awake("a", 70), sleeper, gpus=(80, 80)) == [("a", "standby")]


def test_a_model_that_cannot_fit_is_refused_and_disturbs_no_other():
    found = decide(awake("pin", 50, pinned=True), awake("a", 9), wanted(sleeping("b", 40)))
    assert found.moves == [] and "needs 40.0 GiB" in found.refusals["b"].problem
    assert "takes 2 GPUs" in decide(wanted(Model(name="b", gpu_count=2))).refusals["b"].problem
    full = decide(awake("pin", 1, pinned=True), wanted(Model(name="b")), max_awake=1)
    assert "pinned models (pin)" in full.refusals["b"].problem


def test_no_model_is_refused_because_another_has_reported_too_little():
    b = wanted(sleeping("b", 70, "asleep", is_changed=True))
    for state in ("awake", "standby"):
        found = decide(sleeping("a", 1, state), b, unreported=60)
        assert (found.moves, found.refusals) == ([("a", "asleep", ("0",), 0)], {})
    # The memory was another program's after all.
    assert (
        "leave 20.0 GiB"
        in decide(sleeping("a", 1, "asleep"), b, unreported=60).refusals["b"].problem
    )
    assert moves(sleeping("a", 1, context=0), wanted(Model(name="new"))) == [("a", "asleep")]


def test_only_starts_and_wakes_wait_for_other_changes_on_their_gpu():
    both = [("a", "standby"), ("b", "standby")]
    assert sorted(moves(awake("a", 30), awake("b", 30), wanted(sleeping("c", 70)))) == both

    leaving, waking = awake("a", 30, target="stopped"), sleeping("a", 30, target="awake")
    assert moves(leaving, wanted(sleeping("b", 30))) == [("b", "awake")]
    assert moves(leaving, wanted(sleeping("b", 70))) == []
    assert moves(leaving, wanted(Model(name="b", size=GB))) == []
    assert moves(waking, wanted(sleeping("b", 30))) == []
    assert moves(waking, awake("b", 30), idle_seconds=5) == [("b", "asleep")]

    starting = Model(name="a", target="awake", gpus=("0",))
    assert moves(starting, awake("b", 30), idle_seconds=5) == []


def test_idle_models_leave_the_gpu_unless_pinned():
    assert moves(sleeping("a", 10), idle_seconds=5) == [("a", "asleep")]
    assert moves(awake("a"), gpus=(), idle_seconds=5) == [("a", "stopped")]
    assert moves(awake("a", 10, pinned=True), idle_seconds=5) == []


def test_sleepers_become_snapshots_when_ram_is_short():
    old, new = sleeping("old", 9, "asleep", last_used=1), sleeping("new", 9, "asleep")
    assert moves(new, old, ram=RAM_RESERVE - 1) == [("old", "stopped")]
    coming = wanted(Model(name="c", ram=8 * GB, size=GB))
    assert moves(new, old, coming, ram=8 * GB) == [("old", "stopped")]
    assert moves(awake("a"), coming, gpus=(), ram=8 * GB) == [("a", "stopped")]
    assert moves(coming, ram=8 * GB) == [("c", "awake")]


def test_a_model_on_two_gpus_takes_turns_with_models_on_one():
    left, right = awake("left", 70), awake("right", 70, gpu="1")
    found = moves(left, right, wanted(ranks("big", 70)), gpus=(80, 80))
    assert found == [("left", "standby"), ("right", "standby")]
    found = moves(ranks("big", 70, "awake"), wanted(sleeping("a", 70)), gpus=(80, 80))
    assert found == [("big", "standby")]
    new = wanted(Model(name="new", gpu_count=2))
    found = decide(awake("a", 9, gpu="1"), new, gpus=(60, 80, 80)).moves
    assert found == [("new", "awake", ("0", "2"), 0)]


@pytest.mark.parametrize("kind", ["bridges", "pcie"])
def test_a_model_on_several_gpus_gets_the_best_linked_ones(simulated, kind):
    simulated.equip(gpus=EIGHT_GPUS, links=kind)
    meter = Meter()
    number = {uuid: str(index) for index, uuid in enumerate(meter.gpus)}
    costs = meter.node().link_costs
    links = {(number[one], number[other]): cost for (one, other), cost in costs.items()}
    node = {"gpus": [80] * 8, "links": links}

    def chosen(count, *others):
        new = wanted(Model(name="new", gpu_count=count))
        (move,) = decide(*others, new, **node).moves
        return move.name, "".join(move.gpus)

    assert chosen(2, awake("a", 9)) == ("new", "23")
    assert chosen(4, awake("a", 9, gpu="3")) == ("new", "4567")
    # In 1, 2 and 3, other ranks would have the fastest link, and that needs another snapshot.
    assert chosen(3, awake("a", 9)) == ("new", "456")
    one_in_each_pair = [awake(gpu, 9, gpu=gpu) for gpu in "0246"]
    assert chosen(2, *one_in_each_pair) == ("0", "0")  # that model makes room
    for model in one_in_each_pair:
        model.pinned = True
    assert chosen(2, *one_in_each_pair) == ("new", "13")

    # A sleeper leaves a busy GPU only for GPUs on which its snapshot restores.
    sleeper = wanted(sleeping("b", 70, "asleep", gpus=("0", "1"), gpu_count=2))
    busy = [awake(gpu, 70, gpu=gpu, running=1, awake_since=NOW) for gpu in "0246"]
    assert moves(*busy, sleeper, **node) == []
    assert moves(*busy[:3], sleeper, **node) == [("b", "stopped")]


def test_contexts_that_must_stay_are_left_alone_while_they_are_not_in_the_way():
    two = {"gpus": (80, 80)}
    assert moves(ranks("big", 70, "awake"), idle_seconds=5, **two) == [("big", "standby")]
    assert moves(ranks("big", 70), idle_seconds=5, **two) == []
    new = wanted(Model(name="new"))
    assert moves(ranks("big", 70, "awake"), new, **two) == [("big", "standby")]
    assert moves(ranks("big", 70), new, **two) == [("new", "awake")]


def test_a_model_is_stopped_for_its_contexts_only_when_nothing_else_is_left():
    two = {"gpus": (80, 80)}
    big, b = ranks("big", 70, last_used=1), wanted(sleeping("b", 78, "asleep"))
    b.has_snapshot = False  # so that it cannot move to another GPU
    assert moves(big, sleeping("a", 9), b, **two) == [("a", "asleep")]
    assert moves(big, awake("a", 9), b, **two) == [("a", "asleep")]
    assert moves(ranks("big", 70, "awake"), b, **two) == [("big", "standby")]
    assert moves(big, b, **two) == [("big", "stopped")]
    assert moves(ranks("big", 70, is_changed=True), b, **two) == [("b", "awake")]
    failed = wanted(Model(name="failed", needs_empty_gpus=True))
    assert moves(big, failed, **two) == [("big", "stopped")]

    elsewhere = awake("a", 9, gpu="2")
    stopped = wanted(Model(name="c", size=78 * GB))
    assert moves(big, elsewhere, stopped, gpus=(80, 80, 80)) == [("a", "asleep")]


def test_a_model_without_a_snapshot_is_the_last_to_be_stopped_for_ram():
    two = {"gpus": (80, 80)}
    big, a = ranks("big", 70, last_used=1), sleeping("a", 9, "asleep")
    assert moves(big, a, ram=0, **two) == [("a", "stopped")]
    assert moves(big, ram=0, **two) == [("big", "stopped")]
    cold, restorable = awake("cold", last_used=NOW - 50), awake("a", has_snapshot=True)
    coming = wanted(Model(name="c", ram=8 * GB))
    assert moves(cold, restorable, coming, gpus=(), ram=8 * GB) == [("a", "stopped")]


def test_ram_is_freed_for_the_weights_of_a_model_without_a_snapshot():
    node = {"gpus": (80, 80), "idle_seconds": 5}
    big, a = ranks("big", 70, "awake", sleep_ram=60 * GB), sleeping("a", 9, "asleep")
    assert moves(big, a, ram=70 * GB, **node) == [("big", "standby")]
    assert moves(big, a, ram=50 * GB, **node) == [("a", "stopped")]
    assert moves(big, ranks("other", 5), ram=50 * GB, **node) == [("big", "standby")]
    second = ranks("second", 5, "awake", sleep_ram=20 * GB)
    assert moves(big, second, ram=70 * GB, **node) == [("big", "standby")]


def test_a_victim_stays_resident_while_its_memory_is_not_needed():
    assert moves(lazy("a", unbacked=0), wanted(lazy("b", "standby"))) == [("a", "resident")]
    assert moves(lazy("a"), wanted(lazy("b", "standby")), keep_resident=False) == [("a", "standby")]
    assert moves(lazy("a", "resident", 19), wanted(lazy("b", "standby"))) == [("b", "awake")]
    assert moves(lazy("a", "resident", 19), idle_seconds=5) == [("a", "asleep")]


def test_a_wake_waits_for_its_victim_only_if_that_may_take_memory_or_must_give_some_up():
    other, both = wanted(lazy("b", "standby")), [("a", "resident"), ("b", "awake")]
    assert moves(lazy("a"), other) == both
    assert moves(lazy("a", running=1, draining_since=NOW - 1), other) == both[:1]
    assert moves(lazy("a", unbacked=10 * GB), other) == both[:1]
    conversations = [lazy(name, "resident", 16, 16) for name in "qr"]
    assert moves(lazy("a"), other, *conversations) == both[:1]
    assert moves(lazy("a"), other, max_awake=1) == both[:1]
    assert moves(lazy("a"), other, unreported=12) != both
    assert moves(lazy("a"), wanted(Model(name="b", size=30 * GB, has_snapshot=True))) == both[:1]


def test_all_residents_whose_weights_are_in_the_way_give_them_up_at_once():
    residents = [lazy(name, "resident", size, 2) for name, size in [("a", 4), ("b", 20), ("c", 30)]]
    found = decide(*residents, wanted(lazy("new", "standby"))).moves
    assert [(move.name, move.keeps // GB) for move in found] == [("a", 2), ("b", 15)]


def test_residents_give_up_all_weights_before_any_conversations_and_only_what_is_needed():
    def shrunk(*others):
        (move,) = decide(*others, wanted(lazy("new", "standby"))).moves
        return move.name, move.to, move.keeps // GB

    old, recent = lazy("old", "resident", 26, 7), lazy("recent", "resident", 26, 7)
    old.last_used = NOW - 50
    assert shrunk(old, recent) == ("old", "resident", 22)
    old.resident, recent.resident = 7 * GB, 50 * GB
    assert shrunk(old, recent) == ("recent", "resident", 41)
    recent.resident_cache = recent.resident
    assert shrunk(old, recent) == ("old", "standby", 0)


def test_a_growing_cache_takes_the_room_of_residents():
    resident = lazy("b", "resident", 19)
    assert moves(lazy("a", running=1), resident) == []
    assert moves(lazy("a", running=1, unbacked=19 * GB), resident) == [("b", "resident")]
    assert moves(lazy("a", running=1, unbacked=0), resident) == [("b", "standby")]


def test_contexts_stay_until_a_growing_cache_needs_their_memory():
    def others(count):
        return [sleeping(str(at), 72, last_used=NOW - 50 + at) for at in range(count)]

    assert moves(wanted(lazy("a", "standby")), *others(10)) == [("a", "awake")]
    assert moves(lazy("a", running=1), *others(10)) == []
    assert moves(lazy("a", running=1, unbacked=9 * GB), *others(10)) == [("0", "asleep")]
    assert moves(lazy("a", running=1, unbacked=0), *others(7)) == []
    assert moves(wanted(lazy("a", "standby", unbacked=0)), *others(10)) == [("0", "asleep")]
    retried = wanted(lazy("a", "standby"))
    retried.size = None
    assert moves(retried, *others(10)) == [("0", "asleep")]
    leaving = lazy("b", target="resident", unbacked=62 * GB)
    assert moves(lazy("a", running=1, unbacked=12 * GB), leaving, *others(10)) == [("0", "asleep")]
    kept = sleeping("ranks", 72, must_keep_context=True)
    assert moves(wanted(lazy("a", "standby")), kept, *others(10)) == [("0", "asleep")]


def test_a_start_leaves_no_resident_where_a_cache_may_grow_or_a_server_measures():
    small, resident = awake("a", 30, unbacked=20 * GB), lazy("b", "resident", 19)
    start = wanted(Model(name="c", size=30 * GB, has_snapshot=True))
    assert moves(small, resident, start) == [("b", "resident")]
    assert moves(resident, start) == [("c", "awake")]
    start.has_snapshot = False
    assert moves(resident, start) == [("b", "standby")]


def test_ram_is_freed_before_a_resident_without_a_snapshot_leaves():
    resident = lazy("a", "resident", 30, sleep_ram=30 * GB)
    resident.has_snapshot = False
    others = sleeping("b", 9, "asleep"), wanted(Model(name="new"))
    assert moves(resident, *others, ram=10 * GB) == [("b", "stopped")]


def test_a_generation_is_paused_after_its_time_slice_however_long_it_has_run():
    busy, other = lazy("a", running=1, running_since=0), wanted(lazy("b", "standby"))
    assert (decide(busy, other).draining, moves(busy, other)) == ({"a"}, [])
    busy.draining_since = NOW - 0.2
    assert moves(busy, other) == [("a", "resident")]
    other.pinned = True
    assert moves(busy, other) == []


@pytest.mark.parametrize("why", ["must_stop", "must_sleep"])
def test_a_model_that_must_leave_finishes_its_paused_requests_first(why):
    assert moves(wanted(lazy("a", "resident", 19, running=1, **{why: True}))) == [("a", "awake")]
    draining = lazy("a", running=1, draining_since=NOW - 1, **{why: True})
    assert moves(draining, wanted(lazy("b", "standby"))) == []


def test_paused_requests_are_given_up_only_if_their_model_cannot_wake_for_max_wait():
    def paused(seconds):
        return wanted(lazy("a", "standby", running=1, not_before=NOW + 1), NOW - seconds)

    assert (moves(paused(119)), moves(paused(120))) == ([], [("a", "stopped")])
    busy = awake("busy", 70, running=1, awake_since=NOW)
    assert moves(busy, wanted(lazy("a", "standby", running=1)), gpus=(80, 80)) == []


@pytest.mark.parametrize("seed", range(6))
def test_residents_never_overfill_a_gpu_and_every_paused_request_ends(seed):
    draw = random.Random(seed)
    names = [str(at) for at in range(draw.choice([2, 5, 8]))]
    limits = Limits(time_slice=draw.choice([0, 2]), idle_seconds=20)
    hardware = Hardware(capacity=80 * GB, share=draw.choice([0.9, 0.96]))
    simulation = Simulation(names, draw.choice([1, 2]), limits, hardware)
    requests = [
        Request(1 + at * 0.6, draw.choice(names), draw.randrange(9000), draw.choice([9, 9, 2500]))
        for at in range(120)
    ]
    lowest = []
    simulation.check = lambda: lowest.append(min(simulation.free().values()))
    simulation.run(requests)
    assert len(simulation.waits) == len(requests) and min(lowest) > 0


@pytest.mark.parametrize("seed", [*range(10), 29, 33])  # these two have a victim on two GPUs
def test_under_any_load_nothing_is_cut_overfilled_or_starved(seed):
    draw = random.Random(seed)
    gpus = [str(at) for at in range(draw.choice([0, 1, 1, 2, 3]))]
    limits = Limits(max_awake=draw.choice([None, 2, 3]), time_slice=2, idle_seconds=20)
    counts = [1, 1, 1, 0, min(2, len(gpus))]
    models = {str(n): Model(name=str(n), gpu_count=draw.choice(counts)) for n in range(7)}
    sizes = {name: draw.choice([5, 20, 45, 70]) * GB for name in models}
    rates = {name: draw.choice([0.01, 0.1, 1]) for name in models}
    if draw.random() < 0.3:
        models["0"].pinned, sizes["0"] = True, 5 * GB
    for model in models.values():
        model.must_keep_context = model.gpu_count == 2 and seed % 2 == 0
    capacity = dict.fromkeys(gpus, 80 * GB)
    ends, done_at = {name: [] for name in models}, {}

    def free():
        return {g: 80 * GB - sum(m.on_gpu for m in models.values() if g in m.gpus) for g in gpus}

    def admit(model):
        if model.waiting_since is not None:
            ends[model.name].append(now + draw.uniform(0, 3))
            model.waiting_since = None

    for step in range(1200):
        now = step / 4
        for name, model in models.items():
            if draw.random() < rates[name] and model.waiting_since is None:
                model.waiting_since = now
            if model.target and done_at[name] <= now:
                model.state, model.target = model.target, None
                model.gpus = () if model.state == "stopped" else model.gpus
                if model.state == "awake":
                    model.size, model.context = (sizes[name], GB) if model.gpus else (None, 0)
                    model.awake_since, model.has_snapshot, model.draining_since = now, True, None
                    admit(model)
            model.last_used = now if ends[name] else model.last_used
            ends[name] = [end for end in ends[name] if end > now]
            model.running = len(ends[name])
            assert model.waiting_since is None or now - model.waiting_since < 60

        assert min(free().values(), default=GPU_RESERVE) >= GPU_RESERVE
        found = plan(list(models.values()), Node(free(), capacity, 500 * GB), limits, now)
        assert not found.refusals
        for name, to, places, _ in found.moves:
            assert not (models[name].running or models[name].target)
            assert to == "awake" or not models[name].pinned
            assert to != models[name].state
            assert to != "asleep" or not models[name].must_keep_context
            beside = [it for it in models.values() if it.target and set(it.gpus) & set(places)]
            assert not any("stopped" in (it.state, models[name].state) for it in beside)
            assert not any(it.target == to == "awake" for it in beside)
            models[name].target, models[name].gpus, done_at[name] = to, places, now + 0.5
        assert sum("awake" in (m.state, m.target) for m in models.values()) <= (
            limits.max_awake or 7
        )
        for name, model in models.items():
            is_draining = name in found.draining
            model.draining_since = (model.draining_since or now) if is_draining else None
            if model.state == "awake" and not (model.target or is_draining):
                admit(model)
