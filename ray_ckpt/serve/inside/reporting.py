"""Sends the user's logs and metrics to the owner, which records them as the replica's own."""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections import deque
from typing import Any

from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.context import ReplicaView
from ray_ckpt.serve.internals import ray_context, ray_patches
from ray_ckpt.serve.services import Services

_SIMPLE = (str, int, float, bool, type(None))
_MAX_BUFFERED = 10_000
# The owner makes each handle call with a real handle, which counts it.
_COUNTED_BY_THE_OWNER = "serve_handle_request_counter"


class Logs(logging.Handler):
    """Installs itself as the only handler of Serve's logger."""

    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        logger = logging.getLogger("ray.serve")
        logger.handlers[:] = [self]
        logger.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            if not self._bridge.connected:
                print(text, file=sys.stderr)
                return
            done = {"msg": text, "args": None, "exc_info": None, "exc_text": None}
            fields = {**vars(record), **done, "stack_info": None}
            del fields["message"]
            self._bridge.notify(Services.on_log, _simple(fields), ray_context.request_state())
        except Exception:
            self.handleError(record)


def _simple(value: Any, depth: int = 8) -> Any:
    """Convert a value to built-in types, so that the owner can load it without any import."""
    if type(value) in _SIMPLE:
        return value
    if depth and isinstance(value, dict):
        return {str(name): _simple(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_simple(item, depth - 1) for item in value]
    return str(value)


class Metrics:
    """Buffers what is recorded before the engine serves, so that every copy reports it.

    Only the last value of a gauge is kept.
    """

    def __init__(self, bridge: Bridge, replica: ReplicaView | None) -> None:
        """`replica` is None in a plain actor."""
        self._bridge = bridge
        self._replica = replica
        self._buffered: deque[tuple[Any, ...]] | None = deque(maxlen=_MAX_BUFFERED)
        self._gauges: dict[Any, tuple[Any, ...]] = {}
        ray_patches.replace_metrics(self._make)

    def start_sending(self) -> None:
        buffered = self._buffered or ()
        self._buffered = None  # from now on, `_record` sends each value at once
        for spec, value, tags in [*self._gauges.values(), *buffered]:
            self._record(spec, value, tags)
        self._gauges.clear()

    def _make(self, *spec: Any) -> Any:
        """Make the native object of a metric. `spec` has its kind, its name and other arguments."""
        spec = tuple(tuple(part) if isinstance(part, list) else part for part in spec)
        return types.SimpleNamespace(record=functools.partial(self._record, spec))

    def _record(self, spec: tuple[Any, ...], value: float, tags: dict[str, str]) -> None:
        if spec[1] == _COUNTED_BY_THE_OWNER:
            return
        if (buffered := self._buffered) is None:
            self._bridge.notify(Services.on_metric, spec, float(value), self._current_tags(tags))
        elif spec[0] == "Gauge":
            self._gauges[spec, frozenset(tags.items())] = (spec, value, dict(tags))
        else:
            buffered.append((spec, value, dict(tags)))

    def _current_tags(self, tags: dict[str, str]) -> dict[str, str]:
        """Update a metric's tags. They name the replica that made it, which may be the original."""
        if not self._replica or tags.get("replica") not in self._replica.tags:
            return tags
        context = self._replica.context
        now = {"replica": context.replica_tag, "deployment": context.deployment}
        now["application"] = context.app_name
        return {name: now.get(name, value) for name, value in tags.items()}
