"""Finds the generators of a Python process, and what is known about the origin of their seeds."""

import gc
import hashlib
import io
import sys
import time
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ray_ckpt.inputs.inside import entropy

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.inside.numpy_generators import NumpyGenerators

_LARGEST_SHARED_INT = 256  # CPython has one object for each int up to this
_SMALLEST_UNIQUE = 1 << 24  # a constant seed this large is unlikely to equal a draw by chance


def number_of(seed: Any) -> int:
    """Return the number that stands for a seed of any type, in every process and in every run."""
    if hasattr(seed, "tolist"):
        seed = seed.tolist()
    if isinstance(seed, int):
        return abs(int(seed))
    if isinstance(seed, bytes | bytearray):
        return int.from_bytes(seed)
    if isinstance(seed, list | tuple):
        seed = [number_of(item) for item in seed]
    return int.from_bytes(hashlib.sha256(ascii(seed).encode()).digest())


class Origins:
    """The generators that exist in this process now."""

    def __init__(self) -> None:
        objects = tracked_objects()
        self.numpy: NumpyGenerators | None = None
        if "numpy.random" in sys.modules:
            from ray_ckpt.lifecycle.inside import numpy_generators

            self.numpy = numpy_generators.NumpyGenerators(objects)
        self.torch = _torch_generators(objects)
        self.entropy_readers = list(filter(_reads_entropy, objects))
        alive = [(ref(), seed) for ref, seed in entropy.python_generators.copy().values()]
        self.python = [(generator, seed) for generator, seed in alive if generator is not None]

        # Leave out PyTorch generators that were never seeded. They have its fixed default seed.
        torch_seeds = {it.initial_seed() for it in self.torch}.intersection(entropy.torch_seeds)
        numpy_seeds = self.numpy.seeds() if self.numpy else []
        self.seeds = [*(seed for _, seed in self.python), *torch_seeds, *numpy_seeds]

    def drawn_among(self, seeds: set[int]) -> set[int]:
        """Return the seeds that this process took, unchanged, from entropy or from the clock."""
        drawn = {*entropy.torch_draws, *entropy.numpy_draws}
        drawn.update(range(int(entropy.started), int(time.time()) + 1))
        for data in list(entropy.draws):
            drawn.add(int.from_bytes(data, "little"))
            drawn.update(int.from_bytes(data) >> bits for bits in range(8))  # as secrets.randbits
        integers = list(entropy.integers)
        drawn.update(integers)
        certain = {seed for seed in seeds & drawn if seed >= _SMALLEST_UNIQUE}
        certain.update(filter(entropy.is_ours, seeds))
        # Even a small seed is certain if it is the very object that randrange returned.
        given = set(map(id, self.seeds))
        certain.update(it for it in integers if it > _LARGEST_SHARED_INT and id(it) in given)
        return certain


def _reads_entropy(candidate: Any) -> bool:
    """Whether it is a buffered reader of /dev/urandom, whose buffer every copy would repeat."""
    if type(candidate) is not io.BufferedReader or type(candidate.raw) is not io.FileIO:
        return False
    return str(getattr(candidate.raw, "name", "")) in ("/dev/urandom", "/dev/random")


def tracked_objects() -> list[Any]:
    """Like gc.get_objects, but with the objects that a server has hidden with gc.freeze."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


def _torch_generators(objects: list[Any]) -> list[Any]:
    """Find the torch.Generators among the things that `objects` refer to.

    The garbage collector does not list them, nor a dict or a tuple that contains nothing else.
    """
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
