"""Lets one of the actors that start together capture their snapshot, while the others wait.

The actor whose turn it is keeps changing a value in the cluster's key-value store, until its
snapshot is published. If the value stops changing, that actor has died, and another takes over.
"""

from __future__ import annotations

import hashlib
import logging
import os
import socket
import threading
import time
from pathlib import Path

import ray

from ray_ckpt.node import disk
from ray_ckpt.serve.internals import ray_actors
from ray_ckpt.store.location import Location

_POLL_SECONDS = 0.25
_BEAT_SECONDS = 1
_DEAD_SECONDS = 15  # without a change of the value
_LONGEST_WAIT_SECONDS = 1800

logger = logging.getLogger("ray_ckpt")


class CaptureTurn:
    def __init__(self, name: str) -> None:
        self._name = name
        self._has_waited = False
        self._ended = threading.Event()

    def wait_once(self, key: str, store: Location) -> bool:
        """Wait until this actor has the turn, or another has ended it. Later calls return False."""
        if self._has_waited:
            return False
        self._has_waited = True
        topic = _topic(key, store)
        if ray_actors.put_if_absent(topic, os.urandom(8)) or self._outlives_holder(topic):
            threading.Thread(target=self._hold, args=[topic], daemon=True).start()
        return True

    def end(self) -> None:
        self._ended.set()

    def _outlives_holder(self, topic: str) -> bool:
        """Wait for the actor that has the turn. Return True if it died, and the turn is ours."""
        logger.info("%s waits for another actor, which is capturing its snapshot.", self._name)
        began = changed = time.monotonic()
        last = None
        while (beat := ray_actors.get(topic)) and time.monotonic() - began < _LONGEST_WAIT_SECONDS:
            if beat != last:
                last = beat
                changed = time.monotonic()
            elif time.monotonic() - changed > _DEAD_SECONDS:
                if ray_actors.put_if_absent(f"{topic} after {beat.hex()}", b"taken"):
                    return True
                changed = time.monotonic()
            time.sleep(_POLL_SECONDS)
        return False

    def _hold(self, topic: str) -> None:
        ray_actors.put(topic, os.urandom(8))
        while not self._ended.wait(_BEAT_SECONDS):
            ray_actors.put(topic, os.urandom(8))
        ray_actors.delete(topic)


def _topic(key: str, store: Location) -> str:
    """Name the actors that can use each other's snapshot.

    Those with another runtime environment probably cannot. They may also be ranks that wait for
    each other in `__init__`, and then none may be kept from starting.
    """
    environment = ray.get_runtime_context().get_runtime_env_string()  # type: ignore[no-untyped-call]
    host = "" if _is_shared(store) else socket.gethostname()
    digest = hashlib.sha256(repr((key, store.url, host, environment)).encode()).hexdigest()
    return f"capture {digest}"


def _is_shared(store: Location) -> bool:
    """Whether other machines see the same snapshots in this store."""
    if not store.is_local:
        return True
    folder = Path(store.url)
    return disk.is_remote(str(next(it for it in (folder, *folder.parents) if os.path.exists(it))))
