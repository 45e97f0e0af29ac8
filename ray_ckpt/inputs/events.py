"""Reads the log that native/trace and the recorder write, into a history for each path."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_ckpt.inputs.inside import log as recorder
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.snapshot.launch import ROOTS_DIR, RUN_DIR

# As in native/trace/trace.h.
BEGAN, READ, UPDATED, APPENDED, WROTE, MOVED, LINKED = b"B", b"R", b"U", b"J", b"W", b"M", b"H"
MADE, REMOVED, ENTERED, ASKED, LOOKED, MISSED = b"V", b"D", b"C", b"a", b"S", b"T"
LISTED, LINK, RESOLVED, RAN, LOADED = b"L", b"K", b"Z", b"X", b"Y"
PROGRAM, LIBRARY, ARGUMENT, CONNECTED, LISTENED = b"Q", b"O", b"G", b"N", b"A"
FROM_FD, CREATED, EXCLUSIVE, DENIED, CREATES = 1, 2, 4, 8, 16
WITNESSED = b"w"  # a read that only the kernel reported, some time after it

READS = (READ, UPDATED, RAN, LOADED, WITNESSED)
CHANGES = (UPDATED, APPENDED, WROTE, MOVED, LINKED, MADE, REMOVED)

_DISTRIBUTIONS = ("*.dist-info", "*.egg-info", "*.egg-link", "*.egg")
_OF_NETWORK = (CONNECTED, LISTENED, recorder.REQUEST_BEGAN, recorder.REQUEST_ENDED)
# The names in these events may look like paths.
_OF_TEXT = (recorder.KEPT_PATH, recorder.KEPT_NAME, recorder.SCANNED)


class Event(NamedTuple):
    what: bytes
    type: int = 0  # this and the next five describe the file at that moment
    inode: int = 0
    size: int = 0
    changed: int = 0
    device: int = 0
    mode: int = 0
    flags: int = 0
    pid: int = 0
    time: int = 0
    base: str = ""
    name: str = ""
    target: str = ""

    @property
    def stamp(self) -> tuple[int, int, int]:
        return self.inode, self.size, self.changed


class PrivateShm(NamedTuple):
    """The sandbox's own /dev/shm, which holds its temporary folder too."""

    device: int
    shared: list[str]  # the host's folders that show in it
    temporary: str
    host_temporary: str


@dataclass
class History:
    events: list[Event] = field(default_factory=list)
    spellings: set[str] = field(default_factory=set)  # absolute, or "./name"

    def of(self, *kinds: bytes) -> list[Event]:
        return [event for event in self.events if event.what in kinds]


@dataclass
class Run:
    """One run of a program that loaded the recording library."""

    path: str = ""
    is_recorded_python: bool = False
    was_replaced: bool = False  # it went on to execute another program
    read: set[str] = field(default_factory=set)
    looked_at: set[str] = field(default_factory=set)


class Log:
    """Paths are as the sandbox sees them."""

    def __init__(self, data: bytes, cwd: str, private: PrivateShm | None = None) -> None:
        self.cwd, self._private = cwd, private
        self._own_files: set[str] = set()  # made in the private /dev/shm
        self._own_links: tuple[str, ...] = ()
        self._follows_cwd = True  # until a process enters the folder by its absolute name
        self.temporary_names: set[bytes] = set()  # free on the host, then taken in private
        self.arguments: set[tuple[str, str]] = set()  # with their working folders
        self.settings: set[tuple[str, str]] = set()
        self.began = 0
        self.paths: dict[str, History] = defaultdict(History)
        self.names: dict[bytes, set[str]] = defaultdict(set)  # by kind of event
        self.searched: dict[str, set[str]] = defaultdict(set)  # folder: names watched for
        self.listed: set[tuple[int, int]] = set()  # for any purpose, by device and inode
        self.searched_at: dict[str, Event] = {}
        self.network: list[Event] = []  # in the order in which they happened
        self.runs: list[Run] = []
        self._running: dict[int, Run] = {}  # by PID
        self._purposes: dict[tuple[int, str], list[bytes]] = defaultdict(list)
        # Python lists folders before the recorder starts in it, so those are judged afterwards.
        early: dict[int, list[Event]] = {}
        for event in _events(data):
            self._add_to_run(event)
            if event.what == LISTED:
                self.listed.add((event.device, event.inode))
            if event.what == BEGAN:
                self.began = self.began or event.time
                for listing in early.pop(event.pid, ()):
                    self._add_path(listing)
                early[event.pid] = []
            elif event.what == recorder.STARTED:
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
        """Something that was found out afterwards."""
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
        elif event.what == recorder.STARTED:
            run.is_recorded_python = True
        elif event.what == RAN and not run.path:
            run.path = tidy(os.path.join(event.base, event.name))
        elif event.what in (READ, LOOKED, LISTED) and event.type and not run.is_recorded_python:
            paths = run.read if event.what == READ else run.looked_at
            paths.add(tidy(os.path.join(event.base, event.name)))

    def _add(self, event: Event) -> None:
        what = event.what
        if what in _OF_NETWORK:
            self.network.append(event)
        elif what in _OF_TEXT:
            self.names[what].add(event.name)
        elif what in (recorder.FOR_IMPORT, recorder.FOR_METADATA):
            self._purposes[event.pid, event.name].append(what)
        elif what == ARGUMENT:
            self.arguments.add((stable(event.base), event.name))
        elif what == recorder.SETTING:
            self.settings.add((event.name, event.base))
        elif what == recorder.SEARCHED:
            self.searched[tidy(os.path.join(self.cwd, event.base))].add(f"{event.name}.*")
        elif what == LISTED and (purposes := self._purposes.get((event.pid, event.name))):
            for_metadata = purposes.pop() == recorder.FOR_METADATA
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
            event = event._replace(what=READ)  # Python goes on to read the cached bytecode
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
        """What a start without a sandbox would have met there, or None if it is the engine's."""
        private = self._private
        if path.startswith(f"{ROOTS_DIR}/.shm/"):
            return path.replace(f"{ROOTS_DIR}/.shm", "/dev/shm", 1), event
        if not private or path.startswith(f"{RUN_DIR}/") or path.split("/")[3] in private.shared:
            return path, event
        if path in self._own_files or path.startswith(self._own_links):
            return None
        is_private, on_host = event.type and event.device == private.device, path
        if f"{path}/".startswith(f"{private.temporary}/"):
            on_host = private.host_temporary + path.removeprefix(private.temporary)
        if event.what in (LINKED, MOVED, REMOVED) or (is_private and event.what in CHANGES):
            if event.what != MADE:  # a private folder still shows the host's files
                self._own_files.add(path)
            self.temporary_names.add(os.fsencode(on_host))
            self._own_links += (f"{path}/",) if event.what == LINKED else ()
            return None
        if event.what == RESOLVED or (is_private and event.what != LISTED):
            return None
        return on_host, Event(MISSED) if is_private and not os.path.isdir(on_host) else event


def _events(data: bytes) -> Iterator[Event]:
    at, header = 0, recorder.HEADER
    while at + header.size <= len(data):
        what, kind, *numbers = header.unpack_from(data, at)
        at += header.size
        texts = []
        for length in numbers[:3]:
            texts.append(os.fsdecode(data[at : at + length]))
            at += length
        yield Event(what, kind, *numbers[3:], *texts)


def tidy(path: str) -> str:
    """Like normpath, but keeping "..", which means something else after a link."""
    return stable("/" + "/".join(part for part in path.split("/") if part not in ("", ".")))
