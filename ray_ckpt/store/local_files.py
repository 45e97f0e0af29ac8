"""The file operations of a store on a mounted file system."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ray_ckpt.errors import StoreError
from ray_ckpt.native import bulk
from ray_ckpt.node import private
from ray_ckpt.store import layout
from ray_ckpt.store.files import FileInfo, Files
from ray_ckpt.store.folder import TempArea
from ray_ckpt.store.location import Location
from ray_ckpt.store.pieces import PIECE


class LocalFiles(Files):
    streams = 8
    span = 16 * PIECE

    def __init__(self, location: Location) -> None:
        self.location = location
        self.temp = TempArea(location.url)

    def path(self, relative: str) -> str:
        return os.path.join(self.location.url, relative)

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._errors():
            if not (folder and os.path.isfile(self.path(folder))):
                return os.listdir(self.path(folder))
        return []

    def listing(self, folder: str) -> dict[str, FileInfo]:
        found = {}
        for name in self.names(folder):
            with suppress(FileNotFoundError), self._errors():
                status = os.stat(self.path(f"{folder}/{name}"))
                found[name] = FileInfo(status.st_size, status.st_mtime)
        return found

    def read(self, path: str, start: int, end: int) -> bytes:
        with self._errors(), open(private.open_regular(self.path(path)), "rb") as file:
            file.seek(start)
            return file.read(max(min(end, os.fstat(file.fileno()).st_size) - start, 0))

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(PIECE))
        with self._errors(), open(private.open_regular(self.path(path)), "rb") as file:
            file.seek(start)
            for offset in range(start, end, PIECE):
                yield buffer[: file.readinto(buffer[: min(PIECE, end - offset)])]

    def put(self, path: str, data: bytes) -> None:
        # Existing snapshots depend on chunk maps and indexes, so sync those to the disk.
        if path.endswith((f"/{layout.CHUNK_MAP}", ".index")):
            return self.write(path, len(data), [data])
        with self._errors():
            private.write_file(self._prepare(path), data)

    def write(self, path: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        with self._errors():
            temporary = f"{self._prepare(path)}.{os.urandom(6).hex()}.part"
            try:
                with open(private.create(temporary), "wb") as file:
                    bulk.make_huge(file.fileno(), size)
                    file.writelines(pieces)
                    file.flush()
                    # After a copy, gc deletes the source, so the copy must survive a power cut.
                    os.fsync(file.fileno())
                os.rename(temporary, self.path(path))
                _sync_folder(os.path.dirname(temporary))
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._errors():
            os.unlink(self.path(path))

    def delete_folder(self, folder: str) -> None:
        with self._errors():
            self.temp.delete_when_unused(self.path(folder))
        with suppress(OSError):
            os.rmdir(os.path.dirname(self.path(folder)))

    def _prepare(self, path: str) -> str:
        folder = os.path.dirname(self.path(path))
        try:
            private.make_folder(folder)
        except FileNotFoundError:  # Someone removed the lookup key's folder while it was empty.
            private.make_folder(folder)
        return self.path(path)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            ours = private.translate(error, f"the store {self.location}")  # It may be a NoRoom.
            raise StoreError(ours.problem, fix=ours.fix_for) from error


def _sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some file systems cannot sync a folder.
        os.fsync(fd)
    os.close(fd)
