"""Finds the generators (DRBGs) of OpenSSL 1.1.1 and later, however the library was linked.

Before each output, a DRBG compares getpid() with the PID that it has stored, and reseeds if they
differ. Copies have the same PID as the original, so we erase the stored one. A DRBG is recognised
by its limits, which follow that field in `struct prov_drbg_st` and `struct rand_drbg_st`.
"""

import struct
from collections import Counter
from collections.abc import Collection, Iterator

from ray_ckpt.native.bulk import needle_for
from ray_ckpt.randomness.dump import DumpedProcess, Found
from ray_ckpt.randomness.generator import Generator, Write

_LARGEST_REQUEST = 1 << 16
_LONGEST_SEED = (1 << 31) - 1
# The largest request, and the least and the most entropy in a seed. The last three rows are for
# AES with no derivation function, which takes a seed of one size.
NEEDLES = [
    needle_for(struct.pack("<QQQ", _LARGEST_REQUEST, least, most))
    for least, most in [
        *((least, _LONGEST_SEED) for least in (16, 24, 32)),
        *((size, size) for size in (32, 40, 48)),
    ]
]
_STRENGTHS = (128, 192, 256)
_BEFORE = 48  # the PID and the strength are within this many bytes before the limits
_POINTERS = 256  # and the pointers to its functions within this many on either side


def find(process: DumpedProcess, found: Found, pids: Collection[int]) -> Iterator[Generator]:
    """A forked process may still store the PID of its parent, so `pids` has all of them."""
    for limits in (address for needle in NEEDLES for address in found[needle]):
        words = struct.unpack(f"<{_BEFORE // 4}I", process.read(limits - _BEFORE, _BEFORE))
        places = [index for index, word in enumerate(words) if word in pids]
        if not places or not any(word in _STRENGTHS for word in words[-2:]):
            continue
        erase = Write(limits - _BEFORE + 4 * places[-1], 4, bytes(4))
        around = memoryview(process.read(limits - _POINTERS, 2 * _POINTERS)).cast("Q")
        # A neighbour on the heap may point into another library, but hardly as often.
        owners = Counter(filter(None, map(process.path_at, around))).most_common(1)
        yield Generator(owners[0][0] if owners else "", [erase])
