"""Records the entropy that a Python process takes, and the seeds that its generators are given.

At capture, lifecycle/seeds.py uses these records to tell which generators a cold start would have
seeded differently.
"""

from __future__ import annotations

import gc
import os
import random
import time
import weakref
from collections import deque

from ray_ckpt.inputs.inside import after_import, callers, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_KEPT = 8192  # the most records of one kind
_LONGEST_DRAW = 64
_NUMPY_SEED_SIZE = 16
_MARK = int.from_bytes(b"entropy") << 256  # set in each seed that we choose, above its 256 bits

started = time.time()
draws: deque[bytes] = deque(maxlen=_KEPT)  # the bytes that the process took from the system
integers: deque[int] = deque(maxlen=_KEPT)  # what randrange returned from unseeded generators
numpy_draws: list[int] = []  # the entropy that may have seeded a NumPy generator
torch_draws: list[int] = []  # the seeds that PyTorch took from the system

# The seeds that were written out in the code that passed them on, as in `Random(7)`.
literal_seeds: set[int | float | str | bytes] = set()
# The seeds that these libraries were given, including those of generators that no longer exist.
legacy_numpy_seeds: deque[Any] = deque(maxlen=_KEPT)
torch_seeds: deque[int] = deque(maxlen=_KEPT)
global_numpy_seeds: list[Any] = []  # the SeedSequence with which the global generator began
# The garbage collector cannot find a PyTorch generator that only a local variable refers to.
torch_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Each random.Random by its id, with its seed. For a state from elsewhere, that is the state's hash.
python_generators: dict[int, tuple[weakref.ref[random.Random], Any]] = {}
_seeds_of_states: dict[int, Any] = {}  # by the hash of each state that getstate returned

_urandom = os.urandom


def watch() -> None:
    log.replace(os, "urandom", _Noted(os.urandom, _note_draw))
    log.replace(random, "_urandom", _Noted(_urandom, _note_system_random))
    _watch_random()
    after_import.call_while_recording("numpy.random.bit_generator", _watch_seed_sequences)
    after_import.call_while_recording("numpy.random._mt19937", _watch_legacy_numpy)
    after_import.call_while_recording("numpy.random.mtrand", _note_global_numpy)
    after_import.call_while_recording("torch._C", _watch_torch)


def is_ours(seed: object) -> bool:
    """Whether we chose this seed, for a random.Random that was given none."""
    return type(seed) is int and seed >> 256 << 256 == _MARK


def forget() -> None:
    """Drop the records, which contain secrets that the program may have discarded."""
    for drawn in (draws, integers, numpy_draws, torch_draws):
        drawn.clear()
    for given in (literal_seeds, legacy_numpy_seeds, torch_seeds):
        given.clear()
    python_generators.clear()
    _seeds_of_states.clear()


class _Noted(log.Watched):
    """A function that tells `note` each of its results."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if log.folder:
            self._note(result)
        return result


def _note_draw(data: bytes) -> None:
    if len(data) <= _LONGEST_DRAW:
        draws.append(data)


def _note_if_literal(seed: Any) -> None:
    if type(seed) not in (int, float, str, bytes) or is_ours(seed):
        return
    for frame in callers.frames():
        path = frame.f_code.co_filename
        if callers.is_standard(path) or callers.is_ours(path):
            continue
        if any(type(it) is type(seed) and it == seed for it in frame.f_code.co_consts):
            literal_seeds.add(seed)
            return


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
        if a is None:  # we choose the seed, so that we can recognise it later
            a = _MARK | int.from_bytes(_urandom(32))
        seed(self, a, version)
        _note_if_literal(a)
        _set_seed(self, a)

    def watched_getstate(self: random.Random) -> Any:
        state = getstate(self)
        _seeds_of_states[abs(hash(state[1]))] = _seed_of(self)
        if len(_seeds_of_states) > 2 * _KEPT:
            for oldest in list(_seeds_of_states)[:_KEPT]:
                _seeds_of_states.pop(oldest, None)
        return state

    def watched_setstate(self: random.Random, state: Any) -> None:
        setstate(self, state)
        digest = abs(hash(state[1]))
        _set_seed(self, _seeds_of_states.get(digest, digest))

    def watched_randrange(self: random.Random, *args: Any, **kwargs: Any) -> int:
        result = randrange(self, *args, **kwargs)
        if is_ours(_seed_of(self)):
            integers.append(result)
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


def _watch_seed_sequences(module: Any) -> None:
    """A new SeedSequence passes its seed to this private function."""
    if convert := getattr(module, "_coerce_to_uint32_array", None):
        log.replace(module, convert.__name__, log.Watched(convert, _note_if_literal))


def _watch_legacy_numpy(module: Any) -> None:
    """RandomState and numpy.random.seed keep no seed, but pass each one to operator.index."""
    import operator
    from types import SimpleNamespace

    def index(seed: Any) -> int:
        _note_if_literal(seed)
        legacy_numpy_seeds.append(seed.copy() if hasattr(seed, "copy") else seed)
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
        _note_if_literal(seed)
        torch_seeds.append(seed if type(seed) is int and seed >= 0 else self.initial_seed())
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
