"""Remembers that this node has captured and restored several ranks, with right collectives.

A pass counts for one driver and one build of NCCL, and for as many ranks or fewer. It is not tied
to the GPUs that were used, but to their kinds of connection: a GPU model, and a link such as
NVLink. So it also covers the node's other GPUs that have only those kinds between them.
Ranks are taken to use the first of the GPUs that an environment makes visible.
"""

from collections.abc import Mapping, Sequence

from ray_ckpt.gpu import devices, nccl_library
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.node import notes

_KEEP_SECONDS = 12 * notes.MONTH


def has_passed(env: Mapping[str, str], ranks: int) -> bool:
    """Whether that has worked here for this many ranks, on GPUs like those that `env` gives."""
    return all(max(_passed_counts(topic), default=0) >= ranks for topic in _topics(env, ranks))


def remember_pass(env: Mapping[str, str], ranks: int) -> None:
    for topic in _topics(env, ranks):
        notes.remember(topic, _passed_counts(topic) | {ranks}, _KEEP_SECONDS)


def forget_pass(env: Mapping[str, str], ranks: int) -> None:
    """After a failure with this many ranks, keep only the passes with fewer."""
    for topic in _topics(env, ranks):
        fewer = {count for count in _passed_counts(topic) if count < ranks}
        notes.remember(topic, fewer, _KEEP_SECONDS)


def trials(env: Mapping[str, str], ranks: int) -> dict[tuple[int, ...], dict[str, str]]:
    """Choose a few sets of GPUs whose passes together cover any `ranks` of the visible ones.

    Returns an environment for each set, by the indexes of its GPUs. The first set has the first
    GPUs. Models that are not in that set are left out, such as a GPU that only drives a display.
    """
    gpus = Devices(env)
    models = {gpu.model for gpu in gpus.visible[:ranks]}
    usable = [index for index, gpu in enumerate(gpus.visible) if gpu.model in models]
    chosen = [tuple(range(ranks))]
    for pair in gpus.links():
        covered = {kind for indexes in chosen for kind in _connections(gpus, indexes)}
        if set(pair) <= set(usable) and not _connections(gpus, pair) <= covered:
            others = [index for index in usable if index not in pair]
            chosen.append(tuple(sorted([*pair, *others[: ranks - 2]])))
    return {
        indexes: {**env, "CUDA_VISIBLE_DEVICES": ",".join(gpus.uuids[index] for index in indexes)}
        for indexes in chosen
    }


def _passed_counts(topic: str) -> set[int]:
    """The numbers of ranks that have passed."""
    return notes.recall(topic) or set()


def _topics(env: Mapping[str, str], ranks: int) -> list[str]:
    """Return the topic of a note for each kind of connection that the ranks would have."""
    if not (gpus := devices.find(env)):
        return ["ranks without a GPU"]
    software = f"ranks {gpus.version} {nccl_library.identify(env)}"
    kinds = _connections(gpus, range(ranks))
    if len(gpus.visible) < ranks:
        kinds.add(f"{gpus.visible[0].model} shared by ranks")
    return [f"{software} {kind}" for kind in kinds]


def _connections(gpus: Devices, indexes: Sequence[int]) -> set[str]:
    """Name the kinds of connection among these visible GPUs."""
    return {
        f"{sorted(gpus.visible[index].model for index in pair)} {link}"
        for pair, link in gpus.links().items()
        if set(pair) <= set(indexes)
    }
