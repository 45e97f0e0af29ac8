"""Parses the log that native/trace and inside/log.py write, and groups its events by path."""

import os
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.snapshot.launch import ROOTS_DIR, RUN_DIR

# The kinds of event and their flags. native/trace/trace.h explains each one.
BEGAN, READ, UPDATED, APPENDED, WROTE, MOVED, LINKED = b"B", b"R", b"U", b"J", b"W", b"M", b"H"
MADE, REMOVED, ENTERED, ASKED, LOOKED, MISSED = b"V", b"D", b"C", b"a", b"S", b"T"
LISTED, LINK, RESOLVED, RAN, LOADED = b"L", b"K", b"Z", b"X", b"Y"
PROGRAM, LIBRARY, ARGUMENT, CONNECTED, LISTENED = b"Q", b"O", b"G", b"N", b"A"
CLEANED = b"c"
SCANNED_BY = b"d"
FROM_FD, CREATED, EXCLUSIVE, DENIED, CREATES = 1, 2, 4, 8, 16
WITNESSED = b"w"  # a read that only the kernel reported, some time after it happened (witness.py)

READS = (READ, UPDATED, RAN, LOADED, WITNESSED)
CHANGES = (UPDATED, APPENDED, WROTE, MOVED, LINKED, MADE, REMOVED)

_DISTRIBUTIONS = ("*.dist-info", "*.egg-info", "*.egg-link", "*.egg")
_NETWORK_EVENTS = (CONNECTED, LISTENED, python_log.REQUEST_BEGAN, python_log.REQUEST_ENDED)
ABOUT_SERVERS = (*_NETWORK_EVENTS, python_log.FETCHED)  # all that `network.servers` needs
# The names in these events may look like paths, but are not accesses to files.
_TEXT_EVENTS = (python_log.KEPT_PATH, python_log.KEPT_NAME, python_log.SCANNED, SCANNED_BY)


class Event(NamedTuple):
    what: bytes  # the kind of event
    # The next six fields describe the file at that moment. `type` is 0 if it was absent.
    type: int = 0  # digests.REGULAR, FOLDER or SPECIAL
    inode: int = 0  # for a connection, the id of the thread
    size: int = 0
    changed: int = 0  # ctime, in nanoseconds
    device: int = 0
    mode: int = 0
    flags: int = 0
    pid: int = 0
    time: int = 0
    base: str = ""  # the folder at which a relative `name` starts
    name: str = ""  # a path, or the name of a variable, a program or the like
    target: str = ""  # a link's target, or the library that made a connection

    @property
    def stamp(self) -> tuple[int, int, int]:
        return self.inode, self.size, self.changed


class PrivateShm(NamedTuple):
    """Describes the sandbox's own /dev/shm, which also contains the engine's temporary folder."""

    device: int
    shared: list[str]  # the folders of the host's /dev/shm that are mounted in it
    temporary: str
    host_temporary: str


@dataclass
class History:
    """The events on one path, in order."""

    events: list[Event] = field(default_factory=list)
    spellings: set[str] = field(default_factory=set)  # as given: absolute, or "./name"

    def of(self, *kinds: bytes) -> list[Event]:
        return [event for event in self.events if event.what in kinds]


@dataclass
class Run:
    """One run of a program that loaded the preloaded library."""

    path: str = ""
    is_recorded_python: bool = False
    was_replaced: bool = False  # it went on to execute another program
    read: set[str] = field(default_factory=set)
    looked_at: set[str] = field(default_factory=set)


