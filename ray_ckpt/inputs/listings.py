"""Works out which entries a folder had when the engine listed it, or searched it for code.

The log says only that a folder was listed, so the entries are derived from the current ones.
"""

import functools
import os
from collections.abc import Iterator

from ray_ckpt.inputs import digests, events, modules, places
from ray_ckpt.inputs.check import is_watched
from ray_ckpt.inputs.errors import changed
from ray_ckpt.inputs.events import Event, Log
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.own_code import is_covered_by_key
from ray_ckpt.inputs.recorded import UNKNOWN, FileInput, Kind
from ray_ckpt.snapshot.launch import Launch

_LIBRARY_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib")


class Listings:
    def __init__(self, log: Log, launch: Launch, exclusions: Exclusions) -> None:
        self._log = log
        self._launch = launch
        self._exclusions = exclusions
        self._changed: dict[str, set[str]] = {}  # by folder, the paths that the engine changed
        for path, history in log.paths.items():
            if history.of(*events.CHANGES):
                self._changed.setdefault(os.path.dirname(path), set()).add(path)

    def now(self, folder: str) -> list[bytes]:
        try:
            return digests.names_in(os.fsencode(self._launch.outside(folder)))
        except OSError:
            return []

    def as_listed(self, folder: str, listing: Event) -> list[bytes]:
        """The entries at the time of `listing`, even if the engine or others changed them later."""
        names = set(self._as_found(folder, listing))
        for path in self._changed.get(folder, ()):
            history = self._log.paths[path]
            name = os.fsencode(os.path.basename(path))
            before = [event for event in history.events if event.time <= listing.time]
            after = history.events[len(before) :]
            if after and not _existed_before(after[0], before):
                names.discard(name)
            elif after and name != b"__pycache__":
                names.add(name)
        return sorted(names)

    def _as_found(self, folder: str, listing: Event | None) -> list[bytes]:
        """The current entries, without those that another process has added since the listing."""
        names = self.now(folder)
        info = places.status(self._launch.outside(folder))
        if info is None or (listing and info.st_ctime_ns == listing.changed):
            return names
        # File times lag behind the clock, so an entry from the last 10 ms counts as added later.
        since = listing.time if listing else self._log.began
        since = max(since - 10_000_000, listing.changed if listing else 0)
        if info.st_ctime_ns <= since:
            return names
        return [name for name in names if self._was_there(f"{folder}/{os.fsdecode(name)}", since)]

    def lost_entries(self, folder: str, listing: Event) -> bool:
        """Whether another process has removed an entry since the listing.

        That is assumed if the folder has changed, but neither the engine nor a new entry explains
        it.
        """
        outside = self._launch.outside(folder)
        info = places.status(outside)
        if not info or info.st_ino != listing.inode or info.st_ctime_ns == listing.changed:
            return False
        if folder in self._changed or info.st_mtime_ns < info.st_ctime_ns:
            return False
        entries = (places.status(f"{outside}/{name}", follow=False) for name in os.listdir(outside))
        return all(entry and entry.st_ctime_ns <= listing.changed for entry in entries)

    def _was_there(self, path: str, moment: int) -> bool:
        history = self._log.paths.get(path)
        if history and history.events and (history.events[0].type or history.of(*events.CHANGES)):
            return True
        info = places.status(self._launch.outside(path), follow=False)
        if info is None:
            return False
        if info.st_ctime_ns <= moment:
            return True
        # A new entry, such as __pycache__, gives an old folder a new ctime and an equal mtime.
        # Such a folder counts as old if the engine found an old file in it.
        return info.st_ctime_ns == info.st_mtime_ns and self._has_found_old_file_in(path, moment)

    def _has_found_old_file_in(self, folder: str, moment: int) -> bool:
        """Whether the engine found something in this folder that is as old as `moment`."""
        return self._oldest_found.get(folder, moment + 1) <= moment

    @functools.cached_property
    def _oldest_found(self) -> dict[str, int]:
        """For each folder, the earliest ctime of what the engine found anywhere below it."""
        oldest: dict[str, int] = {}
        for path, history in self._log.paths.items():
            if history.events and (first := history.events[0]).type:
                for folder in places.ancestors(path):
                    oldest[folder] = min(oldest.get(folder, first.changed), first.changed)
        return oldest

    def _add_library_searches(self) -> None:
        """Add the folders that the dynamic linker searched, which no hook can observe."""
        log = self._log
        loaded = {os.path.basename(p) for p, h in log.paths.items() if h.of(events.LOADED)}
        asked = log.names[events.LIBRARY]
        library_path = self._launch.env.get("LD_LIBRARY_PATH", "").split(":")
        for folders, names in ((library_path, loaded | asked), (_LIBRARY_FOLDERS, asked)):
            for folder in folders:
                if folder.startswith("/") and names:
                    log.searched[self._launch.inside(os.path.normpath(folder))] |= names

    def searched(self) -> Iterator[FileInput]:
        """Yield an input for each searched folder in which a new entry could change the result."""
        self._add_library_searches()
        on_path = set(map(self._launch.inside, modules.search_path(self._launch)))
        for folder, patterns in self._log.searched.items():
            is_exempt = self._exclusions.is_exempt_location(os.path.normpath(folder))
            if is_exempt or is_covered_by_key(folder) or not patterns:
                continue
            watched = set(map(os.fsencode, patterns))
            names = self._as_found(folder, self._log.searched_at.get(folder))
            digest = digests.digest_of_names(names)
            if folder in on_path:
                # Modules on sys.path are checked through Inputs.modules. That is computed from the
                # current entries, so none may have appeared since the search.
                self._refuse_new_modules(folder, set(names), watched - {b"*"})
                watched = {name for name in watched if not name.endswith(b".*")}
            if not places.is_installed(f"{folder}/", self._launch, self._exclusions):
                digest = UNKNOWN  # or unrelated entries would make equivalent snapshots differ
            if watched:
                known = b"/".join(name for name in names if is_watched(name, watched))
                detail = known + b"\0" + b"/".join(sorted(watched))
                yield FileInput(os.fsencode(folder), Kind.SEARCHED, digest, 0, detail)

    def _refuse_new_modules(self, folder: str, seen: set[bytes], watched: set[bytes]) -> None:
        outside = self._launch.outside(folder)
        for name in os.listdir(os.fsencode(outside)) if os.path.isdir(outside) else ():
            if name not in seen and is_watched(name, watched):
                raise changed(f"{outside}/{os.fsdecode(name)}")


def _existed_before(event: Event, earlier: list[Event]) -> bool:
    """Whether the path existed just before `event`, given the `earlier` events on it."""
    if event.what == events.MOVED:
        return bool(earlier and earlier[-1].type)
    if event.what == events.REMOVED:
        return not event.flags & events.DENIED
    return bool(event.type) and not event.flags & events.CREATED
