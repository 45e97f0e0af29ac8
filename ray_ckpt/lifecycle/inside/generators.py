"""Gives each copy its own random numbers: the global generators, and those made with no seed."""

import gc
import hashlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ray_ckpt.inputs.inside import entropy

Generator = tuple[Callable[[], Any], Callable[[Any], object], Callable[[int], object]]

_unseeded: list[Generator] = []
_saved: list[tuple[Callable[[Any], object], Any]] = []


def find_unseeded() -> list[str]:
    """Before a dump. Returns a description of each generator that copies may have in common."""
    _unseeded[:] = [(it.getstate, it.setstate, it.seed) for it in entropy.unseeded.values()]
    if not (numpy := sys.modules.get("numpy.random")):
        return []
    doubtful, default = [], numpy.mtrand._rand._bit_generator
    for bits in [it for it in gc.get_objects() if issubclass(type(it), numpy.BitGenerator)]:
        seed = getattr(bits._seed_seq, "entropy", None)
        if bits is default or not isinstance(seed, int) or seed not in entropy.drawn:
            continue
        if _follows_its_seed(bits):
            state = partial(getattr, bits, "state"), partial(setattr, bits, "state")
            _unseeded.append((*state, partial(_seed_numpy, bits)))
        elif place := entropy.drawn[seed]:
            doubtful.append(f"the NumPy {type(bits).__name__} generator made at {place}")
    return doubtful


def _follows_its_seed(bits: Any) -> bool:
    """Whether it is certain that the program has not set a state of its own since."""
    if not type(bits).__module__.startswith("numpy."):
        return False
    fresh, now = type(bits)(bits._seed_seq).state["state"], bits.state["state"]
    part = "inc" if "inc" in now else "key" if "key" in now else "state"  # what drawing keeps
    return _as_bytes(fresh[part]) == _as_bytes(now[part])


def _seed_numpy(bits: Any, seed: int) -> None:
    bits.__init__(seed)  # unlike a new state, this also reaches the generators that it spawns


def reseed(nonce: bytes) -> None:
    # Seeds follow from the old state, so ranks that were in step stay in step, and others apart.
    for get_state, _, seed in _generators():
        seed(int.from_bytes(hashlib.sha256(nonce + _as_bytes(get_state())).digest()[:7]))
    if (torch := sys.modules.get("torch")) and not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch.initial_seed())  # takes effect if CUDA starts later
    if tempfile := sys.modules.get("tempfile"):
        tempfile._name_sequence = None  # type: ignore[attr-defined]
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)


def save() -> None:
    """Before the canary, which may set a seed. A seed from `after_restore` must outlast it."""
    _saved[:] = [(set_state, get_state()) for get_state, set_state, _ in _generators()]


def restore() -> None:
    while _saved:
        set_state, state = _saved.pop()
        set_state(state)


def _generators() -> list[Generator]:
    found = list(_unseeded)
    if random := sys.modules.get("random"):
        found.append((random.getstate, random.setstate, random.seed))
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state, lambda n: numpy.seed(divmod(n, 1 << 32))))
    if torch := sys.modules.get("torch"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            found.append((generator.get_state, generator.set_state, generator.manual_seed))
    return found


def _as_bytes(state: Any) -> bytes:
    if isinstance(state, dict):
        state = tuple(state.values())
    if isinstance(state, tuple):
        return b"".join(map(_as_bytes, state)) if len(state) < 10 else repr(state).encode()
    return repr(state.tolist() if hasattr(state, "tolist") else state).encode()
