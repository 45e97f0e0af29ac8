"""Which of several pools gets a request."""

from collections import Counter

import pytest

from ray_ckpt.pool.spread import Choice, Outlook, Replica, choose

LIMIT = 4
AWAKE = Outlook(state="awake", is_in_use=True)
UNUSED = Outlook(state="awake")


def replica(requests=(), **outlooks):
    return Replica(outlooks, Counter(dict(requests)))


def behind(*victims, state="stopped"):
    return Outlook(state=state, victims=victims)


@pytest.fixture(params=["xy", "yx"])
def decide(request):
    """Chooses for the model `m`. Swapping the names shows that no answer is due to their order."""
    names = request.param

    def decide(*replicas):
        choice = choose("m", dict(zip(names, replicas, strict=True)), LIMIT)
        return names.index(choice.replica), choice.also_wake and names.index(choice.also_wake)

    return decide


def send(count, replicas, model="m"):
    """Requests that all stay open. Returns the choices."""
    choices = []
    for _ in range(count):
        choices.append(choose(model, replicas, LIMIT))
        for name in filter(None, choices[-1][:2]):
            replicas[name].requests[model] += 1
    return choices


def test_a_lightly_used_model_stays_where_it_is_awake(decide):
    assert decide(replica(), replica({"m": LIMIT - 1}, m=AWAKE)) == (1, None)


def test_requests_fill_one_copy_before_the_next_and_then_even_out():
    replicas = {name: replica(m=AWAKE) for name in "xyz"}
    assert len({it.replica for it in send(LIMIT, replicas)}) == 1
    send(99 - LIMIT, replicas)
    assert [it.requests["m"] for it in replicas.values()] == [33, 33, 33]


def test_a_burst_for_a_stopped_model_starts_as_many_copies_as_it_fills():
    replicas = {name: replica() for name in "vwxyz"}
    send(2 * LIMIT, replicas)  # the wake of the second copy counts as a request too
    assert sorted(it.requests["m"] for it in replicas.values()) == [0, 0, 0, LIMIT, LIMIT + 1]


def test_different_models_that_are_asked_for_together_start_on_different_replicas():
    replicas = {name: replica() for name in "xyz"}
    assert {send(1, replicas, model)[0].replica for model in "abc"} == set("xyz")


def test_a_busy_model_wakes_a_copy_that_gets_no_request_until_it_is_awake(decide):
    busy = replica({"m": LIMIT}, m=AWAKE)
    assert decide(busy, replica()) == (0, 1)
    assert decide(replica({"m": 99}, m=AWAKE), replica({"m": 1})) == (0, None)
    assert decide(busy, replica(m=AWAKE)) == (1, None)


def test_requests_wait_for_a_wake_rather_than_for_a_start(decide):
    assert decide(replica({"m": 99}, m=behind(state="asleep")), replica({"m": 1})) == (0, None)


@pytest.mark.parametrize(
    ("other", "also_wake"),
    [
        (replica(m=behind("o"), o=UNUSED), 1),
        (replica(o=AWAKE), 1),  # both fit
        (replica(m=behind("o"), o=AWAKE), None),
        (replica({"o": 1}, m=behind("o"), o=UNUSED), None),
        (replica({"o": 1}), None),  # `o` is about to start
        (replica(m=Outlook(is_failing=True)), None),
    ],
)
def test_a_copy_evicts_no_model_that_is_in_use(decide, other, also_wake):
    assert decide(replica({"m": 99}, m=AWAKE), other) == (0, also_wake)


def test_a_copy_that_has_to_make_room_gets_no_more_requests(decide):
    wanted_by_another = replica({"o": 1}, m=AWAKE, o=behind("m"))
    assert decide(wanted_by_another, replica({"m": 99}, m=AWAKE)) == (1, None)
    assert decide(wanted_by_another, replica()) == (0, None)


@pytest.mark.parametrize(("quick", "slow"), [("standby", "asleep"), ("asleep", "stopped")])
def test_a_model_wakes_where_it_sleeps(decide, quick, slow):
    sleeps = replica(m=behind("o", state=quick), o=UNUSED)
    assert decide(replica(m=behind(state=slow)), sleeps) == (1, None)


def test_two_models_stop_taking_turns_if_another_replica_has_room(decide):
    sleeps = replica(m=behind("o", state="standby"), o=AWAKE)
    assert decide(sleeps, replica()) == (0, 1)
    assert decide(sleeps, replica(m=behind("p"), p=UNUSED)) == (0, None)


def test_a_start_evicts_what_is_missed_least(decide):
    def having(outlook, requests=()):
        return replica(requests, m=behind("o"), o=outlook)

    only_copy = replica(m=behind("p"), p=AWAKE)
    assert decide(having(UNUSED), replica())[0] == 1
    assert decide(only_copy, having(UNUSED))[0] == 1
    assert decide(having(AWAKE, {"o": 1}), only_copy)[0] == 1
    both = replica(m=behind("p"), p=AWAKE, o=AWAKE)
    assert decide(both, having(AWAKE))[0] == 1  # `o` is awake on the other replica too


def test_a_replica_on_which_the_model_fails_comes_last(decide):
    failing = replica({"m": 1}, m=Outlook(state="asleep", is_failing=True))
    assert decide(failing, replica(m=behind("o"), o=AWAKE)) == (1, None)
    assert choose("m", {"x": failing}, LIMIT) == Choice("x")
