"""Notes the entropy that a Python process takes, and the seeds that its generators are given.

At capture, lifecycle/inside/generators.py compares the two, to tell which generators a cold start
would have seeded differently.
"""

from __future__ import annotations

import _frozen_importlib_external as _external
import gc
import hashlib
import os
import random
import time
import weakref
from collections import deque

from ray_ckpt.inputs.inside import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_KEPT = 8192  # the most notes of one kind
_LONGEST_DRAW = 256
_NUMPY_SEED_SIZE = 16
_TELLING = 4  # so many bytes of a draw are not found in other data by chance
_MARK = int.from_bytes(b"entropy") << 256  # above the bits of each seed that we choose

started = time.time()
_first_draws: list[bytes] = []
_latest_draws: deque[bytes] = deque(maxlen=_KEPT)
_draws_before_seeds: deque[bytes] = deque(maxlen=_KEPT)
numpy_draws: list[int] = []  # what may have seeded a NumPy generator

# The seeds that each library was given, including those of generators that no longer exist.
python_seeds: deque[Any] = deque(maxlen=_KEPT)
legacy_numpy_seeds: deque[Any] = deque(maxlen=_KEPT)
torch_seeds: deque[Any] = deque(maxlen=_KEPT)
global_numpy_seeds: list[Any] = []  # the SeedSequence with which the global generator began
torch_draws: list[int] = []  # the seeds that PyTorch took from the system
# Those that were seeded. The garbage collector cannot show one that only a local variable holds.
torch_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# Each random.Random by its id, with its seed. For a state from elsewhere, that is the state's hash.
python_generators: dict[int, tuple[weakref.ref[random.Random], Any]] = {}
# The seeds behind the results of randrange, and behind the hashes of states from getstate.
integers: deque[tuple[int, Any]] = deque(maxlen=_KEPT)
states: dict[int, Any] = {}

_urandom = os.urandom


def watch() -> None:
    log.replace(os, "urandom", _Noted(os.urandom, _note_draw))
    if hasattr(os, "getrandom"):
        log.replace(os, "getrandom", _Noted(os.getrandom, _note_draw))
    log.replace(random, "_urandom", _Noted(_urandom, _note_system_random))
    for name in ("md5", "sha1", "sha256", "sha512"):
        log.replace(hashlib, name, log.Watched(getattr(hashlib, name), _hash_watcher(name)))
    _watch_random()
    _watch_extensions()


def draws() -> list[bytes]:
    """What the process took from the system. Those most likely to have become seeds come first."""
    of_torch = [seed.to_bytes(8) for seed in torch_draws]
    noted = [*list(_draws_before_seeds), *list(_latest_draws)[::-1], *_first_draws]
    of_numpy = [seed.to_bytes(_NUMPY_SEED_SIZE) for seed in numpy_draws[-_KEPT:]]
    return list(dict.fromkeys(of_torch + noted + of_numpy))


def is_ours(seed: int) -> bool:
    """Whether we chose this seed, for a random.Random that was given none."""
    return seed >> 256 << 256 == _MARK


def forget() -> None:
    """Drop the notes, which hold secrets that the program may have discarded."""
    for drawn in (_first_draws, _latest_draws, _draws_before_seeds, numpy_draws, torch_draws):
        drawn.clear()
    for given in (python_seeds, legacy_numpy_seeds, torch_seeds, python_generators):
        given.clear()
    integers.clear()
    states.clear()


