"""Finds the ChaCha generators of Rust's `rand` crate and of Go's runtime.

They do not reseed after a fork, so imitating one would not renew them.

Each has a key, a block counter and a buffer of output. A candidate counts only if its buffer is
what its key produces, so no other data is taken for a generator. It then gets a new key and buffer.
"""

import struct
from collections.abc import Collection, Iterator, Sequence

from ray_ckpt.native.bulk import needle_for
from ray_ckpt.randomness.draws import Site
from ray_ckpt.randomness.dump import DumpedProcess, Found
from ray_ckpt.randomness.generator import Generator, Write

KEY_SIZE = 32
_BUFFER_SIZE = 256
_CONSTANT = b"expand 32-byte k"
_MASK = 0xFFFFFFFF
_QUARTERS = [
    *((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)),
    *((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)),
]

_NEARBY = 384  # Rust orders fields as it likes, so the buffer is on either side of the key
# What surrounds the key of a generator that has produced nothing yet: ThreadRng's two counts of
# the bytes until it reseeds, or an empty buffer and the index of its end.
_UNUSED = (struct.pack("<QQ", 1 << 16, 1 << 16), bytes(_BUFFER_SIZE) + struct.pack("<Q", 64))

# Go's chacha8rand.State is a buffer, a key, an index, and these two: a length and a counter.
GO_NEEDLES = [needle_for(struct.pack("<II", *it)) for it in ((32, 0), (32, 4), (32, 8), (28, 12))]
_GO_THREAD_SIZE = 4096  # more than the runtime's `m`, which has a thread's id and its generator


def in_rust(process: DumpedProcess, found: Found, sites: Sequence[Site]) -> Iterator[Generator]:
    """Find each ThreadRng, and each StdRng or ChaChaRng that the system's entropy has seeded.

    These use their seed as their key, so we look wherever a draw of 32 bytes is still in memory.
    """
    for site in sites:
        for key in (at for it in site.samples if it[1] == KEY_SIZE for at in found[it]):
            if writes := _rust_writes(process, key):
                yield Generator(site.path, writes)


def _rust_writes(process: DumpedProcess, address: int) -> list[Write]:
    key, counter, stream = struct.unpack("<32sQQ", process.read(address, 48))
    around = process.read(address - _NEARBY, 2 * _NEARBY)
    new_key = Write(address, KEY_SIZE)
    if counter == 0 and stream == 0:
        is_generator = around[:_NEARBY].endswith(_CONSTANT) or any(it in around for it in _UNUSED)
        return [new_key] if is_generator else []
    for rounds in (12, 20, 8) if counter >= 4 else ():
        buffer = b"".join(_block(key, at, stream, rounds) for at in range(counter - 4, counter))
        # The first word has always been used, and rand 0.10 keeps its index there.
        if (offset := around.find(buffer[4:])) >= 0:
            return [new_key, Write(address - _NEARBY + offset, _BUFFER_SIZE - 4)]
    return []


def in_go(process: DumpedProcess, found: Found, threads: Collection[int]) -> Iterator[Generator]:
    """Find the generators of Go's math/rand: one for each thread, and one that seeds the others.

    A rand.ChaCha8 that the program has made has the same form, and must keep its seed.
    """
    for end in (address for needle in GO_NEEDLES for address in found[needle] if address % 8 == 4):
        start = end - 4 - KEY_SIZE - _BUFFER_SIZE
        state = process.read(start, _BUFFER_SIZE + KEY_SIZE + 17)
        buffer, key, index, length, counter, _, is_set_up = struct.unpack("<256s32s4IB", state)
        if index > length or buffer[64:68] == bytes(4):
            continue
        # Go interleaves the words of four blocks.
        if buffer[64:68] != _block(key, counter, 0, 8)[16:20]:
            continue
        before = process.read(start - _GO_THREAD_SIZE, _GO_THREAD_SIZE)
        seeds_the_others = is_set_up == 1 and before.endswith(bytes(KEY_SIZE))
        if seeds_the_others or any(word in threads for word in memoryview(before).cast("Q")):
            yield Generator("", [Write(start, _BUFFER_SIZE + KEY_SIZE)])


def _block(key: bytes, counter: int, stream: int, rounds: int) -> bytes:
    initial = struct.unpack("<16I", _CONSTANT + key + struct.pack("<QQ", counter, stream))
    words = list(initial)
    for a, b, c, d in _QUARTERS * (rounds // 2):
        steps = ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7))
        for total, addend, mixed, bits in steps:
            words[total] = (words[total] + words[addend]) & _MASK
            value = words[mixed] ^ words[total]
            words[mixed] = (value << bits | value >> (32 - bits)) & _MASK
    return struct.pack(
        "<16I", *((new + old) & _MASK for new, old in zip(words, initial, strict=True))
    )
