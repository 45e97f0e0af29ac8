"""Writes GPU memory to files, from many threads with pinned slots of their own."""

import ctypes as C
import os
from collections.abc import Sequence
from contextlib import closing

from ray_ckpt.gpu import driver, layout, process
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.kernels.module import Kernel
from ray_ckpt.gpu.kernels.packing import PACKED_AT_ONCE, Packer
from ray_ckpt.gpu.layout import Run
from ray_ckpt.gpu.pinned import Pinned, thread_count
from ray_ckpt.gpu.transfer import check, table
from ray_ckpt.native.bulk import make_huge
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.threads import Group

# A slot is whole huge pages, because the kernel clears the rest of a partly written one.
SLOTS, SLOT_SIZE = 2, 2 * CHUNK


def write_files(
    context: driver.Context,
    files: Sequence[tuple[int, Sequence[Run]]],
    gpus: int,
    pack: Kernel | None,
) -> list[list[int]]:
    """Write to each empty file its runs, and return the stored size of each chunk.

    `gpus` is how many GPUs are being saved at once. The first error ends the work of all threads.
    """
    count = min(thread_count(gpus), len(files))
    threads = Group("ray-ckpt-save")
    pending = iter(enumerate(files))
    sizes = [list[int]() for _ in files]

    def work(memory: Pinned, packer: Packer | None) -> None:
        lane = C.c_void_p()
        memory.run_nearby()
        context.use()
        with closing(memory):
            memory.pin()
            try:
                shape = U64(memory.address), U64(SLOT_SIZE), SLOTS
                check(_call("rc_lane_open", C.byref(lane), *shape))
                for index, (fd, runs) in pending:
                    if not threads.error:
                        sizes[index] = _write(lane, fd, runs, packer)
            finally:
                _call("rc_lane_close", lane)

    for packer in [Packer(pack) if pack else None for _ in range(count)]:
        threads.spawn(work, Pinned(context.ordinal, SLOTS * SLOT_SIZE, count), packer)
    threads.join()
    return sizes


def _write(lane: C.c_void_p, fd: int, runs: Sequence[Run], packer: Packer | None) -> list[int]:
    _allocate(fd, layout.size_of(runs))
    file = process.Descriptor(fd)
    if not packer:
        check(_call("rc_lane_save", lane, file, U64(0), *table(runs)))
        return [CHUNK] * (layout.size_of(runs) // CHUNK)
    sizes: list[int] = []
    for run in runs:
        for ((address, size),) in layout.cut([run], PACKED_AT_ONCE * CHUNK):
            stored = packer.pack(address, size // CHUNK)
            check(_call("rc_lane_save", lane, file, U64(sum(sizes)), *table(layout.joined(stored))))
            sizes += (size for _, size in stored)
    os.ftruncate(fd, sum(sizes))
    return sizes


def _call(name: str, *args: object) -> int:
    return process.call(name, *args, library="transfer")


def _allocate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)
    # A large block size shows a mount that uses huge pages anyway, without clearing them first.
    if os.fstat(fd).st_blksize < CHUNK:
        make_huge(fd, size)
