"""The model, on cases that can be worked out by hand, and against Serve's own averaging."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.serve._private import autoscaling_state
from ray.serve._private.common import DeploymentID, TimeStampedValue
from ray.serve.config import AutoscalingConfig

from ray_ckpt.serve.autoscaling import restore_aware_config
from ray_ckpt.serve.autoscaling.simulator.deployment import simulate
from ray_ckpt.serve.autoscaling.simulator.metrics import Mean
from ray_ckpt.serve.autoscaling.simulator.model import Replicas, Request


def ray_default(**changes):
    bounds = {"min_replicas": 0, "initial_replicas": 1, "max_replicas": 8}
    return AutoscalingConfig(**{**bounds, "target_ongoing_requests": 4, **changes})


def reached(outcome, count):
    return next(time for time, paid in outcome.paid if paid == count and time > 0)


def test_requests_queue_in_order_for_a_slot():
    requests = [Request(0, 3), Request(0, 5), Request(1, 4), Request(2, 1)]
    outcome = simulate(requests, AutoscalingConfig(), Replicas(slots=2))
    assert outcome.waits == [0, 0, 2, 3]
    assert outcome.gpu_seconds == 7
    assert outcome.summary()["queued_share"] == 0.5
    assert (outcome.summary()["wait_p50_s"], outcome.summary()["wait_p99_s"]) == (0, 3)


def test_serve_leaves_zero_at_once_with_one_replica_that_is_paid_from_the_decision():
    requests = [Request(5.05, 1)] * 8
    outcome = simulate(requests, ray_default(initial_replicas=0), Replicas(start_s=90))
    assert outcome.starts == 1
    assert outcome.waits == pytest.approx([92.05] * 8)
    assert outcome.gpu_seconds == pytest.approx(93)


def test_rays_default_scales_up_a_report_and_a_delay_after_the_load_came():
    outcome = simulate([Request(1, 100)] * 8, ray_default(), Replicas())
    assert 10 + 30 <= reached(outcome, 2) <= 20 + 30.2
    assert outcome.starts == 1


def test_rays_default_goes_down_to_one_and_then_to_zero_each_after_its_delay():
    outcome = simulate([Request(0.5, 1)], ray_default(initial_replicas=3), Replicas(), until=1500)
    assert reached(outcome, 1) == pytest.approx(602, abs=0.3)
    assert reached(outcome, 0) == pytest.approx(1202, abs=0.3)


def test_a_stopped_replica_is_paid_for_until_it_has_drained():
    config = ray_default(initial_replicas=2, downscale_delay_s=5)
    outcome = simulate([Request(0, 50)] * 2, config, Replicas(), until=60)
    assert 50 <= reached(outcome, 1) <= 52


def test_a_silence_of_months_is_skipped_and_changes_nothing():
    config = restore_aware_config(max_replicas=2)
    short, long = (
        simulate([Request(0, 1), Request(gap, 1)], config, Replicas())
        for gap in (100.05, 1e7 + 0.05)
    )
    assert long.waits == pytest.approx(short.waits, abs=0.11)
    assert long.gpu_seconds == pytest.approx(short.gpu_seconds, abs=0.5)


def test_a_coarse_clock_gives_nearly_the_same():
    requests = [Request(at, 1) for at in (0, 400.05, 2000.05, 2003.05)]
    for config in (ray_default(), restore_aware_config(max_replicas=2)):
        fine, coarse = (simulate(requests, config, Replicas(), coarse=it) for it in (False, True))
        assert coarse.waits == pytest.approx(fine.waits, abs=0.11)
        assert coarse.gpu_seconds == pytest.approx(fine.gpu_seconds, rel=0.06)


series = st.tuples(st.integers(0, 4), st.lists(st.integers(0, 3), min_size=1, max_size=5)).map(
    lambda drawn: [(100.0 + drawn[0] + i, float(value)) for i, value in enumerate(drawn[1])]
)


@settings(deadline=None, database=None, max_examples=200)
@given(st.lists(series, max_size=4), st.floats(108, 120).map(lambda it: round(it, 2)))
def test_averages_are_those_of_serves_controller(sources, now):
    state = autoscaling_state.DeploymentAutoscalingState(DeploymentID("model"))
    state._config = AutoscalingConfig()
    points = [[TimeStampedValue(*point) for point in source] for source in sources]
    with mock.patch.object(autoscaling_state, "time", mock.Mock(time=lambda: now)):
        theirs = state._merge_and_aggregate_timeseries(points)
    assert Mean(sources).at(now) == pytest.approx(theirs, abs=1e-6)
