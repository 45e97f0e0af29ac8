"""Decides whether the driver may checkpoint a set of processes, from what ties them to each other.

Above all, it must never checkpoint ranks that share a GPU and whose kernels wait for each other.
Every call of the driver then succeeds, but the next such kernel faults the GPU (Xid 109).
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from ray_ckpt.errors import NotCapturable
from ray_ckpt.front_end import if_hooks
from ray_ckpt.gpu.nccl_settings import FOR_SLEEP, FOR_SNAPSHOTS
from ray_ckpt.gpu.ties import Ties

_FAULT = "After a restore by the driver, NCCL's kernels would fault that GPU."
_FIRST_NCCL_THAT_SUSPENDS = "2.29.7"


def obstacle(processes: Sequence[Ties], *, are_all: bool = True) -> NotCapturable | None:
    """Why the driver must not checkpoint these processes, even with their communicators suspended.

    `are_all` is False if they may have ranks that are not among them.
    """
    return next(_obstacles([it for it in processes if it["uses_gpu"]], are_all), None)


def require_no_obstacle(processes: Sequence[Ties]) -> None:
    if error := obstacle(processes):
        raise error


def use_nccl(processes: Sequence[Ties]) -> bool:
    """Whether they have a communicator with several ranks that we can suspend."""
    return any(it["communicators"] for it in processes)


def require_private_memory(process: Ties) -> None:
    """Raise if NCCL may let other ranks map the memory that a sleep takes from this process."""
    if names := [name for name in process["wrong_settings"] if name in FOR_SLEEP]:
        raise NotCapturable(
            f"NCCL may let other ranks map the GPU memory of {process['name']}, because of "
            f"{names[0]}. They would keep the old memory after a wake.",
            fix=f"Leave {names[0]} unset.",
        )


def _obstacles(processes: Sequence[Ties], are_all: bool) -> Iterator[NotCapturable]:
    yield from _shared_gpus(processes)
    yield from _gpus_that_may_be_shared(processes, are_all)
    for process in processes:
        yield from _obstacles_in(process)
    # Each communicator has one process for each of its ranks.
    members = Counter((it["size"], it["rank"]) for one in processes for it in one["communicators"])
    for size in {size for size, _ in members}:
        if len({members[size, rank] for rank in range(size)}) > 1:
            yield NotCapturable(
                f"An NCCL communicator of {size} ranks has ranks outside the engine, or ranks that "
                "have ended.",
                fix="Start all ranks on this node, as the engine's own processes.",
            )


def _shared_gpus(processes: Sequence[Ties]) -> Iterator[NotCapturable]:
    first_on_gpu: dict[str, str] = {}
    for process in processes:
        name = process["name"]
        for communicator in process["communicators"]:
            uuid = communicator["uuid"]
            if first_on_gpu.setdefault(uuid, name) != name:
                yield _shared_gpu(f"Ranks in {first_on_gpu[uuid]} and {name} share {uuid}")
    # More ranks than GPUs: one process has two ranks of a communicator on the same GPU.
    ranks = {it["rank"] for process in processes for it in process["communicators"]}
    if len(ranks) > len(first_on_gpu):
        yield _shared_gpu(f"{len(ranks)} ranks share {', '.join(first_on_gpu)}")


def _gpus_that_may_be_shared(processes: Sequence[Ties], are_all: bool) -> Iterator[NotCapturable]:
    """A communicator that is made after the restore faults a shared GPU too."""
    if are_all and len(processes) < 2:
        return
    has_one_host_id = are_all and len({it["host_id"] for it in processes}) == 1
    for process in processes:
        variable = process["shared_gpu_variable"]
        if variable and not (variable == "NCCL_HOSTID" and has_one_host_id):
            yield NotCapturable(
                f"{variable} lets NCCL run several ranks on one GPU, and ray-ckpt cannot see "
                f"whether {process['name']} is or will be such a rank. {_FAULT}",
                fix=f"Unset {variable}, and give each NCCL rank a GPU of its own.",
            )


def _shared_gpu(who: str) -> NotCapturable:
    return NotCapturable(
        f"{who}, and use NCCL. {_FAULT}",
        fix="Give each rank a GPU of its own, or let the ranks communicate through Gloo.",
    )


def _obstacles_in(process: Ties) -> Iterator[NotCapturable]:
    name = process["name"]
    if process["has_other_communicators"]:
        yield NotCapturable(
            f"{name} is one of several NCCL ranks, and ray-ckpt cannot suspend its communicators.",
            fix="That takes a Python program which ray-ckpt has started, with NCCL as a shared "
            "library, and with no communicator that has failed or is still being made.",
        )
    if version := process["old_nccl"]:
        yield NotCapturable(
            f"{name} uses NCCL {version}, which cannot suspend its communicators.",
            fix=f"Install NCCL {_FIRST_NCCL_THAT_SUSPENDS} or later.",
        )
    if names := process["wrong_settings"]:
        needed = " ".join(f"{variable}={FOR_SNAPSHOTS[variable]}" for variable in names)
        yield NotCapturable(
            f"{name} uses NCCL with settings under which the driver's checkpoint fails or hangs.",
            fix=f"Set {needed}.",
        )
    if process["has_multicast"]:
        yield NotCapturable(
            f"{name} has made a multicast object, which hangs the driver's checkpoint.",
            fix=if_hooks(
                "Do without symmetric memory.",
                otherwise="Turn off the server's symmetric memory and its own all-reduce.",
            ),
        )
    if process["shares_memory"]:
        yield NotCapturable(
            f"{name} shares GPU memory with another process (CUDA IPC or symmetric memory), which "
            "the driver cannot checkpoint.",
            fix="Pass the data through NCCL or host memory instead.",
        )
