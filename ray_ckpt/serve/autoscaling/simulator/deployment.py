"""A discrete-event model of one deployment behind one handle."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from ray.serve.config import AutoscalingConfig

from ray_ckpt.serve.autoscaling.simulator.controller import TICK_S, Controller
from ray_ckpt.serve.autoscaling.simulator.metrics import QUEUE, HandleMetrics
from ray_ckpt.serve.autoscaling.simulator.model import Outcome, Replicas, Request
from ray_ckpt.serve.starts import REQUESTS, START_SECONDS

SKIP_AFTER_S = 600.0  # After this long idle, the clock skips ahead towards the next request.
COARSE_STEP = 0.05  # A coarse step is this share of the time since anything last happened.


def simulate(
    requests: Sequence[Request],
    config: AutoscalingConfig,
    replicas: Replicas,
    until: float = 0,
    *,
    coarse: bool = False,
    progress: Callable[[float], None] = lambda share: None,
) -> Outcome:
    """Replay `requests`, in order of arrival, until the last has ended and `until` has passed.

    If `coarse`, the clock takes longer steps while there is no request.
    """
    return _Deployment(requests, config, replicas, coarse).run(until, progress)


class _Deployment:
    def __init__(
        self, requests: Sequence[Request], config: AutoscalingConfig, model: Replicas, coarse: bool
    ) -> None:
        self.requests = requests
        self.config = config
        self.model = model
        self.coarse = coarse
        self.controller = Controller(config)
        self.metrics = HandleMetrics(config.look_back_period_s, config.metrics_interval_s)
        self.now = self.busy_at = self.active_at = self.gpu_seconds = 0.0
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self.order = itertools.count()
        self.ids = itertools.count()
        self.arrived = self.finished = self.starts = 0
        self.queue: deque[Request] = deque()
        self.waits: list[float] = []
        self.paid = [(0.0, 0)]
        self.starting: list[int] = []
        # The running replicas, each with the metrics that it has sent.
        self.running: dict[int, dict[str, float]] = {}
        # The number of requests at each running or draining replica.
        self.ongoing: dict[int, int] = {}
        self.served: dict[int, int] = {}

    def run(self, until: float, progress: Callable[[float], None]) -> Outcome:
        for _ in range(self.controller.target):
            self.ready(self.launch())
        self.every(self.metrics.sample_every, self.sample)
        self.every(self.metrics.push_every, self.push)
        self.every(TICK_S, self.tick)
        if self.requests:
            self.every(60, lambda: progress(self.finished / len(self.requests)))
            self.at(self.requests[0].arrival, self.arrive)
        with self.controller.clock():
            while self.finished < len(self.requests) or self.events[0][0] <= until:
                self.now, _, action = heapq.heappop(self.events)
                action()
        self.now = max(self.now, until)
        self.bill(0)
        return Outcome(
            gpu_seconds=self.gpu_seconds,
            starts=self.starts,
            waits=self.waits,
            paid=self.paid,
            min_replicas=self.config.min_replicas,
        )

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self.events, (time, next(self.order), action))

    def every(self, period: float, action: Callable[[], None]) -> None:
        """Run an action once in each period, but skip periods while the deployment is idle."""

        def repeat() -> None:
            action()
            periods = 1
            more = self.arrived < len(self.requests)
            gap = self.requests[self.arrived].arrival - self.now if more else math.inf
            # Take the last few steps before a request one by one, to refill Serve's averages.
            if self.coarse:
                step = min((self.now - self.active_at) * COARSE_STEP, gap - 8 * period)
                periods = max(math.floor(step / period), 1)
            elif more and self.now - self.busy_at > SKIP_AFTER_S:
                periods = max(math.floor((gap - SKIP_AFTER_S) / period), 1)
            self.at(self.now + periods * period, repeat)

        self.at(0.0, repeat)

    def arrive(self) -> None:
        self.busy_at = self.active_at = self.now
        self.queue.append(self.requests[self.arrived])
        self.arrived += 1
        if self.arrived < len(self.requests):
            self.at(self.requests[self.arrived].arrival, self.arrive)
        if not self.running:  # Serve reports the queue at once when there is no replica.
            self.sample()
            self.push()
        self.route()

    def route(self) -> None:
        while self.queue and self.running:
            replica = min(self.running, key=self.ongoing.__getitem__)
            if self.ongoing[replica] >= self.model.slots:
                return
            request = self.queue.popleft()
            self.waits.append(self.now - request.arrival)
            self.ongoing[replica] += 1
            self.served[replica] += 1
            self.at(self.now + request.duration, partial(self.finish, replica))

    def finish(self, replica: int) -> None:
        self.ongoing[replica] -= 1
        self.finished += 1
        self.route()

    def sample(self) -> None:
        counts: dict[Hashable, int] = {QUEUE: len(self.queue)}
        counts.update(self.ongoing.items())
        self.metrics.sample(self.now, counts)

    def push(self) -> None:
        self.metrics.push(self.now)
        for replica, stats in self.running.items():
            stats[REQUESTS] = self.served[replica]

    def tick(self) -> None:
        total = self.metrics.total(self.running).at(self.now)
        queued = self.metrics.queued.at(self.now)
        target = self.controller.decide(self.now, self.running, total, queued)
        while len(self.starting) + len(self.running) < target:
            self.starts += 1
            start_s = self.model.ray_start_s + self.model.start_s
            self.at(self.now + start_s, partial(self.ready, self.launch()))
        while len(self.starting) + len(self.running) > target:
            self.stop_newest()
        if self.finished < self.arrived or self.starting:
            self.busy_at = self.active_at = self.now
        elif target > self.config.min_replicas:
            self.busy_at = self.now

    def launch(self) -> int:
        self.starting.append(next(self.ids))
        self.bill(+1)
        return self.starting[-1]

    def ready(self, replica: int) -> None:
        if replica in self.starting:
            self.starting.remove(replica)
            self.running[replica] = {START_SECONDS: self.model.start_s}
            self.ongoing[replica] = self.served[replica] = 0
            self.metrics.replicas_changed()
            self.route()

    def stop_newest(self) -> None:
        if self.starting:
            self.starting.pop()
            self.bill(-1)
        else:
            replica, _ = self.running.popitem()
            self.metrics.replicas_changed()
            self.at(self.now + self.model.drain_poll_s, partial(self.drain, replica))

    def drain(self, replica: int) -> None:
        if self.ongoing[replica]:
            self.at(self.now + self.model.drain_poll_s, partial(self.drain, replica))
        else:
            del self.ongoing[replica], self.served[replica]
            self.bill(-1)

    def bill(self, change: int) -> None:
        """Add the GPU time used since the last change, and change the number of paid replicas."""
        since, count = self.paid[-1]
        self.gpu_seconds += count * (self.now - since)
        self.paid.append((self.now, count + change))
