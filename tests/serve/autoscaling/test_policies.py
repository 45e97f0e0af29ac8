"""What the policies do, inside Serve's own wrapper."""

import logging
import math
from types import SimpleNamespace

import pytest

from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.serve import starts
from ray_ckpt.serve.autoscaling import (
    HeadroomPolicy,
    RestoreAwarePolicy,
    headroom_config,
    restore_aware_config,
)
from ray_ckpt.serve.autoscaling.simulator import comparison
from ray_ckpt.serve.autoscaling.simulator.controller import Controller
from ray_ckpt.serve.autoscaling.simulator.deployment import simulate
from ray_ckpt.serve.autoscaling.simulator.model import Replicas, Request, Scenario
from ray_ckpt.serve.autoscaling.simulator.synthetic import generate


def aware(requests, start_s=2, until=0, **settings):
    config = restore_aware_config(**{"max_replicas": 8, "target_ongoing_requests": 8, **settings})
    return simulate(requests, config, Replicas(start_s=start_s, drain_poll_s=0.01), until)


def headroom(requests, start_s=2, until=0, **settings):
    config = headroom_config(max_replicas=8, target_ongoing_requests=8, **settings)
    return simulate(requests, config, Replicas(start_s=start_s), until)


def most(outcome):
    return max(count for _, count in outcome.paid)


def test_queueing_adds_replicas_within_a_second():
    outcome = aware([Request(1, 30)] * 24)
    assert most(outcome) == 3
    assert max(outcome.waits) < 4 + 1


def test_queueing_adds_a_replica_even_if_the_target_is_set_too_high():
    outcome = aware([Request(1, 30)] * 12, target_ongoing_requests=100)
    assert most(outcome) == 2
    assert max(outcome.waits) < 4 + 1


def targets_while_counts_stay(config, replicas, total, queued, seconds):
    """The targets that follow a start, while Serve goes on giving the counts from before it."""
    controller = Controller(config(max_replicas=8, target_ongoing_requests=100))
    controller.target = replicas
    stats = {replica: {starts.START_SECONDS: 60} for replica in range(replicas)}
    controller.decide(0, dict(list(stats.items())[:-1]), total, queued)
    return {controller.decide(tick / 10, stats, total, queued) for tick in range(1, seconds * 10)}


@pytest.mark.parametrize("config", [restore_aware_config, headroom_config])
class TestALateHandle:
    @pytest.mark.parametrize("requests", [1, 5])
    def test_requests_that_wait_beside_an_idle_replica_add_none(self, config, requests):
        assert targets_while_counts_stay(config, 1, requests, requests, 50) == {1}

    def test_a_request_that_another_handle_has_yet_to_send_adds_none(self, config):
        assert targets_while_counts_stay(config, 1, 2, 1, 10) == {1}

    def test_the_queue_for_which_a_replica_was_started_adds_no_further_one(self, config):
        assert targets_while_counts_stay(config, 2, 12, 4, 10) == {2}

    def test_a_queue_that_outlasts_any_late_report_adds_one(self, config):
        assert targets_while_counts_stay(config, 2, 12, 4, 11) == {2, 3}


def test_a_backlog_that_will_be_gone_before_help_comes_adds_no_replica():
    outcome = aware(generate("bursts", 400, mean_s=0.05))
    assert max(outcome.waits) > 3  # each burst found no replica, and left a backlog of over 100
    assert most(outcome) == 1


def test_requests_that_turn_long_get_replicas_despite_a_history_of_short_ones():
    short = [Request(i / 10, 0.05) for i in range(300)]
    outcome = aware(short + [Request(30 + i / 3, 10) for i in range(100)])
    assert max(outcome.waits) < 4 + 3


def test_a_new_controller_does_not_take_old_counts_for_quick_requests():
    controller = Controller(restore_aware_config(max_replicas=8))
    stats = {0: {starts.START_SECONDS: 2, starts.REQUESTS: 1e6}}
    controller.decide(0, stats, 0, 0)
    assert controller.decide(0.1, stats, 20, 15) == 4


