"""Serve's request counts as its controller sees them: sampled, sent late, and averaged."""

from collections import deque
from collections.abc import Collection, Hashable, Mapping

QUEUE = "queue"
SAMPLES_PER_LOOK_BACK = 5

Series = list[tuple[float, float]]


class Mean:
    """The time-weighted mean of a sum of series, with the last value extended to the query time.

    This matches Serve exactly. In particular, the window of several series starts at their
    first non-zero sample, so a burst after an idle period is not averaged down.
    """

    def __init__(self, sources: list[Series]) -> None:
        self._start = self._last_time = self._last = self._area = 0.0
        if len(sources) == 1:
            merged = sources[0]
        else:
            changes: dict[float, float] = {}
            for series in sources:
                previous = 0.0
                for time, value in series:
                    if value != previous:
                        changes[time] = changes.get(time, 0.0) + value - previous
                        previous = value
            merged = []
            total = 0.0
            for time in sorted(changes):
                total += changes[time]
                merged.append((time, total))
        if not merged:
            return
        aligned = max(series[0][0] for series in sources)
        self._start = max(aligned, merged[0][0]) if aligned <= merged[-1][0] else merged[0][0]
        self._last_time = self._start
        for time, value in merged:
            if time > self._last_time:
                self._area += self._last * (time - self._last_time)
                self._last_time = time
            self._last = value

    def at(self, now: float) -> float:
        extended = max(now - self._last_time, 1e-3)
        return (self._area + self._last * extended) / (self._last_time + extended - self._start)


class HandleMetrics:
    """One handle's counts of the requests in its queue and at each replica."""

    def __init__(self, look_back_s: float, interval_s: float) -> None:
        self.sample_every = min(look_back_s / SAMPLES_PER_LOOK_BACK, interval_s)
        self.push_every = interval_s
        self._look_back_s = look_back_s
        self._samples: dict[Hashable, deque[tuple[float, float]]] = {}
        self._report: dict[Hashable, Series] = {}
        self._total: Mean | None = None
        self.queued = Mean([])

    def sample(self, now: float, counts: Mapping[Hashable, int]) -> None:
        for key, count in counts.items():
            self._samples.setdefault(key, deque()).append((now, count))

    def push(self, now: float) -> None:
        for key, samples in list(self._samples.items()):
            while samples and samples[0][0] <= now - self._look_back_s:
                samples.popleft()
            if not samples:
                del self._samples[key]
        self._report = {key: list(samples) for key, samples in self._samples.items()}
        self.queued = Mean([self._report[QUEUE]] if QUEUE in self._report else [])
        self._total = None

    def replicas_changed(self) -> None:
        self._total = None

    def total(self, running: Collection[Hashable]) -> Mean:
        """Count the requests that are queued or at running replicas, but not at draining ones."""
        if self._total is None:
            report = self._report.items()
            self._total = Mean([series for key, series in report if key == QUEUE or key in running])
        return self._total
