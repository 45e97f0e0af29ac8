"""The share of their size that packed weights take. It runs the GPU kernel's own code on the CPU.

With no file it packs weights drawn from N(0, 0.02) in each format.
"""

import argparse
import ctypes as C
import subprocess
import tempfile
from pathlib import Path

from benchmarks.shared import PROJECT, Results
from ray_ckpt.snapshot.chunks import CHUNK
from tests.support.weights import normal

_SOURCE = """#include "packing.h"
#define LANES for (unsigned lane = 0; lane < RC_LANES; lane++)
unsigned pack(const rc_quad *chunk, uint32_t *out) {
  rc_plan plan;
  unsigned size = 0;
  LANES rc_pack_sample(&plan, chunk, lane);
  LANES rc_pack_count(&plan, chunk, lane);
  LANES size = rc_pack_write(&plan, chunk, out, lane);
  return size;
}"""


def share(library: C.CDLL, data: bytes) -> float:
    chunk, out = C.create_string_buffer(CHUNK), C.create_string_buffer(CHUNK)
    sizes = []
    for at in range(0, len(data), CHUNK):
        chunk.raw = data[at : at + CHUNK].ljust(CHUNK, b"\0")
        sizes.append(int(library.pack(chunk, out)))
    return sum(sizes) / len(sizes) / CHUNK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE.safetensors")


def run(args: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-shared", "-fPIC", f"-I{PROJECT / 'native'}", "-xc", "-"]
        subprocess.run(["cc", *flags, "-o", f"{folder}/pack"], input=_SOURCE.encode(), check=True)
        library = C.CDLL(f"{folder}/pack")
    if args.files:
        return {str(path): share(library, tensor_bytes(path)) for path in args.files}
    kinds = ("bf16", "fp16", "fp8", "fp32")
    return {kind: share(library, normal(kind, 16 * CHUNK)) for kind in kinds}


def tensor_bytes(path: Path) -> bytes:
    """A safetensors file without its header, whose length is in the first eight bytes."""
    data = path.read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]