@pytest.mark.parametrize(("start_s", "wait_cost"), [(2, 0), (2, 1), (2, 10), (90, 0.1)])
def test_an_idle_replica_stays_for_the_cost_of_a_restart(start_s, wait_cost):
    outcome = aware([Request(0, 1)], start_s, until=200, wait_cost=wait_cost)
    assert outcome.gpu_seconds == pytest.approx(1 + (start_s + 2) * (1 + wait_cost), abs=1)


def test_busy_traffic_makes_a_restart_dearer():
    busy = [Request(i / 10, 0.1) for i in range(100)]
    idle_s = aware(busy, until=200, wait_cost=1).gpu_seconds - 10
    assert idle_s == pytest.approx(4 + 4 * 40 / 2, rel=0.15)


def test_requests_too_short_to_be_sampled_keep_their_replica():
    outcome = aware([Request(0.03 + 2 * i, 0.01) for i in range(50)])
    assert (outcome.starts, max(outcome.waits)) == (0, 0)


@pytest.mark.parametrize("shape", ["poisson", "bursts", "diurnal", "sparse"])
def test_no_replica_is_stopped_before_it_has_been_up_for_as_long_as_its_start(shape, monkeypatch):
    asked, lives, decide = [-math.inf], [], Controller.decide

    def watch(controller, now, *metrics):
        target = decide(controller, now, *metrics)
        asked.extend([now] * (target - len(asked)))
        while len(asked) > target:
            lives.append(now - asked.pop())
        return target

    monkeypatch.setattr(Controller, "decide", watch)
    aware(generate(shape, 400), wait_cost=0)
    assert min(lives) >= 4 + 4 - 0.2


def test_steady_traffic_settles():
    outcome = aware([Request(i / 17, 0.7) for i in range(17 * 300)])
    assert outcome.paid[-1][1] == 2
    assert [time for time, _ in outcome.paid[:-1] if time > 30] == []


@pytest.mark.parametrize("shape", ["bursts", "sparse"])
def test_intermittent_traffic_costs_a_fraction_of_rays_default(shape):
    requests, scenario = generate(shape, 1200), Scenario()
    theirs = simulate(requests, comparison.ray_default(scenario), comparison.cold(scenario))
    assert aware(requests).gpu_seconds < 0.3 * theirs.gpu_seconds


def test_a_replica_that_finds_no_room_does_not_keep_the_others():
    controller = Controller(restore_aware_config(max_replicas=8))
    stats = {0: {starts.START_SECONDS: 2}}
    assert controller.decide(0, stats, 20, 15) == 4
    targets = [controller.decide(now, stats, 0, 0) for now in range(1, 140)]
    assert (targets[100], targets[-1]) == (4, 0)


def test_the_first_start_is_waited_for_however_long_it_takes():
    controller = Controller(restore_aware_config(max_replicas=8))
    assert {controller.decide(now, {}, 0, 0) for now in range(0, 7200, 10)} == {1}


def test_bounds_hold():
    outcome = aware([Request(1, 5)] * 200, until=200, min_replicas=2, max_replicas=3)
    assert (most(outcome), outcome.paid[-1][1]) == (3, 2)


def idle_times(monkeypatch, history):
    """Wake a deployment once for each (origin, seconds), and see how long each replica stays."""
    controller = Controller(restore_aware_config(max_replicas=1, initial_replicas=0, wait_cost=0))
    now, kept = 0.0, []
    for replica, (origin, seconds) in enumerate(history):
        monkeypatch.setattr(starts, "_stats", {})
        starts.report_start(CheckpointInfo(origin=origin), seconds)
        controller.decide(now + 1, {}, 0, 0)
        assert controller.decide(now + 2, {}, 1, 1) == 1
        now = up = now + 2 + 2 + seconds
        while controller.decide(now, {replica: starts.autoscaling_stats()}, 0, 0):
            now += 0.5
        kept.append(now - up)
    return kept


def test_caution_ends_with_the_first_restore_after_a_capture(monkeypatch):
    history = [("captured", 100), ("restored", 2), ("restored", 2)]
    assert idle_times(monkeypatch, history) == [102, 4, 4]


