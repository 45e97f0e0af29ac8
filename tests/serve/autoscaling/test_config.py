import math
import pickle
import subprocess
import sys
import warnings

import pytest
import ray.serve  # noqa: F401  # Importing it warns, which must not count against a config.

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve import autoscaling
from ray_ckpt.serve.autoscaling import headroom_config, restore_aware_config

WITHOUT_RAY_CKPT = """
import pickle, sys
from types import SimpleNamespace as Fields

sys.modules["ray_ckpt"] = sys.modules["msgspec"] = None
config = Fields(
    target_ongoing_requests=5, upscale_delay_s=0, look_back_period_s=1, metrics_interval_s=1
)
context = Fields(
    config=config, current_time=0, current_num_replicas=1, target_num_replicas=1,
    running_replicas=["a"], total_num_requests=50, total_queued_requests=45, raw_metrics={},
    last_scale_up_time=None, capacity_adjusted_max_replicas=3,
)
print([policy()(context)[0] for policy in map(pickle.loads, pickle.load(sys.stdin.buffer))])
"""


def test_the_public_names():
    assert autoscaling.__all__ == [
        "HeadroomPolicy",
        "RestoreAwarePolicy",
        "headroom_config",
        "restore_aware_config",
    ]


@pytest.mark.parametrize(("make", "fewest"), [(restore_aware_config, 0), (headroom_config, 1)])
def test_a_config_is_whole_and_draws_no_warning(make, fewest):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config = make(max_replicas=4)
    assert (config.min_replicas, config.initial_replicas, config.max_replicas) == (fewest, 1, 4)
    assert config.upscale_delay_s == config.downscale_delay_s == 0
    assert config.metrics_interval_s < config.look_back_period_s <= 1
    assert config.policy.get_policy()().settings == config.policy.policy_kwargs


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        *(
            (restore_aware_config, {"wait_cost": bad})
            for bad in (-1, math.nan, math.inf, "1", True)
        ),
        *((headroom_config, {"queue_risk": bad}) for bad in (0, 1, None)),
        *((headroom_config, {"target_ongoing_requests": bad}) for bad in (0, math.nan, "8")),
        *((restore_aware_config, {"max_replicas": bad}) for bad in (0, 2.5, None)),
        *((restore_aware_config, {"initial_replicas": bad}) for bad in (-1, 5)),
        (restore_aware_config, {"min_replicas": -1}),
        (restore_aware_config, {"max_replicas": 2, "min_replicas": 3}),
        (headroom_config, {"min_replicas": 0}),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, settings):
    with pytest.raises(ConfigError, match=f"^{next(iter(settings))} is .* Give"):
        make(**{"max_replicas": 4, **settings})


def test_the_policies_run_in_a_controller_that_lacks_ray_ckpt():
    configs = [make(max_replicas=3) for make in (restore_aware_config, headroom_config)]
    pickles = pickle.dumps([config.policy._serialized_policy_def for config in configs])
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_RAY_CKPT], input=pickles, capture_output=True
    )
    assert (run.stdout, run.stderr) == (b"[3, 3]\n", b"")
