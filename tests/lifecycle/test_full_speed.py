"""A workload that is slowed for snapshots never serves like that without one."""

import os
import sys
from contextlib import closing

from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.settings import Options
from ray_ckpt.snapshot.launch import Launch


class Uncapturable(Workload):
    name = "uncapturable"
    is_slowed_for_snapshots = True

    def __init__(self):
        self.speeds = []  # of each engine that was started

    def launch(self):
        env = {**os.environ, "SPEED": "slow" if self.is_slowed_for_snapshots else "full"}
        return Launch(
            argv=[sys.executable, "-c", "import signal; signal.pause()"],
            env=env,
            cwd="/",
            sys_path=sys.path,
        )

    def run_at_full_speed(self):
        self.is_slowed_for_snapshots = False

    def identity(self):
        return {}

    def initialize(self, tree):
        self.speeds.append(tree.launch.env["SPEED"])
        tree.main.call(os.getpid)

    def canary(self, tree):
        return os.urandom(8).hex()

    def warmup(self, tree, info=None):
        pass

    quiesce = resume = activate = warmup


def start(mode="auto"):
    workload = Uncapturable()
    with closing(startup.start(workload, Options(mode=mode))) as replica:
        assert replica.info.origin == "cold"
        return workload.speeds, replica.info.reason


def test_a_failed_capture_is_followed_by_one_more_start_and_then_skipped():
    speeds, reason = start()
    assert speeds == ["slow", "full"] and "two different results" in reason
    speeds, reason = start()
    assert speeds == ["full"] and "within a day" in reason


def test_a_miss_that_may_not_capture_starts_at_full_speed():
    assert start("restore")[0] == ["full"]
