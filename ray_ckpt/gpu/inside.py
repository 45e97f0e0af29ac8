"""The steps of a capture and a restore that run inside a process of the engine.

The owner calls them in this order: survey, save, unmap, lock, checkpoint; restore, release.
`restore` undoes whichever of the steps before it were taken.
"""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ray_ckpt.channel import Channel, close_all
from ray_ckpt.errors import NotCapturable, RestoreFailed
from ray_ckpt.gpu import allocator, driver, holdings, layout, limits, scan, staging, transfer
from ray_ckpt.gpu import checkpoint as own

_STOP_WORK = "Stop the threads that use the GPU in before_snapshot()."


class _State:
    """Part of the process image, so a restored copy carries on from it."""

    generation = 0
    kernel = b""
    uuids: Sequence[str] = ()  # as the driver reported them at capture
    landed: Sequence[str] = ()  # where the last restore put them
    regions: Sequence[dict[str, Any]] = ()


def survey(lock_seconds: float) -> dict[str, Any]:
    """Check that this process can be captured, and scan its memory. Frees wait from here on."""
    advice = "If it was forked from a process that uses CUDA, start it with 'spawn' instead."
    with driver.reported_as(NotCapturable, f"{_me()} holds {_devices()}", advice):
        _State.uuids = driver.uuids()
    _refuse_unsupported(allocator.Table())
    # Behind a kernel that never ends, every other call would wait for ever. This one has a limit.
    lock(lock_seconds)
    with driver.reported_as(NotCapturable, f"Cannot read the GPU memory of {_me()}"):
        own.run_again()
        reserved = _empty_torch_cache()
        allocator.hold(True)
        table = allocator.Table()
        _State.generation = table.generation
        _State.regions = [_scan(*region) for region in table.allocations.items()]
    seen = sum(len(region["stored"]) for region in _State.regions) * layout.CHUNK
    return {
        "uuids": list(_State.landed or _State.uuids),
        "regions": _State.regions,
        "kernel": _State.kernel,
        "unseen": max(reserved - seen, 0),
    }


def reserve_files(count: int) -> None:
    limits.allow_files(count)


def save(index: int, shard_size: int, tuning: dict[str, Any], fds: Sequence[int]) -> None:
    """Write one region's stored chunks to the files, side by side."""
    region = _State.regions[index]
    try:
        with (
            driver.reported_as(NotCapturable, f"Cannot save the GPU memory of {_me()}"),
            driver.Context(region["ordinal"]) as context,
        ):
            shards = layout.cut(layout.runs(region["allocations"], region["stored"]), shard_size)
            transfer.save(context, list(zip(fds, shards, strict=True)), **tuning)
            if _scan(region["ordinal"], region["allocations"]) != region:
                raise NotCapturable(f"{_me()} wrote to GPU memory during capture. {_STOP_WORK}")
    finally:
        close_all(fds)


def unmap() -> bool:
    """False, with nothing done, if memory was allocated or freed since the survey."""
    with driver.reported_as(NotCapturable, f"Cannot release the GPU memory of {_me()}"):
        if not _State.regions:
            return allocator.unmap(_State.generation)
        with driver.Context(_State.regions[0]["ordinal"]):
            return allocator.unmap(_State.generation)


def lock(seconds: float) -> None:
    with driver.reported_as(NotCapturable, f"The driver cannot lock {_me()}"):
        if not own.lock(seconds):
            raise NotCapturable(
                f"The GPU work of {_me()} did not end within {seconds:g} s (a kernel that keeps "
                f"running, or NCCL). {_STOP_WORK}"
            )


def checkpoint() -> int:
    """Returns the bytes that the driver moved into this process's memory."""
    advice = "Managed memory, CUDA IPC and live NCCL communicators cannot be checkpointed."
    before = staging.resident(os.getpid())
    with driver.reported_as(NotCapturable, f"The driver cannot checkpoint {_me()}", advice):
        own.checkpoint()
    if holdings.devices():
        raise NotCapturable(
            f"{_me()} still holds {_devices()} after the driver's checkpoint. "
            "Close it in before_snapshot() and reopen it in after_restore()."
        )
    return max(staging.resident(os.getpid()) - before, 0)


def restore(
    pairs: list[tuple[str, str]], expected: list[str], fds: Sequence[int]
) -> dict[str, float]:
    """Bring the driver's state back, and map the memory that the loader sends. Returns times."""
    began = time.perf_counter()
    with (
        closing(Channel(socket.socket(fileno=fds[0]))) as loader,
        driver.reported_as(RestoreFailed, f"The driver cannot restore {_me()}"),
    ):
        with driver.needing_memory(f"The driver cannot restore {_me()}"):
            own.run_again(pairs)
        # After a move, a driver may go on with the old names. Then the memory's location tells.
        found = driver.uuids()
        moved = pairs or _State.landed == expected
        if found != expected and not (moved and found == _State.uuids):
            raise _misplaced(", ".join(found), ", ".join(expected))
        restored = time.perf_counter()
        for region in _State.regions:
            with driver.Context(region["ordinal"]):
                _map(region, loader, expected if found != expected else None)
    _State.landed = expected
    return {"driver": restored - began, "map": time.perf_counter() - restored}


def release() -> None:
    """Let the frees that waited happen."""
    _State.regions = ()
    allocator.hold(False)


def _map(region: dict[str, Any], loader: Channel, unconfirmed: list[str] | None) -> None:
    addresses = [address for address, _ in region["allocations"]]
    done = 0
    while done < len(addresses):
        try:
            _, fds = loader.receive()
            loader.send(None)
        except (EOFError, OSError) as error:
            raise RestoreFailed(f"{_me()} got no GPU memory from the loader: {error}.") from None
        try:
            for fd in fds:
                with driver.imported(fd) as handle:
                    if unconfirmed and driver.home_of(handle) != region["ordinal"]:
                        raise _misplaced("another GPU", unconfirmed[region["ordinal"]])
                    allocator.back(addresses[done], handle)
                done += 1
        finally:
            close_all(fds)


def _misplaced(found: str, expected: str) -> RestoreFailed:
    return RestoreFailed(
        f"The driver restored {_me()} onto {found} instead of {expected}. "
        "Moving between the GPUs of a host needs driver 580 or later."
    )


def _refuse_unsupported(table: allocator.Table) -> None:
    if table.managed:
        raise NotCapturable(
            f"{_me()} uses managed memory (cudaMallocManaged), which the driver cannot "
            "checkpoint. Use plain device memory, or free it in before_snapshot()."
        )
    if table.shared:
        raise NotCapturable(
            f"{_me()} shares GPU memory with another process (CUDA IPC), which the driver "
            "cannot checkpoint. Pass the data through host memory instead."
        )


def _empty_torch_cache() -> int:
    """Returns the bytes that torch still holds."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return 0
    cuda.empty_cache()
    return sum(map(cuda.memory_reserved, range(cuda.device_count())))


def _scan(ordinal: int, allocations: list[layout.Run]) -> dict[str, Any]:
    with driver.Context(ordinal):
        _State.kernel = _State.kernel or scan.compile_kernel()
        with closing(scan.Scanner(_State.kernel, sum(size for _, size in allocations))) as scanner:
            sums, stored = scanner.scan(allocations)
    return {"ordinal": ordinal, "allocations": allocations, "stored": stored, "sums": sums}


def _devices() -> str:
    return ", ".join(holdings.devices())


def _me() -> str:
    with open("/proc/self/comm", errors="replace") as name:
        return f"process {os.getpid()} ({name.read().strip()})"
