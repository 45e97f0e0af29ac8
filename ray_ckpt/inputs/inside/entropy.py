"""Notes which random generators took their seeds from the system. A cold start's would differ."""

from __future__ import annotations

import random
import weakref

from ray_ckpt.inputs.inside import callers, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
drawn: dict[int, str] = {}  # numbers that may be NumPy's seeds, and where the user's code asked
_NUMPY_SEED_BYTES = 16


def watch() -> None:
    module: Any = random
    seed, setstate, urandom = random.Random.seed, random.Random.setstate, module._urandom

    def watched_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        unseeded.pop(id(self), None)
        if a is None:
            unseeded[id(self)] = self

    def watched_setstate(self: random.Random, state: Any) -> None:
        setstate(self, state)
        unseeded.pop(id(self), None)

    def watched_urandom(size: int) -> bytes:
        data: bytes = urandom(size)
        if size == _NUMPY_SEED_BYTES:
            own = next(filter(callers.is_own, callers.frames()), None)
            drawn[int.from_bytes(data)] = f"{own.f_code.co_filename}:{own.f_lineno}" if own else ""
        return data

    log.replace(random.Random, "seed", watched_seed)
    log.replace(random.Random, "setstate", watched_setstate)
    log.replace(random, "_urandom", watched_urandom)
