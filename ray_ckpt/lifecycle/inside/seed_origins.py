"""Works out, before a dump, which generators of a Python process were seeded from entropy."""

import gc
import io
import random
import struct
import sys
from collections.abc import Iterator
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ray_ckpt.inputs.inside import entropy
from ray_ckpt.lifecycle.inside.derivations import SMALLEST, RandomBits, numbers_in

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.inside.numpy_generators import NumpyGenerators

_REPLAYED = 1 << 16  # outputs of a generator, in which we look for its present state
_KEPT = 256  # of those that it has used, the first and the last so many
_GUESSED = 8  # outputs that a generator is taken to have used, if its state is not among them
_MOST_STREAMS = 64  # of each kind
_LARGEST_SHARED_INT = 256  # CPython has one object for each int up to this
_TORCH_STATE = struct.Struct("<QiiQ624Q")  # the seed, the outputs left, two more, and the words


class Origins:
    """`random_numbers` has the seeds that are known to come from entropy, and only grows."""

    def __init__(self) -> None:
        objects = _tracked_objects()
        self.numpy: NumpyGenerators | None = None
        if "numpy.random" in sys.modules:
            from ray_ckpt.lifecycle.inside import numpy_generators

            self.numpy = numpy_generators.NumpyGenerators(objects)
        self.torch = _torch_generators(objects)
        self.entropy_readers = list(filter(_reads_entropy, objects))
        alive = [(ref(), seed) for ref, seed in entropy.python_generators.copy().values()]
        self.python = [(generator, seed) for generator, seed in alive if generator is not None]
        self.random_numbers = {*entropy.torch_draws, *entropy.numpy_draws}
        # Our own replays must not count as the program's seeds.
        self._python_seeds = list(entropy.python_seeds)
        self._torch_seeds = list(entropy.torch_seeds)
        self._draws = entropy.draws()

    @cached_property
    def seeds(self) -> list[Any]:
        return [
            *self._python_seeds,
            *(seed for _, seed in self.python),
            *self._torch_seeds,
            *(generator.initial_seed() for generator in self.torch),
            *(self.numpy.seeds() if self.numpy else ()),
        ]

    def is_random(self, seed: Any) -> bool:
        return any(it in self.random_numbers or entropy.is_ours(it) for it in numbers_in(seed))

    def explain(self, numbers: set[int]) -> None:
        """Add those of `numbers` that this process has made from what is known to be random."""
        # The very object that randrange returned is proof even for a short seed.
        given = {id(seed) for seed in self.seeds}
        results = [it for it in list(entropy.integers) if it[0] > _LARGEST_SHARED_INT]
        made = [it for it in results if id(it[0]) in given] + list(entropy.states.items())
        self.random_numbers.update(filter(entropy.is_ours, numbers))
        self.random_numbers.update(number for number, seed in made if self.is_random(seed))
        if doubtful := [it for it in numbers - self.random_numbers if it >= SMALLEST]:
            bits = RandomBits(self._draws, list(filter(None, self._streams())), entropy.started)
            self.random_numbers.update(filter(bits.explain, doubtful))

    def _streams(self) -> Iterator[list[int]]:
        """The outputs that each random generator has given, also one that is gone or reseeded."""
        in_use = {id(seed): generator for generator, seed in self.python}
        seeds = [seed for _, seed in self.python] + self._python_seeds[::-1]
        distinct = list(filter(self.is_random, {id(seed): seed for seed in seeds}.values()))
        for seed in distinct[:_MOST_STREAMS]:
            generator = in_use.get(id(seed))
            yield _used(_outputs(_seeded(seed), _REPLAYED), generator and _outputs(generator, 2))

        on_cpu = {it.initial_seed(): it for it in self.torch if it.device.type == "cpu"}
        for seed in list(filter(self.is_random, dict.fromkeys(self._torch_seeds)))[:_MOST_STREAMS]:
            now = _outputs(_like_torch(on_cpu[seed]), 2) if seed in on_cpu else None
            yield _used(_outputs(_seeded_like_torch(seed), _REPLAYED), now)

        if self.numpy:
            from ray_ckpt.lifecycle.inside.numpy_generators import outputs

            for first, bits in self.numpy.origins(self.is_random, _MOST_STREAMS):
                count = _REPLAYED if bits else _GUESSED
                yield _used(outputs(first, count), bits and outputs(bits, 2))
            for sequence in self.numpy.random_sequences(self.is_random)[:_MOST_STREAMS]:
                yield sequence.generate_state(_GUESSED).tolist()


def _used(outputs: list[int], upcoming: Any) -> list[int]:
    """Those of a generator's `outputs` that come before its `upcoming` ones."""
    if not upcoming:
        return outputs[:_GUESSED]
    count = outputs.index(upcoming[0]) if upcoming[0] in outputs else 8 * _GUESSED
    if count <= 2 * _KEPT:
        return outputs[:count]
    return outputs[:_KEPT] + outputs[count - _KEPT : count]


_Twister: Any = random.Random.__mro__[1]  # the type in C, whose methods are not watched


def _outputs(generator: Any, count: int) -> list[int]:
    twin = _Twister(0)
    twin.setstate(_Twister.getstate(generator))
    data = twin.getrandbits(32 * count).to_bytes(4 * count, "little")
    return list(struct.unpack(f"<{count}I", data))


def _seeded(seed: Any) -> Any:
    return _Twister(seed) if type(seed) is int else random.Random(seed)


def _seeded_like_torch(seed: int) -> Any:
    words = [seed & 0xFFFFFFFF]
    for index in range(1, 624):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + index) & 0xFFFFFFFF)
    twister = _Twister(0)
    twister.setstate((*words, 624))
    return twister


def _like_torch(generator: Any) -> Any:
    """A CPU generator of PyTorch is a Mersenne Twister too."""
    _, left, _, _, *words = _TORCH_STATE.unpack_from(bytes(generator.get_state().tolist()))
    twister = _Twister(0)
    twister.setstate((*words, 625 - left))
    return twister


def _reads_entropy(candidate: Any) -> bool:
    """Such a file object has read ahead."""
    if type(candidate) is not io.BufferedReader or type(candidate.raw) is not io.FileIO:
        return False
    return str(getattr(candidate.raw, "name", "")) in ("/dev/urandom", "/dev/random")


def _tracked_objects() -> list[Any]:
    """gc.get_objects leaves out what gc.freeze has frozen, and servers call that."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


def _torch_generators(objects: list[Any]) -> list[Any]:
    """The collector tracks neither a torch.Generator nor a dict or tuple that holds only such."""
    torch = sys.modules.get("torch")
    if not torch:
        return []
    found = {id(it): it for it in (torch.default_generator, *torch.cuda.default_generators)}
    kinds = {torch.Generator, *torch.Generator.__subclasses__()}
    wanted = set(map(id, {dict, tuple, *kinds}))
    # Never ask for a module's referents. Before Python 3.12.5, those of `_asyncio` include freed
    # objects, which are then freed twice, and a later `await` crashes (CPython issue 122695).
    holders = [_namespace(it) if issubclass(type(it), ModuleType) else it for it in objects]
    holders.append(list(entropy.torch_generators.values()))
    while holders:
        members = [it for it in gc.get_referents(*holders) if id(type(it)) in wanted]
        found.update((id(it), it) for it in members if type(it) in kinds)
        holders = [it for it in members if type(it) not in kinds and not gc.is_tracked(it)]
    return list(found.values())


def _namespace(module: ModuleType) -> object:
    """Unlike `vars`, this does not make a lazily imported module load itself."""
    return ModuleType.__getattribute__(module, "__dict__")
