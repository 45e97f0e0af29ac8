"""Sends the user's logs and metrics to the shell, which records them as its own."""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections import deque
from typing import Any

from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.context import Replica
from ray_ckpt.serve.internals import ray_context, ray_patches
from ray_ckpt.serve.services import Services

_SIMPLE = (str, int, float, bool, type(None))
_HELD_AT_MOST = 10_000
_COUNTED_BY_THE_SHELL = "serve_handle_request_counter"


class Logs(logging.Handler):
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
    if type(value) in _SIMPLE:
        return value
    if depth and isinstance(value, dict):
        return {str(name): _simple(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_simple(item, depth - 1) for item in value]
    return str(value)


class Metrics:
    """What is recorded before the engine serves is held, so that every copy reports it."""

    def __init__(self, bridge: Bridge, replica: Replica) -> None:
        self._bridge, self._replica = bridge, replica
        self._held: deque[tuple[Any, ...]] | None = deque(maxlen=_HELD_AT_MOST)
        self._gauges: dict[Any, tuple[Any, ...]] = {}
        ray_patches.replace_metrics(self._make)

    def start_sending(self) -> None:
        held, self._held = self._held or (), None
        for spec, value, tags in [*self._gauges.values(), *held]:
            self._record(spec, value, tags)
        self._gauges.clear()

    def _make(self, *spec: Any) -> Any:
        spec = tuple(tuple(part) if isinstance(part, list) else part for part in spec)
        return types.SimpleNamespace(record=functools.partial(self._record, spec))

    def _record(self, spec: tuple[Any, ...], value: float, tags: dict[str, str]) -> None:
        if spec[1] == _COUNTED_BY_THE_SHELL:
            return
        if (held := self._held) is None:
            self._bridge.notify(Services.on_metric, spec, float(value), self._current(tags))
        elif spec[0] == "Gauge":
            self._gauges[spec, frozenset(tags.items())] = (spec, value, dict(tags))
        else:
            held.append((spec, value, dict(tags)))

    def _current(self, tags: dict[str, str]) -> dict[str, str]:
        """A Serve metric names the replica that made it, which may be the captured one."""
        if tags.get("replica") not in self._replica.tags:
            return tags
        context = self._replica.context
        now = {"replica": context.replica_tag, "deployment": context.deployment}
        now["application"] = context.app_name
        return {name: now.get(name, value) for name, value in tags.items()}
