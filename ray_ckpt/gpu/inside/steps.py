"""The steps of a capture and a restore that run inside a process of the engine, or in its helper.

The owner calls them in this order: inspect, save, unmap, lock, checkpoint; restore, resume.
`restore` undoes whichever of the steps before it were taken. A sleep may unmap only some of the
allocations at first, and more later. A divided KV cache comes last: inspect_cache, save, unmap.
The program's threads wait at the allocator library's gate from `inspect` until `resume`.

Several ranks take each step together, and restore_context before restore. With NCCL they also take
the steps of nccl_steps.py, one before checkpoint and one before resume.
"""

import os
import random
import socket
import sys
import time
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import TypedDict

from ray_ckpt.errors import NotCapturable, RestoreFailed
from ray_ckpt.front_end import if_hooks
from ray_ckpt.gpu import driver, layout, process, stack
from ray_ckpt.gpu.inside import (
    allocator,
    device_files,
    inherited,
    mapping,
    nccl,
    sharing,
    tiles,
    unused,
)
from ray_ckpt.gpu.inside import checkpoint as own
from ray_ckpt.gpu.inside.save import write_files
from ray_ckpt.gpu.inside.state import Scan, state
from ray_ckpt.gpu.kernels import fingerprint
from ray_ckpt.gpu.kernels.module import Kernel, compile_kernel
from ray_ckpt.gpu.kernels.packing import Packer
from ray_ckpt.gpu.kernels.scan import Scanner
from ray_ckpt.gpu.process import name as _me
from ray_ckpt.node import memory
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.threads import Group

IDLE_SECONDS = 20  # to lock a process that has had no time to start GPU work
_STOP_WORK = if_hooks("Stop the threads that use the GPU in before_snapshot().")
_SPAWN = (
    "If it was forked, start it with 'spawn' instead (in vLLM, set "
    "VLLM_WORKER_MULTIPROC_METHOD=spawn)."
)


class Usage(TypedDict):
    uuids: list[str]
    regions: list[Scan]
    left: dict[str, int]  # bytes that the allocator library has left to the driver, by reason
    unused: int  # bytes that were declared unused, such as a server's cache pools
    allocated: dict[int, int]  # bytes by ordinal, before torch's cache was emptied
    cache: int  # bytes in the pieces of a divided KV cache (tiles.py), which no region has
    is_python: bool  # whether the steps run in the process itself, and not in a helper


class Save(TypedDict):
    """What to write of one region."""

    wanted: bytes  # for each chunk 1 or 0
    file_size: int  # before packing
    pack: bool


def inspect(lock_seconds: float) -> Usage:
    """Check that this process can be captured, close the gate, and scan its memory."""
    try:
        state.uuids = driver.uuids()
    except driver.DriverError as error:
        raise NotCapturable(f"{_me()} has {_devices()} open: {error}.", fix=_SPAWN) from None
    allocated = allocator.allocated()
    with driver.reported_as(NotCapturable, f"Cannot read the GPU memory of {_me()}"):
        _stop_gpu_work(lock_seconds)
        if (torch := sys.modules.get("torch.cuda")) and torch.is_initialized():
            allocator.open_gate()  # PyTorch's own calls have to pass it
            if sharing.has_had_ranks():
                nccl.wait_for_torch_watchdog()
            torch.empty_cache()
            _stop_gpu_work(lock_seconds)
        allocator.prepare()
        table = allocator.Table()
        _refuse_unsupported(table)
        whole = {at: _in_order_of_eviction(runs) for at, runs in table.allocations.items()}
        state.regions = [_scan(ordinal, runs) for ordinal, runs in whole.items() if runs]
    return {
        "uuids": list(state.current or state.uuids),
        "regions": list(state.regions),
        "left": allocator.left_to_driver(),
        "unused": sum(unused.mask(runs).count(0) for runs in table.allocations.values()) * CHUNK,
        "allocated": allocated,
        "cache": tiles.sizes()["cache"],
        "is_python": process.current.is_own,
    }


def inspect_cache() -> list[Scan]:
    """Scan the pieces of a divided KV cache, which `inspect` has left out."""
    with driver.reported_as(NotCapturable, f"Cannot read the GPU memory of {_me()}"):
        own.unlock()
        state.regions = [_scan(*region) for region in tiles.pieces().items()]
    state.is_cache = True
    return list(state.regions)


def packed_size(samples: int) -> int:
    """Estimate the bytes of the stored chunks once packed, by packing `samples` on each GPU."""
    total = 0
    for region in state.regions:
        runs = layout.runs(region["allocations"], region["stored"])
        chunks = [at for address, size in runs for at in range(address, address + size, CHUNK)]
        if not chunks:
            continue
        # Not every nth chunk, which could hit the same tensor of each layer.
        chosen = random.Random(0).sample(chunks, min(samples, len(chunks)))
        with (
            driver.reported_as(NotCapturable, f"Cannot read the GPU memory of {_me()}"),
            driver.Context(region["ordinal"]),
            _kernel("pack") as kernel,
        ):
            packer = Packer(kernel)
            packed = sum(layout.size_of(packer.pack(address, 1)) for address in chosen)
        total += packed * len(chunks) // len(chosen)
    return total


