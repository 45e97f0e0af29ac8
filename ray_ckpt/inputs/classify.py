"""Sorts the paths in the log into inputs, outputs and exempt files, and hashes their content."""

import os
import stat
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from ray_ckpt.inputs import digests, events, modules, places, written
from ray_ckpt.inputs.digests import ABSENT, FOLDER, REGULAR, Digests
from ray_ckpt.inputs.errors import changed
from ray_ckpt.inputs.events import Event, History, Log
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.inputs.links import links_on_the_way
from ray_ckpt.inputs.listings import Listings
from ray_ckpt.inputs.necessity import Necessity
from ray_ckpt.inputs.own_code import is_covered_by_key
from ray_ckpt.inputs.recorded import (
    CHECKED,
    DENIED,
    IGNORED,
    NEEDED,
    NOTHING,
    UNKNOWN,
    Excluded,
    FileInput,
    Kind,
    Output,
)
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch

_MAX_EXCLUDED = 100  # the most files listed for each reason; a compile cache has thousands


@dataclass
class Classifier:
    """After `run`, the results are in `entries` (the inputs), `outputs` and `excluded`."""

    _log: Log
    _launch: Launch
    _copies: str  # the folder in which native/trace saved files before the engine changed them
    _exclusions: Exclusions
    _necessity: Necessity
    # Replaces the exemption of some paths: with a reason, or with None for an input.
    _overrides: Mapping[str, str | None]
    _reasons: Counter[str] = field(default_factory=Counter)
    # The files to hash, each with the reads whose stamps must still match the file.
    _files: list[tuple[str, Kind, list[Event]]] = field(default_factory=list)
    entries: set[FileInput] = field(default_factory=set)
    outputs: dict[str, Output] = field(default_factory=dict)  # by path
    excluded: dict[str, Excluded] = field(default_factory=dict)

    def run(self, loaded: set[str], mapped: set[str]) -> None:
        """`loaded` has the libraries that the engine loaded, and `mapped` the files it maps now."""
        log = self._log
        launch = self._launch
        # Mapped files may have been opened by the dynamic linker, which the log does not see.
        mapped = {stable(launch.inside(path)) for path in mapped}
        runs = (e for history in log.paths.values() for e in history.of(events.RAN, events.LOADED))
        known = {(event.inode, event.changed) for event in runs}  # by inode, as links rename them
        logged = (events.READ, events.RAN, events.LOADED)
        for path in {*map(stable, loaded), *mapped}:
            if path.startswith("/") and not log.paths[path].of(*logged):
                self._add_loaded(path, set() if path in mapped else known)
        written.add_indirect_changes(log, launch)
        self._written = written.Outputs(log, launch)
        self._listings = Listings(log, launch, self._exclusions)
        self._made = {
            (e.device, e.inode) for h in log.paths.values() for e in h.of(*events.CHANGES)
        }
        # These folders need no record: they move with the launch, or contain a recorded path.
        present = [path for path, it in log.paths.items() if any(e.type for e in it.events)]
        self._anchors = places.with_ancestors(modules.movable_folders(launch))
        self._implied = {*self._anchors, *(up for it in present for up in places.ancestors(it))}
        for path, history in list(log.paths.items()):
            if path in mapped:  # CRIU maps the node's file, even if the engine made it
                reads = [] if history.of(*events.CHANGES) else _reads(history.events)
                self._files.append((path, Kind.MAPPED, reads))
            elif history.events and not self._exclude(path, history):
                self._add(path, history)
        self._add_digests()
        self.entries.update(self._listings.searched())

    def _exclude(self, path: str, history: History) -> bool:
        """Whether the path is exempt. If it was read, also add it to `excluded` with the reason."""
        normal = os.path.normpath(path)
        exists = any(event.type for event in history.events)
        name = os.path.basename(normal)
        # Python looks for a compiled __init__ in every package that it imports.
        is_import_probe = name.startswith("__init__.") and name.endswith(".so") and not exists
        if is_covered_by_key(normal) or is_import_probe:
            return True
        changes = bool(history.of(*events.CHANGES))
        is_written = changes or os.fsencode(path) in self._log.temporary_names
        # A log file is an ordinary input if the engine read lines that it had before the start.
        is_written &= not any(read.size for read in _reads(written.before_replacement(history)))
        why = self._exclusions.why(normal, written=is_written, code=_is_code(path, history))
        why = why if why == IGNORED else self._overrides.get(normal, why)
        if why and _reads(history.events) and "/__pycache__/" not in path:
            self._reasons[why] += 1
            if self._reasons[why] <= _MAX_EXCLUDED:
                self.excluded[path] = Excluded("file", os.fsencode(min(history.spellings)), why)
        # SQLite's shared-memory index of its write-ahead log changes with every reader.
        is_index = changes and path.endswith("-shm") and f"{path[:-4]}-wal" in self._log.paths
        return bool(why) or is_index

    def _add(self, path: str, history: History) -> None:
        self._add_links(path, history)
        if listings := [event for event in history.of(events.LISTED) if event.type == FOLDER]:
            self._add_listing(path, history, listings[0])
        prior = written.before_replacement(history)
        if _reads(prior) and any(event.flags & events.CREATES for event in prior):
            self._put(path, Kind.PRESENT)
        if history.of(*events.CHANGES):
            return self._add_changed(path, history)
        first = history.events[0]
        reads = _reads(history.events)
        if first.type == ABSENT and not history.of(events.LINK):
            self._add_missed(path, history)
        if reads:
            code = _is_code(path, history) and not places.in_hub(path)
            self._files.append((path, Kind.CODE if code else Kind.DATA, reads))
        elif first.type == REGULAR and history.of(events.LOOKED):
            self._add_examined(path, history)
        elif first.type == FOLDER and not places.is_system(path):
            if path not in self._anchors and self._necessity.was_checked(path):
                self._put(path, Kind.FOLDER, detail=CHECKED)
            elif not (listings or path in self._implied):
                self._put(path, Kind.FOLDER)
        self._add_permissions(path, history)

    def _add_examined(self, path: str, history: History) -> None:
        """Record a file that was examined with stat, but not read.

        Its content counts, because a program may decide by the file's time whether to read it. For
        installed software, hub files and unreadable files, the size is enough.
        """
        readable = os.access(self._launch.outside(path), os.R_OK)
        if readable and not (places.is_software(path, self._launch) or places.in_hub(path)):
            self._files.append((path, Kind.EXAMINED, history.of(events.LOOKED)))
        else:
            self._put(path, Kind.SIZE, size=history.events[0].size)

    def _add_links(self, path: str, history: History) -> None:
        """Record the links whose targets the engine saw. For a plain read, only content counts."""
        found = {(path, stable(event.target)) for event in history.of(events.LINK)}
        # After chdir or opening a folder, the log has only real paths, so record the links now.
        for event in history.of(events.ENTERED, events.RESOLVED, events.READ):
            resolved = event.what == events.RESOLVED or event.type == FOLDER
            if resolved and (links := set(links_on_the_way(path, self._launch))):
                info = places.status(self._launch.outside(path))
                if info and info.st_ino != event.inode and not history.of(*events.CHANGES):
                    raise changed(self._launch.outside(path))
                found |= links
        for link, target in found:
            seen = self._log.paths.get(link, History())
            # A copy of the hub's cache may have plain files in place of its links.
            by_content = places.in_hub(link) and _reads(seen.events)
            is_root = os.path.dirname(link) == ROOTS_DIR
            if not (by_content or is_root or link.endswith("/..data") or seen.of(*events.CHANGES)):
                for spelling in seen.spellings or {link}:
                    entry = FileInput(
                        os.fsencode(spelling), Kind.LINK, UNKNOWN, 0, os.fsencode(target)
                    )
                    self.entries.add(entry)

    def _add_listing(self, path: str, history: History, listing: Event) -> None:
        if history.of(events.REMOVED) or self._written.is_download(path):
            names = self._listings.now(path)  # it was listed to be emptied, or was filled later
        elif self._listings.lost_entries(path, listing):
            raise changed(self._launch.outside(path))
        else:
            names = self._listings.as_listed(path, listing)
        if os.path.isdir(self._launch.outside(path)) or not history.of(events.REMOVED):
            digest = digests.digest_of_names(names)
            self._put(path, Kind.LISTED, digest, detail=b"/".join(names) + b"\0")

    def _add_missed(self, path: str, history: History) -> None:
        """Record a path that was absent. Raises InputsChanged if it has appeared unnoticed."""
        outside = self._launch.outside(path)
        info = places.status(outside)
        if info is None:
            self._put(path, Kind.MISSING, NOTHING)
        elif (info.st_dev, info.st_ino) not in self._made and not places.in_hub(path):
            # The engine may have waited for another process to fetch the file.
            was_seen_later = any(event.type for event in history.events)
            if not was_seen_later:
                raise changed(outside)

    def _add_permissions(self, path: str, history: History) -> None:
        if places.is_system(path) or places.in_hub(path):
            return
        code = _is_code(path, history)
        for event in history.events:
            if event.what == events.ASKED:
                denied = DENIED if event.flags & events.DENIED else 0
                self._put(path, Kind.ACCESS, size=event.mode | denied)
            elif event.what == events.RAN and event.type == REGULAR and not places.is_library(path):
                allowed = os.access(self._launch.outside(path), os.X_OK)
                self._put(path, Kind.ACCESS, size=os.X_OK | (0 if allowed else DENIED))
            elif event.what == events.LOOKED and event.type == REGULAR and not code:
                self._put(path, Kind.MODE, size=event.mode & 0o700)

    def _add_changed(self, path: str, history: History) -> None:
        """Record a path that the engine created, wrote to or removed."""
        prior = written.before_replacement(history)
        info = places.status(self._launch.outside(path), follow=False)
        if self._written.is_download(path):
            if _reads(history.events) and os.path.isfile(self._launch.outside(path)):
                self._files.append((path, Kind.DATA, []))
        elif _reads(prior):  # the engine read the old content, so that is an input
            opens = [event for event in prior if event.what == events.APPENDED]
            self._files.append((path, Kind.DATA, opens + _reads(prior)))
            self._add_permissions(path, History(prior))
        elif info is None:
            if history.of(events.UPDATED):
                self._put(path, Kind.EMPTY)
            elif prior or history.events[0].what == events.REMOVED:
                self._put(path, Kind.MISSING, NOTHING)
        else:
            # If the engine wrote through a link that it did not make, the output is the target.
            through = stat.S_ISLNK(info.st_mode) and not history.of(events.LINKED, events.MOVED)
            info = places.status(self._launch.outside(path)) if through else info
            if info and (output := self._written.describe(path, info)):
                self.outputs[path] = output

    def _add_digests(self) -> None:
        """Hash the inputs, outputs and ignored files, and list the folders that contain data."""
        outputs = [path for path, output in self.outputs.items() if output.kind == "file"]
        ignored = [path for path, it in self.excluded.items() if it.why == IGNORED]
        paths = [*outputs, *ignored, *(path for path, _, _ in self._files)]
        with Digests() as cache:
            found = cache.of([os.fsencode(self._launch.outside(path)) for path in paths])
            hashed = {path: digest or UNKNOWN for path, digest in zip(paths, found, strict=True)}
            for path, kind, reads in self._files:
                self._add_content(path, kind, reads, hashed[path], cache)
        for path in outputs:
            self.outputs[path] = replace(self.outputs[path], detail=hashed[path])
        for path in ignored:
            self.excluded[path] = replace(self.excluded[path], digest=hashed[path])
        data = (path for path, kind, _ in self._files if kind == Kind.DATA)
        folders = {
            (os.path.dirname(path), os.path.dirname(spelling))
            for path in data
            for spelling in self._log.paths[path].spellings
            if not places.is_system(path)
        }
        for folder, spelling in folders:
            names = b"/".join(self._listings.now(folder))
            spelt = os.fsencode("./." if spelling == "." else spelling)
            self.entries.add(FileInput(spelt, Kind.NEIGHBOURS, UNKNOWN, 0, names))

    def _add_content(
        self, path: str, kind: Kind, reads: list[Event], digest: bytes, cache: Digests
    ) -> None:
        """Record a file's digest. Raises InputsChanged unless that is the content that was read."""
        history = self._log.paths[path]
        outside = self._launch.outside(path)
        by_engine = bool(history.of(*events.CHANGES))
        # This stat comes after the hashing, so it shows any change since the first read.
        info = places.status(outside)
        if info is None or digest == NOTHING:
            if history.of(events.UPDATED) and not any(read.size for read in reads):
                self._put(path, Kind.EMPTY)
            elif kind not in (Kind.DATA, Kind.EXAMINED) or by_engine:
                raise changed(outside, by_engine)
            else:
                # Another process removed it. No digest matches UNKNOWN, so a new file is a change.
                size = max((read.size for read in reads), default=0)
                self._put(path, kind, UNKNOWN, detail=self._detail(path, kind, size))
            return
        for read in reads:
            # These events were stamped some time after the read, so a change during the start may
            # have come after the read.
            late = read.what in (events.LOADED, events.WITNESSED)
            late &= (read.device, read.inode) not in self._made
            if late and self._log.began < read.changed <= read.time:
                raise changed(outside)
            if read.stamp != (info.st_ino, info.st_size, info.st_ctime_ns):
                # The file was touched or rewritten. That is harmless if its old content is equal.
                copy = f"{self._copies}/old-{read.inode:016x}-{read.changed:016x}"
                if cache.of([os.fsencode(copy)]) != [digest]:
                    raise changed(outside, by_engine)
        if digest == UNKNOWN:
            raise changed(outside, by_engine)
        self._put(path, kind, digest, info.st_size, self._detail(path, kind, info.st_size))

    def _detail(self, path: str, kind: Kind, size: int) -> bytes:
        """NEEDED for a data file that a cold start could not do without, and otherwise nothing."""
        if kind != Kind.DATA or places.is_system(path):
            return b""
        is_needed = self._written.is_download(path) and not places.in_hub(path)
        return NEEDED if is_needed or self._necessity.is_needed(path, size) else b""

    def _add_loaded(self, path: str, known: set[tuple[int, int]]) -> None:
        """Add to the log a library or mapped file that it lacks, unless its stamp is `known`."""
        info = places.status(self._launch.outside(path))
        if path.endswith(" (deleted)"):
            path = path.removesuffix(" (deleted)")
            unknown = not self._log.paths[path].of(*events.READS, *events.CHANGES)
            if (
                unknown
                and places.is_library(path)
                and not self._exclusions.is_exempt_location(path)
            ):
                raise changed(path)
        elif info and stat.S_ISREG(info.st_mode) and (info.st_ino, info.st_ctime_ns) not in known:
            stamp = info.st_ino, info.st_size, info.st_ctime_ns, info.st_dev
            self._log.add(path, Event(events.LOADED, REGULAR, *stamp, time=time.time_ns()))

    def _put(
        self, path: str, kind: Kind, digest: bytes = UNKNOWN, size: int = 0, detail: bytes = b""
    ) -> None:
        for spelling in {path} if kind == Kind.MAPPED else self._log.paths[path].spellings:
            self.entries.add(FileInput(os.fsencode(spelling), kind, digest, size, detail))


def _reads(some: list[Event]) -> list[Event]:
    return [event for event in some if event.what in events.READS and event.type == REGULAR]


def _is_code(path: str, history: History) -> bool:
    return path.endswith((".py", ".pyc")) or bool(history.of(events.RAN, events.LOADED))
