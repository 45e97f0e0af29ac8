"""Tells whether a seed was computed from random bits that a process has seen.

A program passes a plain number to its generator, so only the value shows where it came from. We
try the usual ways to cut random bits to size: a mask, a shift, a remainder and a scale. Each try
could match a constant by chance, so a short seed is compared with few values, and a very short one
with none.
"""

import base64
import binascii
import itertools
import re
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

SMALLEST = 10_000  # a seed below this is never compared
_ODDS = 10**6  # against a chance match, for each way to cut the bits
_OFFSETS = range(-1, 64)  # as in `seed + rank`
_MOST_WORDS = 8192
_WINDOW = 5  # so many equal bytes in a row are no chance
_LIMITS = sorted(
    {
        *(2**bits for bits in range(20, 65)),
        *(2**bits - 1 for bits in (31, 32, 53, 61, 63, 64)),
        *(10**digits - less for digits in range(6, 19) for less in (0, 1)),
    }
)

Word = tuple[int, int]  # a random number, and how many bits it has


def numbers_in(seed: Any) -> list[int]:
    """A seed of any type, as the numbers that may show its origin."""
    if hasattr(seed, "tolist"):
        seed = seed.tolist()
    if isinstance(seed, int):
        return [abs(int(seed))]
    if isinstance(seed, float):
        return [int(abs(seed)), int(abs(seed) % 1 * 2**53)] if abs(seed) < 2**1000 else []
    if isinstance(seed, bytes | bytearray):
        return [int.from_bytes(seed[:64])]
    if isinstance(seed, str):
        return _numbers_in_text(seed[:256])
    if isinstance(seed, list | tuple):
        return [number for item in seed[:16] for number in numbers_in(item)]
    return []


def _numbers_in_text(text: str) -> list[int]:
    numbers = [int(digits) for digits in re.findall(r"[0-9]{5,}", text)]
    numbers += [int(digits, 16) for digits in re.findall(r"[0-9a-fA-F]{8,}", text)]
    with suppress(binascii.Error, ValueError):
        numbers.append(int.from_bytes(base64.urlsafe_b64decode(text + "==")))
    return numbers


class RandomBits:
    """What a process has drawn from the system, and from generators that were seeded from it."""

    def __init__(self, draws: Sequence[bytes], streams: Sequence[Sequence[int]], since: float):
        """Each stream has the 32-bit outputs of one generator. `since` is the process's start."""
        self._since = since
        packed = (struct.pack(f"<{len(stream)}I", *stream) for stream in streams)
        self._bytes = b"".join([*draws, *packed])
        self._bytes += self._bytes[::-1]
        # Short seeds are compared with the first words only, so every source gets its turn.
        drawn = (word for draw in draws for word in _words_of_draw(draw))
        generated = _in_turns(map(_words_of_stream, streams))
        self._words = list(itertools.islice(_in_turns([drawn, generated]), _MOST_WORDS))
        self._cuts: dict[tuple[int, int], set[int]] = {}

    def explain(self, number: int) -> bool:
        if number < SMALLEST:
            return False
        if self._is_the_time(number) or self._shares_bytes(number):
            return True
        # Python makes a long number from 32-bit words, and cuts only the highest one.
        if number >> 32 and number & 0xFFFFFFFF in self._cut_to(2**32, _ODDS):
            return True
        for limit in (it for it in _LIMITS if number <= it <= number << 14):
            if number in self._cut_to(limit, _ODDS):
                return True
            nearby = self._cut_to(limit, _ODDS * len(_OFFSETS))
            if any(number - offset in nearby for offset in _OFFSETS):
                return True
        return False

    def _is_the_time(self, number: int) -> bool:
        scales = (1, 10**3, 10**6, 10**7, 10**9)
        return any(int(self._since) * it <= number <= time.time() * it for it in scales)

    def _shares_bytes(self, number: int) -> bool:
        data = number.to_bytes((number.bit_length() + 7) // 8)
        return any(data[at : at + _WINDOW] in self._bytes for at in range(len(data) - _WINDOW + 1))

    def _cut_to(self, limit: int, odds: int) -> set[int]:
        """The numbers below `limit` that the program could have made, as many as the odds allow."""
        if (limit, odds) not in self._cuts:
            words = self._words[: limit // odds]
            remainders = {value % limit for value, _ in words}
            self._cuts[limit, odds] = remainders | {value * limit >> bits for value, bits in words}
        return self._cuts[limit, odds]


def _in_turns(sources: Iterable[Iterable[Word]]) -> Iterator[Word]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources)))


def _words_of_stream(stream: Sequence[int]) -> Iterator[Word]:
    for first, second in itertools.zip_longest(stream, stream[1:]):
        yield first, 32
        if second is not None:
            yield first << 32 | second, 64
            yield second << 32 | first, 64
            yield (first >> 5) << 26 | second >> 6, 53  # the Mersenne Twister's float


def _words_of_draw(draw: bytes) -> Iterable[Word]:
    number = int.from_bytes(draw[:64])
    bits = 8 * len(draw[:64])
    words = [(number, bits), (int.from_bytes(draw[:64], "little"), bits)]
    if len(draw) == 16:  # as a UUID of version 4
        words.append((number & ~(0xF << 76 | 3 << 62) | 4 << 76 | 2 << 62, bits))
    return words