def fingerprints() -> list[bytes]:
    """For each region, the fingerprints of its stored chunks, under this process's own secret."""
    state.fingerprint_key = key = state.fingerprint_key or os.urandom(fingerprint.KEY_SIZE)
    found = []
    doing = f"Cannot read the GPU memory of {_me()}"
    for region in state.regions:
        with (
            driver.reported_as(NotCapturable, doing),
            driver.needing_memory(doing),
            driver.Context(region["ordinal"]),
            _kernel("fingerprint") as kernel,
        ):
            runs = layout.joined(layout.runs(region["allocations"], region["stored"]))
            found.append(fingerprint.fingerprints(kernel, key, runs))
    return found


def save(saves: list[Save], gpus: int, files: Fds) -> tuple[list[list[int]], dict[str, bytes]]:
    """Write all regions at once. Returns each file's chunk sizes, and the kernels to load them."""
    threads = Group("ray-ckpt-save")
    fds = iter(files)
    sizes: dict[int, list[int]] = {}

    def write(region: Scan, shards: dict[int, list[layout.Run]], pack: bool) -> None:
        with (
            driver.reported_as(NotCapturable, f"Cannot save the GPU memory of {_me()}"),
            driver.Context(region["ordinal"]) as context,
        ):
            with _kernel("pack") if pack else nullcontext() as kernel:
                written = write_files(context, list(shards.items()), gpus, kernel) if shards else []
            sizes.update(zip(shards, written, strict=True))
            if _scan(region["ordinal"], region["allocations"])["sums"] != region["sums"]:
                raise NotCapturable(f"{_me()} wrote to GPU memory during capture.", fix=_STOP_WORK)

    def compile_for_loader(ordinal: int) -> None:
        with driver.reported_as(NotCapturable, "Cannot compile a kernel"), driver.Context(ordinal):
            _compiled("unpack")

    if any(plan["pack"] for plan in saves):
        threads.spawn(compile_for_loader, state.regions[0]["ordinal"])
    for region, plan in zip(state.regions, saves, strict=True):
        runs = layout.cut(layout.runs(region["allocations"], plan["wanted"]), plan["file_size"])
        threads.spawn(write, region, {next(fds): shard for shard in runs}, plan["pack"])
    threads.join()
    for_loader = {name: code for name, code in state.kernels.items() if name in ("scan", "unpack")}
    return [sizes[fd] for fd in files], for_loader


def unmap(lock_seconds: float, counts: list[int]) -> None:
    """Give up the memory of the first allocations of each region that was saved."""
    state.unmapped |= {
        (state.is_cache, region["ordinal"]): region["allocations"][:count]
        for region, count in zip(state.regions, counts, strict=False)
        if count
    }
    if not state.unmapped:
        return
    with driver.reported_as(NotCapturable, f"Cannot release the GPU memory of {_me()}"):
        own.unlock()  # the driver unmaps nothing while it is locked
        for (_, ordinal), allocations in state.unmapped.items():
            mapping.unmap(ordinal, allocations)
    lock(lock_seconds)


def lock(seconds: float) -> None:
    with driver.reported_as(NotCapturable, f"The driver cannot lock {_me()}"):
        if not own.lock(seconds):
            raise _still_working(seconds)


def checkpoint() -> int:
    """Returns the bytes that the driver moved into this process's memory."""
    doing = f"The driver cannot checkpoint {_me()}"
    # The driver would save imported memory, and then fail to restore it.
    if allocator.Table().from_loaders:
        raise NotCapturable(f"{doing}, which still has memory from its last wake.")
    if sharing.shares_memory():  # it has begun to since the guard was asked
        raise NotCapturable(f"{doing}, which shares GPU memory.", fix=driver.CHECKPOINT_LIMITS)
    before = memory.resident(process.outer_pid())
    with driver.reported_as(NotCapturable, doing, driver.CHECKPOINT_LIMITS):
        if tiles.has_zeros():
            own.unlock()
            tiles.drop_zeros()
            lock(IDLE_SECONDS)
        own.checkpoint()
    state.closed_inherited |= inherited.close()
    if _devices():
        raise NotCapturable(
            f"{_me()} still has {_devices()} open after the driver's checkpoint.",
            fix=if_hooks("Close it in before_snapshot() and reopen it in after_restore()."),
        )
    return max(memory.resident(process.outer_pid()) - before, 0)


def restore_context(pairs: list[tuple[str, str]]) -> None:
    """Bring the driver's state back, if it was checkpointed. The process stays locked."""
    with _restoring(), driver.needing_memory(f"The driver cannot restore {_me()}"):
        own.restore(pairs)


