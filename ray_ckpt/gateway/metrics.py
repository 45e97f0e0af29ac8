"""The pool's status and the counts of requests, in Prometheus's format."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ray_ckpt.gateway.access_log import Record
from ray_ckpt.pool.state import State
from ray_ckpt.pool.status import Status

TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "ckpt_model_"
_LABELS = ["model", "replica"]
_GAUGES = {
    "gpu_bytes": "GPU memory that the model uses.",
    "host_bytes": "RAM of the model's processes, and of its saved GPU memory.",
    "running": "Requests in flight.",
    "queued": "Requests that wait for the model to wake.",
    "last_wake_seconds": "Time of the last wake or start.",
}
_COUNTERS = {
    "requests": "Requests that were admitted.",
    "wakes": "Wakes and starts.",
    "failures": "Crashes, lost changes, and wakes or starts that failed.",
}
_WAIT_BUCKETS = (0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)


def render(rows: list[Status]) -> bytes:
    return generate_latest(_Rows(rows))


class _Rows(Collector):
    def __init__(self, rows: list[Status]) -> None:
        self._rows = [([row.name, row.replica or ""], row) for row in rows]

    def collect(self) -> Iterator[Metric]:
        help = "1 for the state that the model is in."
        states = GaugeMetricFamily(f"{_PREFIX}state", help, labels=[*_LABELS, "state"])
        for labels, row in self._rows:
            for state in get_args(State):
                states.add_metric([*labels, state], row.state == state)
        yield states
        for field, help in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if field in _GAUGES else CounterMetricFamily
            family = kind(_PREFIX + field, help, labels=_LABELS)
            for labels, row in self._rows:
                if (value := getattr(row, field)) is not None:
                    family.add_metric(labels, value)
            yield family


class RequestCounts:
    """The sums of what the access log has, by API key and by model."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        labels = ["key", "model"]
        self._requests = Counter(
            "ckpt_gateway_requests",
            "Requests that have ended.",
            [*labels, "status"],
            registry=registry,
        )
        self._tokens = Counter(
            "ckpt_gateway_tokens",
            "Tokens, as the servers report them.",
            [*labels, "kind"],
            registry=registry,
        )
        self._wakes = Counter(
            "ckpt_gateway_wake_seconds",
            "The part of the waits in which the model started or woke.",
            labels,
            registry=registry,
        )
        self._waits = Histogram(
            "ckpt_gateway_wait_seconds",
            "How long requests waited for their model.",
            labels,
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )

    def add(self, record: Record) -> None:
        labels = (record.key or "", record.model or "")
        self._requests.labels(*labels, record.status).inc()
        if record.wait_seconds is not None:
            self._waits.labels(*labels).observe(record.wait_seconds)
        if record.wake_seconds:
            self._wakes.labels(*labels).inc(record.wake_seconds)
        for kind, count in (("input", record.input_tokens), ("output", record.output_tokens)):
            if count is not None:
                self._tokens.labels(*labels, kind).inc(count)

    def render(self, only_key: str | None) -> bytes:
        return generate_latest(_OfKey(self._registry, only_key))


class _OfKey(Collector):
    """The samples of one API key, or of all if that is None."""

    def __init__(self, registry: CollectorRegistry, only_key: str | None) -> None:
        self._registry = registry
        self._only_key = only_key

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [
                sample
                for sample in family.samples
                if self._only_key in (None, sample.labels["key"])
                and not sample.name.endswith("_created")
            ]
            yield family
