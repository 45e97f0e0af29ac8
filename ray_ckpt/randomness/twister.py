"""Finds the Mersenne Twisters of C++, std::mt19937 and std::mt19937_64, that entropy has seeded.

A twister computes its first state from its seed, and each further state from the one before, once
it has output all the words of that one. So we can take each 32-bit draw of entropy as a seed, work
out the states that follow from it, and search the memory for them.
"""

import itertools
import random
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ray_ckpt.native.bulk import Needle, needle_for
from ray_ckpt.randomness.draws import Site
from ray_ckpt.randomness.dump import DumpedProcess, Found
from ray_ckpt.randomness.generator import Generator, Write

_SEED_SIZE = 4
_MOST_SEEDS = 64  # of one call site
_MOST_STATES = 512  # of one call site and kind of twister. Each state gives hundreds of numbers
_NEEDLE_SIZE = 16


class Candidate(NamedTuple):
    """A state that a twister has at some time, if it was seeded with a certain draw."""

    draw: Needle
    state: bytes


def candidates(sites: Sequence[Site]) -> dict[Needle, Candidate]:
    """Return the states to search for, by the needle that finds the beginning of each."""
    wanted = {}
    for site in sites:
        draws = [draw for draw in site.samples[-_MOST_SEEDS:] if draw[1] == _SEED_SIZE]
        for draw, states in itertools.product(draws, (_states_32, _states_64)):
            for state in itertools.islice(states(draw[0]), _MOST_STATES // len(draws)):
                wanted[needle_for(state[:_NEEDLE_SIZE])] = Candidate(draw, state)
    return wanted


def find(
    process: DumpedProcess, found: Found, wanted: Mapping[Needle, Candidate]
) -> Iterator[tuple[Needle, Generator]]:
    """Yield each twister that is in the memory, with the draw that seeded it."""
    for needle, candidate in wanted.items():
        size = len(candidate.state)
        for address in found.get(needle, ()):
            if process.read(address, size) != candidate.state:
                continue
            if size == 312 * 8:
                writes = [Write(address, size)]
            else:  # libstdc++ keeps each 32-bit word in 64 bits, and the upper half must stay zero
                writes = [Write(word, 4) for word in range(address, address + size, 8)]
            yield candidate.draw, Generator("", writes)


def _states_32(seed: int) -> Iterator[bytes]:
    """Python's generator is the same algorithm, so it computes the later states for us."""
    twister = random.Random()
    twister.setstate((3, (*_seeded(seed, 32, 624, 1812433253), 624), None))
    while True:
        yield struct.pack("<624Q", *twister.getstate()[1][:624])
        twister.getrandbits(624 * 32)


def _states_64(seed: int) -> Iterator[bytes]:
    words = _seeded(seed, 64, 312, 6364136223846793005)
    while True:
        yield struct.pack("<312Q", *words)
        for at in range(312):
            joined = words[at] >> 31 << 31 | words[(at + 1) % 312] & 0x7FFFFFFF
            twist = 0xB5026F5AA96619E9 if joined & 1 else 0
            words[at] = words[(at + 156) % 312] ^ joined >> 1 ^ twist


def _seeded(seed: int, bits: int, count: int, multiplier: int) -> list[int]:
    words = [seed]
    for index in range(1, count):
        words.append((multiplier * (words[-1] ^ words[-1] >> (bits - 2)) + index) % (1 << bits))
    return words
