"""Writes a sandbox's processes into blobs, and brings them back in another sandbox."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from itertools import islice

import msgspec

from ray_ckpt.errors import CheckpointError, Damaged, RestoreFailed
from ray_ckpt.process import criu, packing
from ray_ckpt.process.packing import Entry, Packer, Unpacker
from ray_ckpt.process.sandbox import Sandbox
from ray_ckpt.snapshot.blobs import BlobSink, BlobSource
from ray_ckpt.snapshot.launch import RUN_DIR, Launch
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.timing import Phases

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ray_ckpt.process.inspection import Holdings

_FILLED_AT_ONCE = 32
_NOT_SAVED = [
    f"{os.path.basename(RUN_DIR)}/{name}" for name in ("roots", "scratch", "inputs.ended")
]


class Held(msgspec.Struct):
    """A file that CRIU gets as a descriptor, so that its path need not exist on the node."""

    criu_id: str
    treatment: str  # see inspection.Treatment
    path: str
    content: Entry | None = None


class Image(msgspec.Struct):
    main: int
    pipes: list[str]
    criu_files: list[Entry]
    shm: list[Entry]
    held: list[Held]
    extents: dict[str, bytes]  # by blob of pages

    @property
    def leaves_traces(self) -> bool:
        """Whether restoring it changes the host even if it never runs."""
        return any(held.treatment == "log" for held in self.held)


class CriuFailed(RestoreFailed):
    def __init__(self, status: int | None, log: str) -> None:
        super().__init__(f"CRIU could not restore it: {criu.explain(status, log)}")
        self.log = log


def _time_limit(size: int) -> float:
    return 60 + size / 50e6


def dump(
    sandbox: Sandbox,
    main: int,
    holdings: "Holdings",
    sink: BlobSink,
    scratch: str,
    phases: Phases,
    split_pages: bool = True,
) -> tuple[Image, list[Blob]]:
    """The processes go on running. `scratch` is an empty folder with room for their memory."""
    from ray_ckpt.process import pages

    os.makedirs(f"{sandbox.folder}/scratch", exist_ok=True)
    with phases("dump"), ExitStack() as stack:
        folder = os.open(scratch, os.O_RDONLY)
        stack.callback(os.close, folder)
        argv = criu.dump_command(criu.find(), main, list(holdings.held), sandbox.private_network)
        status, log = sandbox.request("dump", argv, _time_limit(holdings.size), fds=[folder])
        if status != 0:
            raise CheckpointError(f"CRIU could not dump it: {criu.explain(status, log)}.")

    with (
        phases("pack"),
        closing(Packer(sink, "image")) as images,
        closing(Packer(sink, "files")) as files,
    ):
        moved = pages.split(f"{scratch}/image", sink) if split_pages else []
        held = []
        for criu_id, (treatment, file) in holdings.held.items():
            held.append(Held(criu_id, treatment, file.path))
            if treatment in ("shared", "own"):
                with open(sandbox.request("open", file.link), "rb") as content:
                    held[-1].content = files.add_file(f"held-{len(held)}", content.fileno())
        image = Image(
            main=main,
            pipes=sandbox.pipes,
            criu_files=images.add_folder(f"{scratch}/image"),
            shm=files.add_folder(f"{scratch}/shm", skip=_NOT_SAVED + sandbox.shared),
            held=held,
            extents={blob.name: extents for blob, extents in moved},
        )
        return image, [*images.finish(), *files.finish(), *(blob for blob, _ in moved)]


def restore(
    sandbox: Sandbox,
    image: Image,
    blobs: Sequence[Blob],
    source: BlobSource,
    *,
    launch: Launch,
    kernel_facts: bytes,
    phases: Phases,
    meanwhile: Callable[[], None],
) -> bytes:
    """Leave the processes stopped. Returns `kernel_facts`, which speed up CRIU's next run."""
    scratch = f"{sandbox.folder}/scratch"
    with ExitStack() as stack:
        with phases("unpack"):
            unpacker = stack.enter_context(closing(Unpacker()))
            whole = [blob for blob in blobs if blob.kind in ("image", "files")]
            unpacker.fetch(source, whole)
            os.makedirs(f"{scratch}/image")
            linked = [entry for entry in image.criu_files if entry.has_own_blob]
            if any(os.sep in entry.path for entry in linked):
                raise Damaged("the manifest names an image outside the sandbox")
            small = [entry for entry in image.criu_files if not entry.has_own_blob]
            unpacker.extract(small, f"{scratch}/image")
            unpacker.extract(image.shm, f"{sandbox.folder}/..")
            inherited = {}
            for held in image.held:
                if held.treatment != "cwd":
                    inherited[held.criu_id] = _open_held(held, unpacker, scratch, launch)
                    stack.callback(os.close, inherited[held.criu_id])

        with phases("criu"):
            cwd = launch.inside(launch.cwd)
            plan = {
                "argv": criu.restore_command(criu.find(), sandbox.private_network),
                "linked": [entry.path for entry in linked],
                "inherited": list(inherited),
                "folders": {held.criu_id: cwd for held in image.held if held.treatment == "cwd"},
                "pipes": image.pipes,
                "kernel": kernel_facts,
                "timeout": _time_limit(sum(blob.size for blob in whole)),
            }
            fds = [*(unpacker.fds[entry.target] for entry in linked), *inherited.values()]
            status, log, learnt = sandbox.request("restore", plan, fds=fds, meanwhile=meanwhile)
            if status != 0:
                raise CriuFailed(status, log)
    return bytes(learnt)


def release(
    sandbox: Sandbox, image: Image, blobs: Sequence[Blob], source: BlobSource, *, local: bool
) -> None:
    """Fill in the pages of the restored processes, and let them run.

    Blobs that are not `local` are filled as they arrive, so that few wait in RAM.
    """
    wanted = [blob for blob in blobs if blob.kind == "pages"]
    with closing(source.fetch(wanted)) as arriving:
        while True:
            with ExitStack() as stack:
                plan, fds = [], []
                for blob, fd in islice(arriving, _FILLED_AT_ONCE if local else 1):
                    stack.callback(os.close, fd)
                    extents = image.extents[blob.name]
                    plan.append((blob.name, blob.size, blob.chunk_size, blob.checksums, extents))
                    fds.append(fd)
                if not plan:
                    break
                sandbox.request("fill", plan, packing.STALL_SECONDS, fds=fds)
    sandbox.request("release", image.main)


def _open_held(held: Held, unpacker: Unpacker, scratch: str, launch: Launch) -> int:
    if held.content is None:
        path = launch.outside(held.path)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise RestoreFailed(
                f"cannot reopen the log {path}: {error.strerror}. Make it writable, or open it "
                "in after_restore()."
            ) from None
    if held.treatment == "shared" and held.content.has_own_blob:
        fd = unpacker.fds[held.content.target]
        is_code = os.pread(fd, 4, 0) == b"\x7fELF"
        if not (is_code and os.fstatvfs(fd).f_flag & os.ST_NOEXEC):
            return os.dup(fd)
    unpacker.extract([held.content], scratch)
    return os.open(f"{scratch}/{held.content.path}", os.O_RDONLY)
