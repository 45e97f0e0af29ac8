"""How small a model's weights pack, by the kernel's own code on the CPU.

    .venv/bin/python -m benchmarks.packing [FILE.safetensors ...]

With no file it packs weights drawn from N(0, 0.02) in each format.
"""

import argparse
import ctypes as C
import subprocess
import tempfile
from pathlib import Path

from ray_ckpt.snapshot.chunks import CHUNK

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


def main() -> None:
    from tests.support.weights import normal

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-shared", "-fPIC", f"-I{Path(__file__).parents[1] / 'native'}", "-xc", "-"]
        subprocess.run(["cc", *flags, "-o", f"{folder}/pack"], input=_SOURCE.encode(), check=True)
        library = C.CDLL(f"{folder}/pack")
    for path in files:
        data = path.read_bytes()
        print(f"{path}: {share(library, data[8 + int.from_bytes(data[:8], 'little') :]):.1%}")
    for kind in () if files else ("bf16", "fp16", "fp8", "fp32"):
        weights = normal(kind, 16 * CHUNK)  # type: ignore[no-untyped-call]
        print(f"{kind}: {share(library, weights):.1%}")


if __name__ == "__main__":
    main()
