"""Has the supervisor write a snapshot's pages into the processes that CRIU left stopped."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import TYPE_CHECKING

from ray_ckpt.criu import packing
from ray_ckpt.criu.image import Image
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.sandbox.client import Sandbox, Supervisor
from ray_ckpt.snapshot.blobs import BlobSource
from ray_ckpt.snapshot.manifest import Blob

if TYPE_CHECKING:
    from ray_ckpt.sandbox.supervisor.messages import PageBlob

_FILLED_AT_ONCE = 32


class PageFill:
    """Fills the processes with their pages, and lets them run.

    If the blobs are `local`, the processes in `first` are filled and continued ahead of the others.
    Blobs that are being downloaded are filled one by one as they arrive, so that few wait in RAM.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        image: Image,
        blobs: Sequence[Blob],
        source: BlobSource,
        *,
        local: bool,
        first: list[int],
    ) -> None:
        self._sandbox = sandbox
        self._image = image
        self._source = source
        self._batch = _FILLED_AT_ONCE if local else 1
        pages = [blob for blob in blobs if blob.kind == "pages"]
        self._later = [it for it in pages if local and first and self._pids(it).isdisjoint(first)]
        self._sooner = [blob for blob in pages if blob not in self._later]
        self.first = first if self._later else []

    def queue(self) -> None:
        """Send the first blobs before CRIU runs, so that the fill starts as soon as it is done."""
        early = self._sooner[:_FILLED_AT_ONCE]
        del self._sooner[:_FILLED_AT_ONCE]
        with closing(self._source.fetch(early)) as opened:
            self._send(Supervisor.queue_pages, opened)

    def continue_first(self) -> None:
        """Fill and continue the processes in `self.first`, or all of them if that is empty."""
        self._fill(self._sooner)
        image = self._image
        self._sandbox.call(
            Supervisor.prepare_processes, image.main, image.settings, image.limits, image.renewals
        )
        self._sandbox.call(Supervisor.continue_processes, self.first)

    def continue_others(self) -> None:
        self._fill(self._later)
        self._sandbox.call(Supervisor.continue_processes, [])

    def _pids(self, blob: Blob) -> set[int]:
        """The processes that have pages in this blob. The PID is the first word of each extent."""
        return set(memoryview(self._image.extents[blob.name]).cast("Q")[::3])

    def _fill(self, blobs: list[Blob]) -> None:
        with closing(self._source.fetch(blobs)) as arriving:
            while self._send(Supervisor.fill_pages, islice(arriving, self._batch)):
                pass

    def _send(
        self,
        method: "Callable[[Supervisor, Fds, list[PageBlob], float], None]",
        opened: Iterable[tuple[Blob, int]],
    ) -> bool:
        """Pass the blobs to the supervisor and close them. Returns False if there were none."""
        with ExitStack() as stack:
            plan = []
            fds = []
            for blob, fd in opened:
                stack.callback(os.close, fd)
                extents = self._image.extents[blob.name]
                plan.append((blob.name, blob.size, blob.chunk_size, blob.checksums, extents))
                fds.append(fd)
            if plan:
                self._sandbox.call(method, Fds(fds), plan, packing.STALL_SECONDS)
        return bool(plan)
