"""The pool's status in Prometheus's format."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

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
