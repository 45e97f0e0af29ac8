"""Dumps a sandbox's processes into blobs, and restores them in another sandbox."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec

from ray_ckpt.criu import command as criu
from ray_ckpt.criu import control_sockets
from ray_ckpt.criu.packing import PackedFile, Packer, Unpacker
from ray_ckpt.errors import CheckpointError, Damaged, EngineDied, RestoreFailed
from ray_ckpt.front_end import if_hooks
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.inputs.places import is_library
from ray_ckpt.node.process_settings import Limits, ProcessSettings
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.sandbox.client import Sandbox, Supervisor
from ray_ckpt.sandbox.supervisor.messages import Renewal
from ray_ckpt.snapshot.blobs import BlobSink, BlobSource
from ray_ckpt.snapshot.launch import RUN_DIR, Launch
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.sandbox.resources import File, Resources
    from ray_ckpt.sandbox.supervisor.messages import RestorePlan

_NOT_SAVED = [f"{os.path.basename(RUN_DIR)}/{name}" for name in ("roots", "scratch", "inputs")]


class HeldFile(msgspec.Struct):
    """A file that the engine has open or mapped.

    CRIU gets it as a descriptor, so its path need not exist on the node that restores.
    """

    criu_id: str
    treatment: str  # see sandbox.resources.Treatment
    path: str
    content: PackedFile | None = None


class Image(msgspec.Struct):
    """The part of a snapshot's manifest that describes the dumped processes."""

    main: int  # the PID of the engine's main process
    pipes: list[str]  # CRIU's names for the engine's stdout and stderr
    criu_files: list[PackedFile]
    shm: list[PackedFile]  # the files of the sandbox's private /dev/shm
    held: list[HeldFile]
    extents: dict[str, bytes]  # by the name of each blob of pages
    cwd: str  # the real path of the launch's working folder, as the sandbox saw it
    settings: ProcessSettings  # the umask, limits and priority of the launch
    limits: dict[int, Limits]  # by PID
    renewals: list[Renewal] = []  # the writes that give each copy new random generators
    control_sockets: list[str] = []  # their paths


class CriuFailed(RestoreFailed):
    def __init__(self, status: int | None, log: str) -> None:
        super().__init__(f"CRIU could not restore it: {criu.explain(status, log)}")
        self.log = log


def _time_limit(size: int) -> float:
    return 60 + size / 50e6


def dump(
    sandbox: Sandbox,
    launch: Launch,
    main: int,
    resources: "Resources",
    sink: BlobSink,
    scratch: str,
    phases: Phases,
    plan_renewals: Callable[[str], list[Renewal]],
) -> tuple[Image, list[Blob]]:
    """Dump the processes, which go on running, and write them to `sink`.

    `scratch` is an empty folder with room for their memory. `plan_renewals` is called with the
    folder of CRIU's images, before the pages are moved out of them.
    """
    from ray_ckpt.criu import mapped_parts, pages, portable

    os.makedirs(f"{sandbox.folder}/scratch", exist_ok=True)
    with phases("dump"), ExitStack() as stack:
        folder = os.open(scratch, os.O_RDONLY)
        stack.callback(os.close, folder)
        limits = sandbox.call(Supervisor.read_limits)
        argv = criu.dump_command(criu.find(), main, list(resources.held), sandbox.private_network)
        status, log = sandbox.call(
            Supervisor.dump, argv, Fds([folder]), _time_limit(resources.size)
        )
        if status != 0:
            raise CheckpointError(f"CRIU could not dump it: {criu.explain(status, log)}.")
    with phases("generators"):
        renewals = plan_renewals(f"{scratch}/image")

    with (
        phases("pack"),
        closing(Packer(sink, "image")) as images,
        closing(Packer(sink, "files")) as files,
    ):
        portable.drop_selinux_labels(f"{scratch}/image")
        portable.drop_ports(f"{scratch}/image", resources.unbound)
        if any(file.flags & os.O_NOFOLLOW for file in resources.table.files):
            portable.drop_nofollow(f"{scratch}/image")
        socket_paths = portable.move_control_sockets(f"{scratch}/image")
        shared = {
            name: file.size for name, (how, file) in resources.held.items() if how == "shared"
        }
        parts = mapped_parts.narrow(f"{scratch}/image", shared)
        moved = pages.split(f"{scratch}/image", sink)
        held = []
        for criu_id, (treatment, file) in resources.held.items():
            if treatment not in ("shared", "own"):
                held.append(HeldFile(criu_id, treatment, file.path))
                continue
            with _naming(file, resources):
                (fd,) = sandbox.call(Supervisor.kept_file, criu_id)
            with open(fd, "rb") as content:
                for name, part in parts.get(criu_id, {criu_id: None}).items():
                    held.append(HeldFile(name, treatment, file.path))
                    held[-1].content = files.add_file(f"held-{len(held)}", content.fileno(), part)
        image = Image(
            main=main,
            pipes=sandbox.pipes,
            criu_files=images.add_folder(f"{scratch}/image"),
            shm=files.add_folder(f"{scratch}/shm", skip=_NOT_SAVED + sandbox.shared),
            held=held,
            extents={blob.name: extents for blob, extents in moved},
            cwd=launch.inside(os.path.realpath(launch.cwd)),
            settings=sandbox.settings,
            limits=limits,
            renewals=renewals,
            control_sockets=socket_paths,
        )
        return image, [*images.finish(), *files.finish(), *(blob for blob, _ in moved)]


