"""Works out which of NumPy's generators go back to a seed from entropy.

A generator's SeedSequence is not proof: its state may have been copied from another generator, and
legacy seeding discards the sequence. So a generator counts only if its present state is one that
such a seed leads to.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy

from ray_ckpt.inputs.inside import entropy

IsRandom = Callable[[Any], bool]  # tells whether a seed came from entropy
_Origin = tuple[Any, bool]  # a bit generator just after its seeding, and whether the seed is random

_MOST_DRAWS = 4096  # this many recent draws are tried as seeds whose SeedSequence is gone
_BLOCK = 624  # RandomState.seed() may begin anywhere in the first block of outputs
_NEAR = 1 << 12  # this many outputs are replayed from every seed
_STEP = 1 << 20  # then the likely seeds take turns to replay this many more
_MOST_STEPS = 256  # about two seconds


class NumpyGenerators:
    """The NumPy generators and seed sequences among a process's objects."""

    def __init__(self, objects: Sequence[Any]) -> None:
        def instances(kind: type) -> list[Any]:
            return [it for it in objects if issubclass(type(it), kind)]

        self._bits = instances(numpy.random.BitGenerator)
        self._sequences = instances(numpy.random.SeedSequence)
        self.legacy = instances(numpy.random.RandomState)
        # Copy these records, because the generators that we make below would be added to them.
        self._legacy_seeds = list(entropy.legacy_numpy_seeds)
        self._draws = entropy.numpy_draws[-_MOST_DRAWS:]

    def seeds(self) -> list[Any]:
        keys = [it.state["state"]["key"] for it in self._bits if type(it) is numpy.random.Philox]
        sequences = [*self._sequences, *entropy.global_numpy_seeds]
        return [*(it.entropy for it in sequences), *self._legacy_seeds, *keys]

    def random_sequences(self, is_random: IsRandom) -> list[Any]:
        return [it for it in self._sequences if is_random(it.entropy)]

    def random_bit_generators(self, is_random: IsRandom) -> list[Any]:
        sequences = self.random_sequences(is_random)
        sequences += map(numpy.random.SeedSequence, self._draws)
        chosen = []
        for kind in {type(it) for it in self._bits}:
            group = [it for it in self._bits if type(it) is kind]
            if not _is_numpys(group[0]):
                chosen += [it for it in group if it._seed_seq in sequences]
            elif kind in (numpy.random.MT19937, numpy.random.SFC64):
                chosen += _by_replay(group, sequences, self._legacy_seeds, is_random)
            else:
                chosen += _by_stream(group, sequences, is_random)
        return chosen


def _is_numpys(bits: Any) -> bool:
    return type(bits).__module__.startswith("numpy.")


def _seeded_as_legacy(seed: Any) -> Any:
    bits: Any = numpy.random.MT19937(0)
    with suppress(TypeError, ValueError):  # NumPy refused this seed at the time too
        bits._legacy_seeding(seed)
        return bits
    return None


def _by_stream(group: list[Any], sequences: list[Any], is_random: IsRandom) -> list[Any]:
    """Choose the random ones among PCG64 or Philox generators.

    Their seed sets a part of the state, here called the stream, which drawing never changes.
    """

    def stream(bits: Any) -> Any:
        state = bits.state["state"]
        return state["inc"] if "inc" in state else tuple(state["key"].tolist())

    streams = {stream(type(group[0])(sequence)) for sequence in sequences}
    return [it for it in group if stream(it) in streams or is_random(stream(it))]


def _by_replay(
    group: list[Any], sequences: list[Any], legacy_seeds: list[Any], is_random: IsRandom
) -> list[Any]:
    """Choose the random ones among MT19937 or SFC64 generators.

    Drawing changes their whole state. So we replay each known seed, and look in its outputs for
    those that a generator is about to give.
    """
    kind = type(group[0])
    given = legacy_seeds if kind is numpy.random.MT19937 else []
    legacy = [(bits, is_random(seed)) for seed in given if (bits := _seeded_as_legacy(seed))]
    own = [it._seed_seq for it in group if isinstance(it._seed_seq, numpy.random.SeedSequence)]
    own += entropy.global_numpy_seeds
    likely = legacy + [(kind(it), is_random(it.entropy)) for it in own]

    unknown: dict[int, list[Any]] = {}  # the generators not met yet, by a pair of future outputs
    for bits in group:
        later = int(_pairs(copy.deepcopy(bits), _BLOCK + 1)[-1])
        unknown.setdefault(later, []).append(bits)
    chosen: list[Any] = []

    def replay(origin: _Origin, count: int) -> None:
        pairs = _pairs(origin[0], count)
        for pair in set(pairs[numpy.isin(pairs, numpy.array(list(unknown), "u8"))].tolist()):
            met = unknown.pop(pair)
            if origin[1]:
                chosen.extend(met)

    for origin in likely + [(kind(it), True) for it in sequences]:
        if unknown:
            replay(origin, _NEAR)
    # A constant seed is replayed too, since meeting its generator ends the search early.
    far = [it for it in likely if it[1]] + [it for it in likely if not it[1]][-4:]
    for step in range(_MOST_STEPS):
        if unknown and far:
            replay(far[step % len(far)], _STEP)
    return chosen


def _pairs(bits: Any, count: int) -> Any:
    """Advance by `count` outputs, and return each of them combined with the one after it."""
    first = bits.random_raw(count)
    state = bits.state
    second = numpy.append(first[1:], bits.random_raw(1))
    bits.state = state
    return first << numpy.uint64(32) ^ second
