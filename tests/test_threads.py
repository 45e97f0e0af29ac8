import subprocess
import sys
import threading

import pytest

from ray_ckpt.errors import StoreError
from ray_ckpt.threads import Group, WorkerPool
from tests.support.waiting import eventually

STUCK_AT_EXIT = """
import sys, threading
from ray_ckpt.threads import in_parallel
try:
    in_parallel(lambda _: threading.Event().wait(), [1], 0.01)
except Exception as error:
    print(type(error).__name__, "concurrent.futures" in sys.modules)
"""


def test_results_come_in_the_order_of_the_items():
    assert WorkerPool("test", 4).map(str, range(100)) == list(map(str, range(100)))


@pytest.mark.parametrize("fail_fast", [False, True])
def test_an_error_drops_the_remaining_items_and_may_wait_for_running_ones(fail_fast):
    both_run, release, ended = threading.Barrier(2), threading.Event(), []

    def work(item):
        both_run.wait(30)
        if item == "bad":
            raise KeyError(item)
        release.wait(30)
        ended.append(item)

    pool = WorkerPool("test", 2, fail_fast=fail_fast)
    with pytest.raises(KeyError):
        pool.map(work, ["slow", "bad", "never"], while_waiting=int if fail_fast else release.set)
    assert ended == ([] if fail_fast else ["slow"])
    release.set()
    pool.close(StoreError("closed"), 30)
    assert ended == ["slow"]


def test_urgent_items_overtake_those_of_an_earlier_caller():
    pool, callers = WorkerPool("test", 1), Group("callers")
    release, order = threading.Event(), []

    def work(item):
        order.append(item)
        release.wait(30)

    callers.spawn(pool.map, work, ["first", "last"])
    eventually(lambda: order)
    pool.map(work, ["urgent"], urgent=True, while_waiting=release.set)
    callers.join()
    assert order == ["first", "urgent", "last"]


def test_a_stuck_thread_is_an_error_and_does_not_hang_the_exit():
    run = subprocess.run([sys.executable, "-c", STUCK_AT_EXIT], capture_output=True, timeout=60)
    assert run.stdout == b"StoreError False\n"
