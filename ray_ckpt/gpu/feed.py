"""Tells the loader what to allocate, and passes it each blob as the store delivers it."""

import os
from collections.abc import Sequence
from contextlib import closing
from itertools import zip_longest

from ray_ckpt.errors import Damaged
from ray_ckpt.gpu.loader.protocol import RegionPlan
from ray_ckpt.gpu.loader_client import LoaderClient, LoaderProcess
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.snapshot.blobs import BlobSource
from ray_ckpt.snapshot.device import Device, Region
from ray_ckpt.snapshot.manifest import Blob

# How many blobs are sent to the loader before it has read them.
_AHEAD = 64
_AHEAD_NAMELESS = 6  # for each GPU. Files without a name take up RAM until they are read
_FILES_AHEAD = 512  # the limit on their open files; one blob lies in at most 128


def send_plan(
    loader: LoaderClient, device: Device, blobs: Sequence[Blob], uuids: Sequence[str]
) -> list[Blob]:
    """Returns the blobs in the order in which to send them, which keeps every GPU's link busy."""
    by_name = {blob.name: blob for blob in blobs}
    turns = zip_longest(*(region.blobs for it in device.processes for region in it.regions))
    names = [name for turn in turns for name in turn if name]
    if lost := set(names) - set(by_name):
        raise Damaged(f"The manifest does not list {min(lost)}.")

    def plan(region: Region) -> RegionPlan:
        return {
            "uuid": uuids[region.gpu],
            "sizes": [size for _, size in region.allocations],
            "stored": region.stored,
            "sums": {name: by_name[name].checksums for name in region.blobs},
            "packed": {name: by_name[name].packed for name in region.blobs if by_name[name].packed},
        }

    processes = {it.pid: list(map(plan, it.regions)) for it in device.processes}
    loader.send(LoaderProcess.plan, processes, device.kernels)
    return [by_name[name] for name in names]


def send_blobs(loader: LoaderClient, blobs: Sequence[Blob], source: BlobSource, gpus: int) -> None:
    loader.fetching = True
    with closing(source.fetch_extents(blobs)) as arrivals:
        for blob, extents in arrivals:
            with closing(extents):
                ahead = _AHEAD if os.fstat(extents.fds[0]).st_nlink else _AHEAD_NAMELESS * gpus
                ahead = min(ahead, _FILES_AHEAD // len(extents.fds))
                loader.unread.add(blob.name)
                loader.send(LoaderProcess.load, blob.name, extents.ranges, Fds(extents.fds))
            loader.threads.wait_for(lambda ahead=ahead: len(loader.unread) < ahead)  # type: ignore[misc]
    loader.fetching = False
