"""Reports the server's Prometheus metrics to Ray, under the names that Ray's classes give them."""

import logging
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from ray.util import metrics

from ray_ckpt.errors import CheckpointError

log = logging.getLogger("ray_ckpt")
_PERIOD_SECONDS = 5  # Ray exports every 10 s, and forgets a gauge that was not set since

Labels = tuple[tuple[str, str], ...]


class MetricsRelay:
    def __init__(self, read: Callable[[], str], prefix: str, tags: dict[str, str]) -> None:
        """Relays the metrics of `read` whose names start with `prefix`, and adds `tags` to them."""
        self._read = read
        self._prefix = prefix
        self._tags = tags
        self._skipped = ""
        self._instruments: dict[str, Any] = {}
        self._totals: dict[tuple[str, Labels], float] = defaultdict(float)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self, skip_so_far: bool) -> None:
        """With `skip_so_far`, what the server has counted until now is not reported."""
        if skip_so_far:
            with suppress(CheckpointError, ConnectionError):  # the first report will log it
                self._skipped = self._read()
        self._thread.start()

    def stop(self) -> None:
        """Return after one last report."""
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        has_warned = False
        is_last = False
        while not is_last:
            is_last = self._stopping.wait(_PERIOD_SECONDS)
            try:
                self._report()
            except Exception as error:
                if not has_warned:
                    log.warning("Cannot pass the server's metrics on to Ray: %r", error)
                has_warned = True

    def _report(self) -> None:
        for family in text_string_to_metric_families(self._skipped):
            for sample in family.samples:
                self._increase(sample)
        self._skipped = ""
        for family in text_string_to_metric_families(self._read()):
            if not family.name.startswith(self._prefix) or family.name.endswith("_created"):
                continue
            series: dict[Labels, list[Any]] = defaultdict(list)
            for sample in family.samples:
                labels = tuple(item for item in sample.labels.items() if item[0] != "le")
                series[labels].append(sample)
            for labels, samples in series.items():
                self._report_series(family, {**self._tags, **dict(labels)}, samples)

    def _report_series(self, family: Any, tags: dict[str, str], samples: list[Any]) -> None:
        if family.type == "gauge":
            self._instrument(metrics.Gauge, family, tags).set(samples[0].value, tags)
        elif family.type == "counter" and (added := self._increase(samples[0])) > 0:
            self._instrument(metrics.Counter, family, tags).inc(added, tags)
        elif family.type == "histogram":
            buckets = [sample for sample in samples if sample.name.endswith("_bucket")]
            buckets.sort(key=lambda sample: float(sample.labels["le"]))
            bounds = [float(sample.labels["le"]) for sample in buckets]
            counts = [round(self._increase(sample)) for sample in buckets]
            total = sum(self._increase(it) for it in samples if it.name.endswith("_sum"))
            for value in observations(bounds, counts, total):
                allowed = [bound for bound in bounds if 0 < bound < math.inf]  # by Ray
                histogram = self._instrument(metrics.Histogram, family, tags, boundaries=allowed)
                histogram.observe(value, tags)

    def _increase(self, sample: Any) -> float:
        key = (sample.name, tuple(sorted(sample.labels.items())))
        before = self._totals[key]
        self._totals[key] = sample.value
        return float(sample.value - before)

    def _instrument(self, kind: Any, family: Any, tags: dict[str, str], **more: Any) -> Any:
        if family.name not in self._instruments:
            name = re.sub(r"\W", "_", family.name)
            description = family.documentation.encode("ascii", "ignore").decode()
            self._instruments[family.name] = kind(name, description, tag_keys=tuple(tags), **more)
        return self._instruments[family.name]


def observations(bounds: Sequence[float], counts: Sequence[int], total: float) -> Iterator[float]:
    """Yield values that fall into the same buckets as the original ones, and have the same sum.

    Ray's histograms take only single values. `counts[i]` is how many were at most `bounds[i]`, and
    the last bound is infinite.
    """
    sizes = [count - below for count, below in zip(counts, [0, *counts], strict=False)]
    lows = [min(0, bounds[0]), *(math.nextafter(bound, math.inf) for bound in bounds[:-1])]
    spare = max(total - sum(size * low for size, low in zip(sizes, lows, strict=True)), 0)
    for size, low, high in zip(sizes, lows, bounds, strict=True):
        if size > 0:
            value = min(low + spare / size, high)
            spare = max(spare - (value - low) * size, 0)
            yield from [value] * size