def test_a_failed_restore_brings_caution_back_until_restores_prove_reliable(monkeypatch):
    history = [("restored", 2), ("cold", 90), *[("restored", 2)] * 4]
    first, failed, *recovering, last = idle_times(monkeypatch, history)
    assert (first, failed, last) == (4, 92, 4)
    assert all(20 < seconds < 40 for seconds in recovering)


def test_a_replica_that_reports_nothing_is_timed_by_the_policy():
    controller = Controller(restore_aware_config(max_replicas=1, initial_replicas=0, wait_cost=0))
    controller.decide(0, {}, 0, 0)
    controller.decide(1, {}, 1, 1)
    assert [controller.decide(now, {0: {}}, 0, 0) for now in (21, 40, 41.5)] == [1, 1, 0]


@pytest.mark.parametrize(("start_s", "seconds"), [(2, 120), (2, 600), (90, 1500)])
def test_headroom_queues_under_one_percent_of_a_steady_ramp(start_s, seconds):
    outcome = headroom(generate("ramp", seconds, seed=seconds), start_s)
    assert outcome.summary()["queued_share"] < 0.01
    assert outcome.gpu_seconds < 0.75 * 8 * seconds


def test_headroom_looks_further_ahead_when_starts_are_slow():
    ramp = [Request(math.sqrt(i * 20), 0.7) for i in range(8000)]  # 0 to 40 a second in 400 s
    quick, slow = (headroom(ramp, start_s).paid for start_s in (2, 60))
    fourth = [next(time for time, count in paid if count == 4) for paid in (quick, slow)]
    assert fourth[1] < fourth[0] - 15


def test_headroom_is_given_back_but_for_one_replica():
    outcome = headroom(generate("poisson", 100), until=250)
    assert (most(outcome) >= 3, outcome.paid[-1][1]) == (True, 1)


def test_a_lower_risk_buys_more_headroom():
    bold, shy = (headroom(generate("poisson", 300), queue_risk=risk) for risk in (0.3, 1e-5))
    assert bold.gpu_seconds < shy.gpu_seconds
    assert bold.summary()["queued_share"] > shy.summary()["queued_share"]


def context(**changes):
    fields = {
        "deployment_name": "Model",
        "current_time": 1.0,
        "current_num_replicas": 2,
        "target_num_replicas": 2,
        "running_replicas": ["a", "b"],
        "total_num_requests": 20.0,
        "total_queued_requests": 0.0,
        "raw_metrics": None,
        "last_scale_up_time": None,
        "capacity_adjusted_max_replicas": 8,
        "config": restore_aware_config(max_replicas=8),
    }
    return SimpleNamespace(**{**fields, **changes})


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    return caplog


@pytest.mark.parametrize("policy", [RestoreAwarePolicy, HeadroomPolicy])
class TestInTheController:
    def test_a_failure_is_logged_once_and_load_is_still_served(self, policy, log):
        decide = policy()
        assert [decide(context(raw_metrics="nonsense")) for _ in range(3)] == [(4, {})] * 3
        assert len(log.records) == 1

    @pytest.mark.parametrize("bad", [math.nan, math.inf, None])
    def test_a_bad_count_changes_nothing_and_leaves_no_trace(self, policy, bad):
        decide = policy()
        assert decide(context(total_num_requests=bad))[0] == 2
        assert decide(context(current_time=2.0)) == policy()(context())

    @pytest.mark.parametrize("bad", [math.nan, math.inf, -1, 0])
    def test_a_nonsensical_start_time_is_harmless(self, policy, bad, log):
        metrics = {starts.START_SECONDS: {"a": [SimpleNamespace(value=bad)]}}
        assert policy()(context(raw_metrics=metrics))[0] >= 4
        assert not log.records

    def test_bad_settings_are_logged_and_ignored(self, policy, log):
        assert policy(wait_cost="much", queue_risk=7, self=1).settings == policy().settings
        assert len(log.records) == 3

    def test_rays_own_delay_draws_a_warning(self, policy, log):
        policy()(context(config=comparison.ray_default(Scenario())))
        assert "Set upscale_delay_s to 0" in log.text
