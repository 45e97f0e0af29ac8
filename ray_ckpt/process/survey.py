"""Decides which of the paths in a log are inputs, and takes their digests."""

import os
import stat
import time
from collections.abc import Iterator

from ray_ckpt.errors import CheckpointError
from ray_ckpt.process import events
from ray_ckpt.process.events import Event, History, Log
from ray_ckpt.snapshot import digests, modules, places
from ray_ckpt.snapshot.digests import ABSENT, FOLDER, REGULAR, Digests
from ray_ckpt.snapshot.inputs import Entry, Kind, is_watched
from ray_ckpt.snapshot.launch import Launch

_READS = (events.READ, events.UPDATED, events.RAN, events.LOADED)
_WRITES = (events.WROTE, events.MOVED)
_LIBRARY_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib")
_UNKNOWN = b"\xff" * 16  # a digest that nothing has


class InputsChanged(CheckpointError):
    """Something changed under the engine as it started. The next capture may well succeed."""

    cause = "inputs_changed"


def _changed(path: str) -> InputsChanged:
    return InputsChanged(
        f"{path} changed while the engine was starting, so a snapshot could be stale. "
        "A later start captures again."
    )


class Survey:
    def __init__(self, log: Log, launch: Launch) -> None:
        self._log, self._launch = log, launch
        self._noise = places.Noise(launch)
        self._hub = places.homes(launch)["hub"] + "/"
        self._own_code = set(places.own_code())
        writes = [(p, e) for p, history in log.paths.items() for e in history.events]
        self._made = {p for p, e in writes if e.what in (*_WRITES, events.LINKED, events.UPDATED)}
        self._moved = tuple(
            f"{p}/" for p, e in writes if e.what == events.MOVED and e.type == FOLDER
        )
        # The engine may have written a file under another name than it read it by.
        written = {p for p, e in writes if e.what in (*_WRITES, events.UPDATED)}
        found = filter(None, map(_stat, map(launch.outside, written)))
        self._written = {(info.st_dev, info.st_ino) for info in found}

    def entries(self, loaded: set[str], mapped: set[str]) -> list[Entry]:
        log = self._log
        # Mapped files may have been opened by the dynamic linker, which the log does not see.
        mapped = set(map(self._launch.inside, mapped))
        opened = (
            e for history in log.paths.values() for e in history.of(events.RAN, events.LOADED)
        )
        known = {(event.inode, event.changed) for event in opened}  # perhaps through a link
        for path in loaded | mapped:
            if path.startswith("/") and not log.paths[path].of(*_READS):
                self._add_loaded(path, set() if path in mapped else known)
        self._add_searches()
        found: list[Entry] = []
        files: list[tuple[str, Kind, list[Event]]] = []
        for path, history in list(log.paths.items()):
            if not history.events or (path not in mapped and self._is_ignored(path)):
                continue
            found += self._without_content(path, history)
            if file := self._file(path, history, path in mapped):
                files.append((path, *file))
        with Digests() as cache:
            hashed = cache.of([os.fsencode(self._launch.outside(path)) for path, _, _ in files])
            for (path, kind, reads), digest in zip(files, hashed, strict=True):
                found += self._with_content(path, kind, reads, digest)
        found += self._searched()
        return sorted(set(found))

    def _is_ignored(self, path: str) -> bool:
        folder, name = os.path.split(normal := os.path.normpath(path))
        if name.startswith("__init__.") and name.endswith(".so"):
            return not any(event.type for event in self._log.paths[path].events)
        return folder in self._own_code or self._noise(normal)

    def _is_made(self, path: str) -> bool:
        return path in self._made or path.startswith(self._moved)

    def _file(self, path: str, history: History, mapped: bool) -> tuple[Kind, list[Event]] | None:
        """How a file's content counts, and the reads that it must still agree with."""
        reads = [event for event in history.of(*_READS) if event.type == REGULAR]
        if not reads:
            return None
        written = history.of(*_WRITES) or path.startswith(self._moved)
        if mapped:  # CRIU takes it from the node, whoever made it
            return Kind.MAPPED, [] if written else reads
        if written:
            # The engine's own output is no input, unless the engine would have taken a file that
            # it found there, as with a download. Then what it left behind counts.
            if history.events[0].what in _WRITES and not self._was_missed(path):
                return None
            return Kind.DATA, []
        if history.of(events.UPDATED):
            # SQLite's index of its journal changes with every reader.
            is_index = path.endswith("-shm") and f"{path[:-4]}-wal" in self._log.paths
            return None if is_index else (Kind.DATA, [])
        if history.of(events.LINKED):
            return Kind.DATA, reads
        code = path.endswith((".py", ".pyc")) or history.of(events.RAN, events.LOADED)
        return (Kind.CODE if code and not path.startswith(self._hub) else Kind.DATA), reads

    def _was_missed(self, path: str) -> bool:
        if path.startswith(self._hub):
            return True
        while (path := os.path.dirname(path)) != "/":
            history = self._log.paths.get(path)
            if history and history.events and history.events[0].type == ABSENT:
                return True
        return False

    def _with_content(
        self, path: str, kind: Kind, reads: list[Event], digest: bytes | None
    ) -> Iterator[Entry]:
        outside = self._launch.outside(path)
        info = _stat(outside)
        if info is None or digest == digests.NOTHING:
            if kind != Kind.DATA:
                raise _changed(outside)
            if reads:  # it may stay away, but whatever comes in its place is not known to be equal
                yield from self._spelt(path, Kind.DATA, _UNKNOWN)
            elif self._log.paths[path].of(events.UPDATED):  # a journal, which must stay empty
                yield from self._spelt(path, Kind.SIZE)
            return
        # This look comes after the hashing, so it vouches for all the time since the first read.
        now = (info.st_ino, info.st_size, info.st_ctime_ns)
        changed = digest is None or any(
            (read.inode, read.size, read.changed) != now
            or (read.what == events.LOADED and self._log.began < read.changed <= read.time)
            for read in reads
        )
        if changed and (info.st_dev, info.st_ino) not in self._written:
            raise _changed(outside)
        kind = Kind.DATA if changed and kind == Kind.CODE else kind
        yield from self._spelt(path, kind, digest or _UNKNOWN, info.st_size)

    def _without_content(self, path: str, history: History) -> Iterator[Entry]:
        outside, made = self._launch.outside(path), self._is_made(path)
        if listings := [event for event in history.of(events.LISTED) if event.type == FOLDER]:
            digest, names = self._listing(path, listings[0])
            yield from self._spelt(path, Kind.LISTED, digest, 0, b"/".join(names) + b"\0")
        # A copy of the hub's cache may hold files where it had links: content is what counts.
        by_link = not history.of(*_READS) if path.startswith(self._hub) else not made
        for event in history.of(events.LINK, events.RESOLVED) if by_link else ():
            if event.what == events.LINK:
                if outside == path or outside not in self._launch.roots.values():
                    yield from self._spelt(path, Kind.LINK, detail=os.fsencode(event.target))
            elif event.target != os.path.normpath(path):
                yield from self._spelt(path, Kind.RESOLVED, detail=os.fsencode(event.target))
        if made:
            return
        first = history.events[0]
        if first.type == ABSENT and first.what != events.LINK:
            info = _stat(outside)
            if info is None:
                yield from self._spelt(path, Kind.MISSING)
            elif (info.st_dev, info.st_ino) not in self._written and not self._was_awaited(path):
                raise _changed(outside)
        elif first.type == REGULAR and not history.of(*_READS):
            yield from self._spelt(path, Kind.SIZE, _UNKNOWN, first.size)

    def _was_awaited(self, path: str) -> bool:
        """Whether the engine waited for a file or folder that another replica was fetching."""
        later = self._log.paths[path].events[1:]
        return path.startswith(self._hub) or any(event.type != ABSENT for event in later)

    def _listing(self, folder: str, listing: Event | None) -> tuple[bytes, list[bytes]]:
        """A folder's entries as the engine saw or made them, and their digest."""
        outside = self._launch.outside(folder)
        try:
            names = os.listdir(outside)
        except OSError:
            return _UNKNOWN, []
        info, since = _stat(outside), listing.time if listing else self._log.began
        if info is None or info.st_ctime_ns != (listing.changed if listing else 0):
            # File times lag behind the clock, so an entry near the limit counts as unseen.
            since = max(since - 10_000_000, listing.changed if listing else 0)
            names = [name for name in names if self._was_there(f"{folder}/{name}", since)]
        found = sorted(os.fsencode(name) for name in names if name != "__pycache__")
        return digests.digest_of_names(found), found

    def _was_there(self, path: str, moment: int) -> bool:
        history = self._log.paths.get(path)
        if self._is_made(path) or (history and history.events and history.events[0].type):
            return True
        try:
            return os.lstat(self._launch.outside(path)).st_ctime_ns <= moment
        except OSError:
            return False

    def _add_loaded(self, path: str, known: set[tuple[int, int]]) -> None:
        info = _stat(self._launch.outside(path))
        if path.endswith(" (deleted)"):
            path = path.removesuffix(" (deleted)")
            unknown = not self._log.paths[path].of(*_READS) and not self._is_made(path)
            if unknown and places.is_library(path) and not self._is_ignored(path):
                raise _changed(path)
        elif info and stat.S_ISREG(info.st_mode) and (info.st_ino, info.st_ctime_ns) not in known:
            stamp = (REGULAR, info.st_ino, info.st_size, info.st_ctime_ns)
            history = self._log.paths[path]
            history.events.append(Event(events.LOADED, *stamp, 0, time.time_ns(), "", path, ""))
            history.spellings.add(path)

    def _add_searches(self) -> None:
        """Where the dynamic linker has looked, unseen."""
        log, env = self._log, self._launch.env
        loaded = {os.path.basename(p) for p, h in log.paths.items() if h.of(events.LOADED)}
        asked = log.names[events.LIBRARY]
        for folders, names in (
            (env.get("LD_LIBRARY_PATH", "").split(":"), loaded | asked),
            (_LIBRARY_FOLDERS, asked),
        ):
            for folder in folders:
                if folder.startswith("/") and names:
                    log.searched[self._launch.inside(os.path.normpath(folder))] |= names

    def _searched(self) -> Iterator[Entry]:
        on_path = set(map(self._launch.inside, modules.search_path(self._launch)))
        for folder, patterns in self._log.searched.items():
            if not patterns or self._noise(os.path.normpath(folder)) or folder in self._own_code:
                continue
            watched = set(map(os.fsencode, patterns))
            digest, names = self._listing(folder, self._log.searched_at.get(folder))
            if folder in on_path:
                # Inputs.modules follows these names along sys.path, from how it is now.
                self._refuse_new_modules(folder, set(names), watched)
                watched = {name for name in watched if not name.endswith(b".*")}
            if not places.is_installed(f"{folder}/", self._launch):
                digest = _UNKNOWN  # unrelated entries must not tell two candidates apart
            if watched:
                known = b"/".join(name for name in names if is_watched(name, watched))
                detail = known + b"\0" + b"/".join(sorted(watched))
                yield Entry(os.fsencode(folder), Kind.SEARCHED, digest, 0, detail)

    def _refuse_new_modules(self, folder: str, seen: set[bytes], watched: set[bytes]) -> None:
        outside = self._launch.outside(folder)
        for name in os.listdir(os.fsencode(outside)) if os.path.isdir(outside) else ():
            if name not in seen and is_watched(name, watched):
                raise _changed(f"{outside}/{os.fsdecode(name)}")

    def _spelt(
        self, path: str, kind: Kind, digest: bytes = _UNKNOWN, size: int = 0, detail: bytes = b""
    ) -> Iterator[Entry]:
        digest = digests.NOTHING if kind == Kind.MISSING else digest
        for spelling in {path} if kind == Kind.MAPPED else self._log.paths[path].spellings:
            yield Entry(os.fsencode(spelling), kind, digest, size, detail)


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None