class _Noted(log.Watched):
    """A function that tells `note` each of its results."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if log.folder:
            self._note(result)
        return result


def _note_draw(data: bytes) -> None:
    _latest_draws.append(data[:_LONGEST_DRAW])
    if len(_first_draws) < _KEPT:
        _first_draws.append(data[:_LONGEST_DRAW])


def _hash_watcher(name: str) -> Callable[..., None]:
    """The digest of entropy is entropy, as in `sha256(str(uuid4()).encode())`."""

    def note(data: object = None, *_: object, **__: object) -> None:
        if type(data) is not bytes or len(data) > _LONGEST_DRAW:
            return
        count = min(len(_latest_draws), 16)
        latest = [_latest_draws[-at] for at in range(1, count + 1)]
        starts = [draw[:_TELLING] for draw in latest if len(draw) >= _TELLING]
        if any(start in data or start.hex().encode() in data for start in starts):
            _note_draw(hashlib.new(name, data).digest())

    return note


def _note_seed(seeds: deque[Any], seed: Any) -> None:
    seeds.append(seed)
    if _latest_draws:
        _draws_before_seeds.append(_latest_draws[-1])


def _note_system_random(data: bytes) -> None:
    if len(data) == _NUMPY_SEED_SIZE:
        numpy_draws.append(int.from_bytes(data))
    else:
        _note_draw(data)


def _watch_random() -> None:
    seed = random.Random.seed
    getstate = random.Random.getstate
    setstate = random.Random.setstate
    randrange = random.Random.randrange

    def watched_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:  # we choose the seed, so that its numbers can be drawn again at capture
            a = _MARK | int.from_bytes(_urandom(32))
        seed(self, a, version)
        _note_seed(python_seeds, a)
        _set_seed(self, a)

    def watched_getstate(self: random.Random) -> Any:
        state = getstate(self)
        states[abs(hash(state[1]))] = _seed_of(self)
        if len(states) > 2 * _KEPT:
            for oldest in list(states)[:_KEPT]:
                states.pop(oldest, None)
        return state

    def watched_setstate(self: random.Random, state: Any) -> None:
        setstate(self, state)
        digest = abs(hash(state[1]))
        _set_seed(self, states.get(digest, digest))

    def watched_randrange(self: random.Random, *args: Any, **kwargs: Any) -> int:
        result = randrange(self, *args, **kwargs)
        integers.append((result, _seed_of(self)))
        return result

    shared = vars(random)["_inst"]  # the module's functions are its methods
    for method in (watched_seed, watched_getstate, watched_setstate, watched_randrange):
        name = method.__name__ = method.__name__.removeprefix("watched_")  # pickle goes by it
        log.replace(random.Random, name, method)
        log.replace(random, name, getattr(shared, name))
    shared.seed()
    os.register_at_fork(after_in_child=lambda: shared.seed())


def _set_seed(generator: random.Random, seed: Any) -> None:
    key = id(generator)
    forget_it = python_generators.pop
    python_generators[key] = weakref.ref(generator, lambda _: forget_it(key, None)), seed


def _seed_of(generator: random.Random) -> Any:
    if isinstance(generator, random.SystemRandom):
        return _MARK
    return python_generators.get(id(generator), (None, None))[1]


def _watch_extensions() -> None:
    """NumPy and PyTorch are imported later, if at all."""
    load = _external.ExtensionFileLoader.exec_module
    watchers: dict[str, Callable[[Any], None]] = {
        "_ssl": _watch_ssl,
        "numpy.random._mt19937": _watch_legacy_numpy,
        "numpy.random.mtrand": _note_global_numpy,
        "torch._C": _watch_torch,
    }

    def exec_module(self: Any, module: Any) -> None:
        load(self, module)
        if watcher := watchers.pop(module.__name__, None):
            watcher(module)

    log.replace(_external.ExtensionFileLoader, "exec_module", exec_module)


def _watch_ssl(module: Any) -> None:
    log.replace(module, "RAND_bytes", _Noted(module.RAND_bytes, _note_draw))


def _watch_legacy_numpy(module: Any) -> None:
    """RandomState and numpy.random.seed keep no seed, but pass each one to operator.index."""
    import operator
    from types import SimpleNamespace

    def index(seed: Any) -> int:
        _note_seed(legacy_numpy_seeds, seed.copy() if hasattr(seed, "copy") else seed)
        return operator.index(seed)

    if hasattr(module, "operator"):
        log.replace(module, "operator", SimpleNamespace(**vars(operator) | {"index": index}))


def _note_global_numpy(module: Any) -> None:
    global_numpy_seeds.append(module._rand._bit_generator._seed_seq)


def _watch_torch(module: Any) -> None:
    seed = module.Generator.seed
    manual_seed = module.Generator.manual_seed

    def watched_seed(self: Any) -> Any:
        result = seed(self)
        torch_draws.append(result)
        torch_seeds.append(result)
        _note_torch_generator(self)
        return result

    def watched_manual_seed(self: Any, seed: Any) -> Any:
        result = manual_seed(self, seed)
        _note_seed(torch_seeds, seed if type(seed) is int and seed >= 0 else self.initial_seed())
        _note_torch_generator(self)
        return result

    def replace_once_documented(method: Any) -> None:
        """PyTorch adds a docstring to each method as it is imported, and fails on one of ours."""
        if method is seed:
            log.replace(_BuiltInType(module.Generator), "seed", watched_seed)
        elif method is manual_seed:
            log.replace(_BuiltInType(module.Generator), "manual_seed", watched_manual_seed)

    torch_draws.append(module.default_generator.initial_seed())
    torch_seeds.append(torch_draws[-1])
    log.replace(module, "_add_docstr", _Noted(module._add_docstr, replace_once_documented))


def _note_torch_generator(generator: Any) -> None:
    if type(generator).__weakrefoffset__:  # older versions of PyTorch allow no weak reference
        torch_generators[id(generator)] = generator


class _BuiltInType:
    """Sets the attributes of a type that is written in C, which Python itself refuses to do."""

    def __init__(self, kind: type) -> None:
        vars(self)["_kind"] = kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def __setattr__(self, name: str, value: Any) -> None:
        import ctypes

        (attributes,) = gc.get_referents(vars(self._kind))
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._kind))
