"""Finds the generators of Abseil, from which Ray and gRPC draw identifiers.

They do not reseed after a fork, so imitating one would not renew them. We overwrite their state.

Each absl::BitGen, and each entry of the pool that seeds them, is 256 random bytes, a small number,
and a pointer to the round keys of the Randen cipher. Abseil salts every seed with entropy, so none
of them is meant to repeat.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence

from ray_ckpt.native.bulk import Needle, needle_for
from ray_ckpt.node import elf
from ray_ckpt.randomness.draws import Site
from ray_ckpt.randomness.dump import DumpedProcess, Found
from ray_ckpt.randomness.generator import Generator, Write

_FIRST_ROUND_KEY = struct.pack("<QQ", 0x13198A2E03707344, 0x243F6A8885A308D3)  # digits of pi
_STATE_SIZE = 256
_LARGEST_INDEX = 64
_FEWEST_BYTE_VALUES = 130  # 256 random bytes have 162 different values, give or take 5


def needles(process: DumpedProcess, sites: Sequence[Site]) -> dict[Needle, str]:
    """The pointer to the round keys of each library that has them, with that library's path."""
    paths = {site.path for site in sites if site.took_entropy}
    paths |= {area.path for area in process.areas if "libabsl_random" in area.path}
    pointers = {}
    for path in paths:
        offset = elf.offset_of(path, _FIRST_ROUND_KEY)
        for area in process.areas:
            if area.path == path and 0 <= offset - area.offset < area.end - area.start:
                address = area.start + offset - area.offset
                pointers[needle_for(struct.pack("<Q", address))] = path
    return pointers


def find(process: DumpedProcess, found: Found, keys: Mapping[Needle, str]) -> Iterator[Generator]:
    for needle, path in keys.items():
        for pointer in found[needle]:
            index, _, _, uses_aes = struct.unpack("<IIQB", process.read(pointer - 8, 17))
            start = (pointer - 8 - _STATE_SIZE) & ~15
            if index <= _LARGEST_INDEX and uses_aes <= 1 and _is_random(process, start):
                yield Generator(path, [Write(start, _STATE_SIZE)])


def _is_random(process: DumpedProcess, start: int) -> bool:
    """Whether the state looks random. A freed generator's may contain a pointer, size or text."""
    state = process.read(start, _STATE_SIZE)
    words = [state[at : at + 8] for at in range(0, _STATE_SIZE, 8)]
    has_pointer = any(int.from_bytes(word, "little") >> 47 == 0 for word in words)
    has_text = sum(word.isascii() and word.decode().isprintable() for word in words) > 1
    return len(set(state)) >= _FEWEST_BYTE_VALUES and not has_pointer and not has_text
