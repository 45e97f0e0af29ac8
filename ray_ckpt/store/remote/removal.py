"""Asks a store whether a cached snapshot has been removed, while its restore goes on."""

import threading
from collections.abc import Callable

from ray_ckpt.errors import StoreError
from ray_ckpt.threads import Group


class RemovalCheck:
    """Calls `is_stored` on a thread. That function must limit its own time, by raising StoreError.

    The checks of one lookup share `unreachable`, so that the lookup waits for a silent store only
    once.
    """

    def __init__(self, is_stored: Callable[[], bool], unreachable: threading.Event) -> None:
        self._removed = False
        self._thread = Group("ray-ckpt-removal-check")
        if not unreachable.is_set():
            self._thread.spawn(self._ask, is_stored, unreachable)

    def was_removed(self) -> bool:
        """Wait for the answer.

        If the store cannot be reached, the snapshot counts as not removed.
        """
        self._thread.join()
        return self._removed

    def _ask(self, is_stored: Callable[[], bool], unreachable: threading.Event) -> None:
        try:
            self._removed = not is_stored()
        except StoreError:
            unreachable.set()
