"""Tells whether the SecureRandom objects of a Java process need renewing.

The default on Linux, NativePRNG, mixes bytes from /dev/urandom into every output, and drops those
that it has read ahead after 100 ms. DRBG and SHA1PRNG are seeded once, through a class that the JVM
loads only for them, and we cannot renew those.
"""

from ray_ckpt.native.bulk import needle_for
from ray_ckpt.randomness.dump import Found

LIBRARY = "libjava"

_CLASS = b"sun/security/provider/SeedGenerator$URLSeedGenerator"
# The search finds only addresses that are multiples of four, and the name may begin at any address.
NEEDLES = [needle_for(_CLASS[skipped:]) for skipped in range(4)]


def has_seeded_generator(found: Found) -> bool:
    return any(found[needle] for needle in NEEDLES)
