"""Keyed fingerprints of GPU memory. native/fingerprint.h says why they can be trusted."""

from collections.abc import Sequence

from ray_ckpt.gpu import layout, process
from ray_ckpt.gpu.driver import U64, call
from ray_ckpt.gpu.kernels.module import Kernel
from ray_ckpt.snapshot.chunks import CHUNK, FINGERPRINT

KEY_SIZE = 16 * (256 + 4 + 2 * 512 + 4)


def fingerprints(kernel: Kernel, key: bytes, stretches: Sequence[layout.Run]) -> bytes:
    if not (size := layout.size_of(stretches) // CHUNK * FINGERPRINT):
        return b""
    results = kernel.host_memory(size)
    key_address = kernel.device_memory(KEY_SIZE)
    done = 0
    call("cuMemcpyHtoD_v2", U64(key_address), key, U64(KEY_SIZE))
    for address, length in stretches:
        kernel.launch(length // CHUNK, address, key_address, results + done)
        done += length // CHUNK * FINGERPRINT
    call("cuCtxSynchronize")
    return process.read(results, size)
