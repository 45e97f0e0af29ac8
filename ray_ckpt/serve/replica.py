"""What every Serve replica of ours does when it starts an engine, and when the engine dies."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.serve import prefetcher, starts, telemetry
from ray_ckpt.serve.autoscaling.deployed import refuse_bad_policy
from ray_ckpt.serve.internals import ray_worker

# Functions to call after each successful start. spare_worker.py adds one.
after_start: list[Callable[[], None]] = []


async def start_and_report(start: Callable[[], Replica]) -> Replica:
    """Run `start` on a thread, and report the outcome to the metrics and the autoscaler."""
    began = time.perf_counter()
    refuse_bad_policy()
    try:
        replica = await asyncio.to_thread(start)
    except CheckpointError as error:
        telemetry.record_failure(error.cause)
        raise
    telemetry.record_start(replica.info)
    starts.report_start(replica.info, time.perf_counter() - began)
    if settings.prefetches():
        threading.Thread(target=prefetcher.announce, args=[replica], daemon=True).start()
    for step in after_start:
        step()
    return replica


def is_autoscaled() -> bool:
    """Whether the deployment has an autoscaling config.

    Only then may a replica have `record_autoscaling_stats`, or older Ray releases fail.
    """
    return bool(ray_worker.autoscaling_config())


def end_actor(reason: str) -> NoReturn:
    # Serve replaces a replica only after three failed health checks, and until then would send it
    # requests that fail. When the actor dies, routers move on at once.
    logging.getLogger("ray_ckpt").error(
        "%s Ending this replica, so that Serve replaces it.", reason
    )
    telemetry.flush_logs()
    os._exit(1)