def restore(pairs: list[tuple[str, str]], expected: list[str], fds: Fds) -> dict[str, float]:
    """Bring the driver's state back, and map the memory that the loader sends. Returns times."""
    began = time.perf_counter()
    with closing(Channel(socket.socket(fileno=os.dup(fds[0])))) as loader, _restoring():
        restore_context(pairs)
        restored = time.perf_counter()
        loader.socket.settimeout(None)
        if state.unmapped and not loader.socket.recv(1, socket.MSG_PEEK):
            raise RestoreFailed(f"{_me()} got no GPU memory from the loader.")
        offered = time.perf_counter()
        own.unlock()
        state.has_loaders_memory = True
        try:
            _map_all(loader, pairs, expected)
        except Exception:
            with suppress(NotCapturable):
                lock(IDLE_SECONDS)
            raise
    unused.forget()
    state.current = expected
    return {"driver": restored - began, "map": time.perf_counter() - offered}


def unmap_again() -> None:
    """Give up the memory that `restore` has mapped, because another rank did not get its own."""
    if state.has_loaders_memory:
        unmap(IDLE_SECONDS, [])
        state.has_loaders_memory = False


def resume() -> None:
    """Let the process use CUDA again. Call it once the memory is filled and checked."""
    with driver.reported_as(RestoreFailed, f"The driver cannot unlock {_me()}"):
        own.unlock()
    state.has_loaders_memory = False
    state.unmapped = {}
    open_gate()


def open_gate() -> None:
    """Undo `inspect`, unless memory is missing."""
    if not state.unmapped:
        state.regions = ()
        state.is_cache = False
        allocator.open_gate()


def _stop_gpu_work(seconds: float) -> None:
    """Close the gate, and wait for the work that has begun, in all of the process's contexts."""
    if not allocator.close_gate(seconds):
        raise _still_working(seconds)
    lock(seconds)  # if a kernel never ends, this times out where other calls would hang
    own.unlock()


def _still_working(seconds: float) -> NotCapturable:
    return NotCapturable(
        f"The GPU work of {_me()} did not end within {seconds:g} s (a kernel that keeps running, "
        "the capture of a CUDA graph, or NCCL).",
        fix=_STOP_WORK,
    )


def _restoring() -> AbstractContextManager[None]:
    advice = _SPAWN if state.closed_inherited else ""  # it may have used the inherited files
    return driver.reported_as(RestoreFailed, f"The driver cannot restore {_me()}", advice)


def _map_all(loader: Channel, pairs: list[tuple[str, str]], expected: list[str]) -> None:
    # After a move to another GPU, the driver may still report the old UUIDs. In that case, check
    # the GPU of each piece of memory instead.
    found = driver.uuids()
    moved = pairs or state.current == expected
    if found != expected and not (moved and found == state.uuids):
        raise _misplaced(", ".join(found), ", ".join(expected))
    tiles.restore_zeros()
    for (_, ordinal), allocations in state.unmapped.items():
        try:
            mapping.map_from(loader, ordinal, allocations, found != expected)
        except mapping.Misplaced:
            raise _misplaced("another GPU", expected[ordinal]) from None


def _misplaced(found: str, expected: str) -> RestoreFailed:
    return RestoreFailed(
        f"The driver restored {_me()} onto {found} instead of {expected}.",
        fix="Moving between the GPUs of a host needs driver 580 or later.",
    )


def _refuse_unsupported(table: allocator.Table) -> None:
    if table.left["managed"]:
        raise NotCapturable(
            f"{_me()} uses managed memory (cudaMallocManaged), which the driver cannot checkpoint.",
            fix=if_hooks(
                "Use plain device memory, or free it in before_snapshot().",
                otherwise="Use plain device memory.",
            ),
        )


def _in_order_of_eviction(allocations: list[layout.Run]) -> list[layout.Run]:
    """Those that are not divided. The more of one is unused, the sooner a sleep gives it up."""
    whole = [it for it in allocations if not tiles.is_divided(it[0])]
    return sorted(whole, key=lambda it: unused.mask([it]).count(1) / it[1])


def _compiled(name: str) -> bytes:
    if name not in state.kernels:
        state.kernels[name] = compile_kernel(name)
    return state.kernels[name]


def _kernel(name: str) -> Kernel:
    return Kernel(name, _compiled(name))


def _scan(ordinal: int, allocations: list[layout.Run]) -> Scan:
    size = layout.size_of(allocations)
    mask = unused.mask(allocations)
    with driver.Context(ordinal), _kernel("scan") as kernel:
        sums, stored = Scanner(kernel, size).scan(layout.joined(layout.runs(allocations, mask)))
        stack_size = stack.size(ordinal)
    return {
        "ordinal": ordinal,
        "allocations": allocations,
        "stored": layout.spread(stored, mask, 1),
        "sums": layout.spread(sums, mask, 8),
        "stack_size": stack_size,
    }


def _devices() -> str:
    return ", ".join(device_files.devices())