class Log:
    """The parsed log. Paths are as the sandbox sees them."""

    def __init__(
        self,
        data: bytes,
        cwd: str,
        private: PrivateShm | None = None,
        only: Container[bytes] | None = None,
    ) -> None:
        """With `only`, all other kinds of event are skipped, which is far quicker."""
        self.cwd = cwd
        self._private = private
        self._own_files: set[str] = set()  # the files that the engine made in the private /dev/shm
        self._own_links: tuple[str, ...] = ()
        # Relative paths move with the launch's working folder, until a process changes its folder
        # by an absolute path.
        self._follows_cwd = True
        # For each file that the engine made in the private /dev/shm, its path without a sandbox.
        self.temporary_names: set[bytes] = set()
        self.arguments: set[tuple[str, str]] = set()  # each child's working folder and argument
        self.settings: set[tuple[str, str]] = set()  # as in recorded.Variables
        self.pickled_sources: set[str] = set()  # see pickled_sources.py
        self.began = 0  # when the first process started
        self.paths: dict[str, History] = defaultdict(History)
        self.names: dict[bytes, set[str]] = defaultdict(set)  # events with no path, by their kind
        # For each folder that was searched, patterns for the entries that would now be found.
        self.searched: dict[str, set[str]] = defaultdict(set)
        self.listed: set[tuple[int, int]] = set()  # the device and inode of every listed folder
        # The device, inode and PID of each listing by which a compiler found its temporary files.
        self.cleanups: set[tuple[int, int, int]] = set()
        self.searched_at: dict[str, Event] = {}  # the first listing of each searched folder
        self.network: list[Event] = []  # in the order in which they happened
        self.runs: list[Run] = []
        self._running: dict[int, Run] = {}  # by PID
        # By PID and folder: whether the next listing is for an import, or for package metadata.
        self._purposes: dict[tuple[int, str], list[bytes]] = defaultdict(list)
        # A starting Python lists folders before the recorder runs in it. So a process's listings
        # wait here until we know whether it is Python, in which case they are module searches.
        early: dict[int, list[Event]] = {}
        for event in _events(data, only):
            self._add_to_run(event)
            if event.what == LISTED:
                self.listed.add((event.device, event.inode))
            if event.what == BEGAN:
                self.began = self.began or event.time
                for listing in early.pop(event.pid, ()):
                    self._add_path(listing)
                early[event.pid] = []
            elif event.what == python_log.STARTED:
                for listing in early.pop(event.pid, ()):
                    is_site = listing.name.endswith("-packages")
                    self._add_search(listing, *(["*.pth"] if is_site else []))
            elif event.what == LISTED and event.pid in early:
                early[event.pid].append(event)
            else:
                self._add(event)
        for listings in early.values():
            for listing in listings:
                self._add_path(listing)

    def add(self, path: str, event: Event) -> None:
        """Add an event that was discovered after the log was written."""
        self.paths[path].events.append(event)
        self.paths[path].spellings.add(path)

    def _add_to_run(self, event: Event) -> None:
        run = self._running.get(event.pid)
        if event.what == BEGAN:
            if run:
                run.was_replaced = True
            self._running[event.pid] = Run()
            self.runs.append(self._running[event.pid])
        elif run is None:
            return
        elif event.what == python_log.STARTED:
            run.is_recorded_python = True
        elif event.what == RAN and not run.path:
            run.path = tidy(os.path.join(event.base, event.name))
        elif event.what in (READ, LOOKED, LISTED) and event.type and not run.is_recorded_python:
            paths = run.read if event.what == READ else run.looked_at
            paths.add(tidy(os.path.join(event.base, event.name)))

    def _add(self, event: Event) -> None:
        what = event.what
        if what in _NETWORK_EVENTS:
            self.network.append(event)
        elif what in _TEXT_EVENTS:
            self.names[what].add(event.name)
        elif what in (python_log.FOR_IMPORT, python_log.FOR_METADATA):
            self._purposes[event.pid, event.name].append(what)
        elif what == python_log.PICKLED_SOURCE:
            # If the engine has used the file already, it has loaded the code from there itself.
            if event.name.startswith("/") and tidy(event.name) not in self.paths:
                self.pickled_sources.add(tidy(event.name))
        elif what == CLEANED:
            self.cleanups.add((event.device, event.inode, event.pid))
        elif what == ARGUMENT:
            self.arguments.add((stable(event.base), event.name))
        elif what == python_log.SETTING:
            self.settings.add((event.name, event.base))
        elif what == python_log.SEARCHED:
            self.searched[tidy(os.path.join(self.cwd, event.base))].add(f"{event.name}.*")
        elif what == LISTED and (purposes := self._purposes.get((event.pid, event.name))):
            for_metadata = purposes.pop() == python_log.FOR_METADATA
            self._add_search(event, *(_DISTRIBUTIONS if for_metadata else ()))
        elif event.base or event.name.startswith("/"):
            self._add_path(event)
        else:
            self.names[what].add(event.name)

    def _add_search(self, listing: Event, *watched: str) -> None:
        folder = tidy(os.path.join(listing.base, listing.name))
        self.searched[folder].update(watched)
        self.searched_at.setdefault(folder, listing)

    def _add_path(self, event: Event) -> None:
        path = tidy(os.path.join(event.base, event.name))
        if path.startswith("/dev/shm/"):
            if not (found := self._on_host(path, event)):
                return
            path, event = found
        if event.what == LOOKED and event.type and path.endswith(".py"):
            event = event._replace(what=READ)  # Python may read cached bytecode in its place
        relative = bool(event.base) and not event.flags & FROM_FD and self._follows_cwd
        relative &= f"{stable(event.base)}/".startswith(f"{self.cwd.rstrip('/')}/")
        if event.what == ENTERED and not relative:
            self._follows_cwd = False
        relative &= not event.base.startswith("/dev/shm/") or self.cwd.startswith("/dev/shm/")
        history = self.paths[path]
        history.events.append(event)
        rest = path.removeprefix(self.cwd).lstrip("/")
        history.spellings.add(f"./{rest or '.'}" if relative else path)

    def _on_host(self, path: str, event: Event) -> tuple[str, Event] | None:
        """Translate an event in /dev/shm to the path that a start without a sandbox would use.

        Returns None if the event concerns only the engine's private files.
        """
        private = self._private
        if path.startswith(f"{ROOTS_DIR}/.shm/"):
            return path.replace(f"{ROOTS_DIR}/.shm", "/dev/shm", 1), event
        if not private or path.startswith(f"{RUN_DIR}/") or path.split("/")[3] in private.shared:
            return path, event
        if path in self._own_files or path.startswith(self._own_links):
            return None
        is_private = event.type and event.device == private.device
        on_host = path
        if f"{path}/".startswith(f"{private.temporary}/"):
            on_host = private.host_temporary + path.removeprefix(private.temporary)
        if event.what in (LINKED, MOVED, REMOVED) or (is_private and event.what in CHANGES):
            if event.what != MADE:  # the host's files still appear in a folder that the engine made
                self._own_files.add(path)
            self.temporary_names.add(os.fsencode(on_host))
            if event.what == LINKED:
                self._own_links += (f"{path}/",)
            return None
        if event.what == RESOLVED or (is_private and event.what != LISTED):
            return None
        return on_host, Event(MISSED) if is_private and not os.path.isdir(on_host) else event


def _events(data: bytes, only: Container[bytes] | None) -> Iterator[Event]:
    at = 0
    while at + python_log.HEADER.size <= len(data):
        what, kind, *numbers = python_log.HEADER.unpack_from(data, at)
        at += python_log.HEADER.size
        if only is not None and what not in only:
            at += sum(numbers[:3])
            continue
        texts = []
        for length in numbers[:3]:  # the lengths of base, name and target
            texts.append(os.fsdecode(data[at : at + length]))
            at += length
        yield Event(what, kind, *numbers[3:], *texts)


def tidy(path: str) -> str:
    """Like normpath, but keeps "..", which cannot be cancelled after a symbolic link."""
    return stable("/" + "/".join(part for part in path.split("/") if part not in ("", ".")))
