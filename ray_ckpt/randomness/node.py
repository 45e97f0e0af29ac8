"""Renews the random state of Node.js, with the help of the script node_random.cjs.

Node loads that script into each thread, where it keeps a marked block of memory. Each copy gets new
bytes in that block. They seed Math.random(), and make the script empty Node's caches of entropy.
"""

import os
import shutil
import struct
from collections.abc import Iterator

from ray_ckpt.native.bulk import Needle, needle_for
from ray_ckpt.randomness.dump import DumpedProcess, Found
from ray_ckpt.randomness.generator import Generator, Write

_SCRIPT = os.path.join(os.path.dirname(__file__), "node_random.cjs")

# A block is the marker, the state, and a table with a needle for each "pool": a buffer of random
# bytes from which the packages nanoid and uuid cut their identifiers.
_MARKER = b"ray-ckpt node.js"
_STATE_SIZE = 24
_POOL = struct.Struct("<III")
_POOLS = 16
NEEDLE = needle_for(_MARKER)


def install(run_folder: str) -> None:
    """Put the script where native/entropy/node.c looks for it."""
    shutil.copy(_SCRIPT, run_folder)


def find(process: DumpedProcess, found: Found) -> Iterator[Generator]:
    pools: set[Needle] = set()
    for block in found[NEEDLE]:
        state = block + len(_MARKER)
        yield Generator("", [Write(state, _STATE_SIZE)])
        table = process.read(state + _STATE_SIZE, _POOLS * _POOL.size)
        pools.update(needle for needle in _POOL.iter_unpack(table) if needle[1])
    if pools:
        for (_, size, _), addresses in process.find(pools).items():
            yield Generator("", [Write(address, size) for address in addresses])