@contextmanager
def keeping_held_files(sandbox: Sandbox, resources: "Resources") -> Iterator[None]:
    """Have the supervisor open the files whose content `dump` stores. Call `dump` within this.

    The engine runs on after the dump, and may then close a file that the dumped processes have
    open. A file that it has closed already is removed from `resources`.
    """
    try:
        for criu_id, (treatment, file) in list(resources.held.items()):
            with _naming(file, resources):
                is_stored = treatment in ("shared", "own")
                if is_stored and not sandbox.call(Supervisor.keep_file, file.link, criu_id):
                    del resources.held[criu_id]
        yield
    finally:
        with suppress(EngineDied):
            sandbox.call(Supervisor.close_kept_files)


@contextmanager
def _naming(file: "File", resources: "Resources") -> Iterator[None]:
    """Put the process and the file into the error of a call about that file."""
    try:
        yield
    except EngineDied:
        raise
    except CheckpointError as error:
        raise resources.table.unreadable(file, error.problem) from None


def restore(
    sandbox: Sandbox,
    image: Image,
    blobs: Sequence[Blob],
    source: BlobSource,
    *,
    launch: Launch,
    kernel_facts: bytes,
    phases: Phases,
    unpacked: Callable[[Unpacker], None],
    meanwhile: Callable[[], None],
) -> bytes:
    """Restore the processes, and leave them stopped for the page fill.

    `unpacked` is called once the blobs are fetched and verified, and `meanwhile` while CRIU runs.
    `kernel_facts` is CRIU's cache of kernel features. The new one is returned, for its next run.
    """
    scratch = f"{sandbox.folder}/scratch"
    with ExitStack() as stack:
        with phases("unpack"):
            unpacker = stack.enter_context(closing(Unpacker()))
            whole = [blob for blob in blobs if blob.kind in ("image", "files")]
            unpacker.fetch(source, whole)
            unpacked(unpacker)
            os.makedirs(f"{scratch}/image")
            in_place = sandbox.call(Supervisor.can_open, Fds(unpacker.fds.values()))
            linked = [entry for entry in image.criu_files if in_place and entry.has_own_blob]
            if any(os.sep in entry.path for entry in linked):
                raise Damaged("the manifest names an image outside the sandbox")
            small = [entry for entry in image.criu_files if entry not in linked]
            unpacker.extract(small, f"{scratch}/image")
            unpacker.extract(image.shm, f"{sandbox.folder}/..")
            inherited = {}
            for held in image.held:
                if held.treatment != "cwd":
                    inherited[held.criu_id] = _open_held(held, unpacker, scratch, launch, in_place)
                    stack.callback(os.close, inherited[held.criu_id])

        with phases("criu"), control_sockets.placed(image.control_sockets, sandbox.folder, launch):
            folders = (held for held in image.held if held.treatment == "cwd")
            plan: RestorePlan = {
                "argv": criu.restore_command(criu.find(), sandbox.private_network),
                "linked": [entry.path for entry in linked],
                "inherited": list(inherited),
                "folders": {held.criu_id: _folder_now(held, image, launch) for held in folders},
                "pipes": image.pipes,
                "kernel_facts": kernel_facts,
                "timeout": _time_limit(sum(blob.size for blob in whole)),
            }
            fds = [*(unpacker.fds[entry.target] for entry in linked), *inherited.values()]
            status, log, facts = sandbox.call(
                Supervisor.restore, plan, Fds(fds), meanwhile=meanwhile
            )
            if status != 0:
                raise CriuFailed(status, log)
    return facts


def _folder_now(held: HeldFile, image: Image, launch: Launch) -> str:
    """The working folder for a restored process: the same subfolder of this launch's, if any."""
    if not held.path.startswith(f"{image.cwd}/"):
        return launch.inside(launch.cwd)
    folder = launch.cwd + stable(held.path.removeprefix(image.cwd))
    return launch.inside(folder) if os.path.isdir(folder) else held.path


def _open_held(
    held: HeldFile, unpacker: Unpacker, scratch: str, launch: Launch, in_place: bool
) -> int:
    """Open a held file for CRIU. `in_place` says whether CRIU can read the blobs directly."""
    if held.treatment == "database":
        try:
            return os.open(launch.outside(held.path), os.O_RDWR)
        except OSError as error:
            raise RestoreFailed(
                f"cannot reopen the database {error.filename}: {error.strerror}.",
                fix=if_hooks(
                    "Put it on every node, or open it in after_restore().",
                    otherwise="Put it on every node.",
                ),
            ) from None
    if held.content is None:  # a log
        path = launch.outside(held.path)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise RestoreFailed(
                f"cannot reopen the log {path}: {error.strerror}.",
                fix=if_hooks(
                    "Make it writable, or open it in after_restore().",
                    otherwise="Make it writable.",
                ),
            ) from None
    if in_place and held.treatment == "shared" and held.content.has_own_blob:
        fd = unpacker.fds[held.content.target]
        is_code = os.pread(fd, 4, 0) == b"\x7fELF"
        # A blob cannot be executed. So copy out a program (one that was deleted while it ran), and
        # a library whose blob is on a noexec mount.
        if not (is_code and (not is_library(held.path) or os.fstatvfs(fd).f_flag & os.ST_NOEXEC)):
            return os.dup(fd)
    unpacker.extract([held.content], scratch)
    return os.open(f"{scratch}/{held.content.path}", os.O_RDONLY)
