"""Packs files into blobs and unpacks them. Small files share a blob; a large one has its own."""

import os
import stat
from collections.abc import Collection, Iterable
from contextlib import closing
from typing import Literal

import msgspec

from ray_ckpt.errors import Damaged, RestoreFailed
from ray_ckpt.native import bulk
from ray_ckpt.node.owners import Owner, other_owner
from ray_ckpt.snapshot.blobs import BlobSink, BlobSource
from ray_ckpt.snapshot.manifest import Blob, BlobKind
from ray_ckpt.threads import in_parallel

CHUNK_SIZE = 256 << 10  # small enough to stay in a core's cache between verifying and copying
_LARGE = 1 << 20
_STEP = 4 << 20
_CHECK_STEP = 8 << 20
STALL_SECONDS = 60


class PackedFile(msgspec.Struct, array_like=True):
    """A file, folder or link that was packed, and where its content is."""

    path: str  # relative to the folder that was packed
    kind: Literal["folder", "file", "hardlink", "symlink", "fifo"]
    mode: int = 0o600
    target: str = ""  # a link's target, or the name of a file's blob
    offset: int = 0
    size: int = 0
    owner: Owner | None = None  # if it is not the user who packed it

    @property
    def has_own_blob(self) -> bool:
        return self.kind == "file" and self.size >= _LARGE


class BlobWriter:
    def __init__(self, sink: BlobSink, name: str, kind: BlobKind, expected: int = 0) -> None:
        self.name = name
        self._kind = kind
        self.size = 0
        self._fd = sink.create(name)
        bulk.make_huge(self._fd, expected)

    def write(self, data: bytes) -> None:
        while data:
            done = os.pwrite(self._fd, data, self.size)
            self.size += done
            data = data[done:]

    def finish(self) -> Blob:
        os.ftruncate(self._fd, self.size)
        sums = bulk.checksum_file(self._fd, 0, self.size, CHUNK_SIZE)
        return Blob(self.name, self._kind, self.size, CHUNK_SIZE, sums)

    def close(self) -> None:
        os.close(self._fd)


class Packer:
    def __init__(self, sink: BlobSink, kind: BlobKind, name: str = "") -> None:
        self._sink = sink
        self._kind = kind
        self._small = BlobWriter(sink, name or kind, kind)
        self._large: list[Blob] = []

    def add_file(self, path: str, fd: int, part: range | None = None) -> PackedFile:
        """Pack the file, or only this `part` of its bytes."""
        info = os.fstat(fd)
        mode = stat.S_IMODE(info.st_mode)
        part = part or range(info.st_size)
        if len(part) < _LARGE:
            offset = self._small.size
            self._small.write(os.pread(fd, len(part), part.start))
            return PackedFile(
                path, "file", mode, self._small.name, offset, self._small.size - offset
            )
        name = f"{self._small.name}-{len(self._large)}"
        with closing(BlobWriter(self._sink, name, self._kind, len(part))) as writer:
            while data := os.pread(
                fd, min(len(part) - writer.size, _STEP), part.start + writer.size
            ):
                writer.write(data)
            self._large.append(writer.finish())
        return PackedFile(path, "file", mode, name, 0, writer.size)

    def add_folder(self, root: str, skip: Collection[str] = ()) -> list[PackedFile]:
        """Pack and delete the files under `root`. Sockets are skipped, as CRIU binds them again."""
        entries = []
        first_names: dict[int, str] = {}  # by inode, to recognise hard links
        pending = [""]
        for folder in pending:
            for item in sorted(os.listdir(os.path.join(root, folder))):
                path = os.path.join(folder, item)
                if path in skip:
                    continue
                full = os.path.join(root, path)
                info = os.lstat(full)
                if stat.S_ISDIR(info.st_mode):
                    entries.append(PackedFile(path, "folder", stat.S_IMODE(info.st_mode)))
                    pending.append(path)
                elif stat.S_ISLNK(info.st_mode):
                    entries.append(PackedFile(path, "symlink", target=os.readlink(full)))
                elif stat.S_ISFIFO(info.st_mode):
                    entries.append(PackedFile(path, "fifo", stat.S_IMODE(info.st_mode)))
                elif stat.S_ISREG(info.st_mode):
                    if (first := first_names.setdefault(info.st_ino, path)) != path:
                        entries.append(PackedFile(path, "hardlink", target=first))
                        continue
                    with open(full, "rb") as file:
                        entries.append(self.add_file(path, file.fileno()))
                    os.unlink(full)
                else:
                    continue
                entries[-1].owner = other_owner(info)
        return entries

    def finish(self) -> list[Blob]:
        return [self._small.finish(), *self._large]

    def close(self) -> None:
        self._small.close()


class Unpacker:
    """Fetches and verifies blobs, keeps them open until `close`, and extracts files from them."""

    def __init__(self) -> None:
        self.fds: dict[str, int] = {}

    def fetch(self, source: BlobSource, blobs: list[Blob]) -> None:
        with closing(source.fetch(blobs)) as arriving:
            for blob, fd in arriving:
                self.fds[blob.name] = fd
        steps = [(blob, at) for blob in blobs for at in range(0, blob.size, _CHECK_STEP)]
        in_parallel(lambda step: self._check(*step), steps, STALL_SECONDS)

    def _check(self, blob: Blob, offset: int) -> None:
        size = min(_CHECK_STEP, blob.size - offset)
        try:
            sums = bulk.checksum_file(self.fds[blob.name], offset, size, blob.chunk_size)
            if not blob.checksums.startswith(sums, offset // blob.chunk_size * 8):
                raise Damaged("a chunk does not match its checksum")
        except Damaged as error:
            raise Damaged(f"the snapshot's file {blob.name} is damaged: {error}") from None

    def extract(self, entries: Iterable[PackedFile], root: str) -> None:
        """Create the entries under `root`, without overwriting files or leaving its file system."""
        folders = {""}
        files: set[str] = set()
        device = os.stat(root).st_dev
        for entry in entries:
            parent, name = os.path.split(entry.path)
            stray_link = entry.kind == "hardlink" and entry.target not in files
            if parent not in folders or name in ("", ".", "..") or stray_link:
                raise Damaged(f"the manifest names {entry.path!r}, which is outside the sandbox")
            path = os.path.join(root, entry.path)
            if entry.kind == "folder":
                if not os.path.lexists(path):
                    os.mkdir(path)
                    os.chmod(path, entry.mode)
                info = os.lstat(path)
                if info.st_dev != device or not stat.S_ISDIR(info.st_mode):
                    raise RestoreFailed(
                        f"the snapshot has its own /dev/shm/{entry.path}, but this host has a "
                        "folder of that name too.",
                        fix="Remove the host's.",
                    )
                folders.add(entry.path)
            elif entry.kind == "symlink":
                os.symlink(entry.target, path)
            elif entry.kind == "hardlink":
                os.link(os.path.join(root, entry.target), path)
            elif entry.kind == "fifo":
                os.mkfifo(path, entry.mode)
            else:
                self._copy(entry, path)
                files.add(entry.path)
            if entry.owner:
                os.lchown(path, *entry.owner)

    def write(self, entry: PackedFile, fd: int) -> None:
        done = 0
        while done < entry.size:
            sent = os.sendfile(fd, self.fds[entry.target], entry.offset + done, entry.size - done)
            if not sent:
                raise Damaged(f"the snapshot's file {entry.target} is too short")
            done += sent

    def _copy(self, entry: PackedFile, path: str) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            os.fchmod(fd, entry.mode & 0o777)
            self.write(entry, fd)
        finally:
            os.close(fd)

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.popitem()[1])
