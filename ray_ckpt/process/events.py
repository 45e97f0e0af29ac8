"""Reads the log that native/trace and the recorder write, into a history for each path."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_ckpt.process import recorder

BEGAN, READ, UPDATED, WROTE, MOVED, LINKED, LOOKED = b"B", b"R", b"U", b"W", b"M", b"H", b"S"
LISTED, LINK, RESOLVED, RAN, LOADED = b"L", b"K", b"Z", b"X", b"Y"
PROGRAM, LIBRARY, CONNECTED, LISTENED = b"Q", b"O", b"N", b"A"

_DISTRIBUTIONS = ("*.dist-info", "*.egg-info", "*.egg-link", "*.egg")
# Sockets of the system and the driver, which serve no content.
_PLUMBING = re.compile(r"(/var)?/run/(systemd|nscd|dbus|nvidia)|/var/lib/sss/|/tmp/nvidia|/dev/")


class Event(NamedTuple):
    what: bytes
    type: int  # this and the next three describe the file at that moment
    inode: int
    size: int
    changed: int
    pid: int
    time: int
    base: str
    name: str
    target: str


@dataclass
class History:
    events: list[Event] = field(default_factory=list)
    spellings: set[str] = field(default_factory=set)  # absolute, or "./name"

    def of(self, *kinds: bytes) -> list[Event]:
        return [event for event in self.events if event.what in kinds]


class Log:
    """Paths are as the sandbox sees them."""

    def __init__(self, data: bytes, cwd: str) -> None:
        self.cwd = cwd
        self.began = 0
        self.paths: dict[str, History] = defaultdict(History)
        self.names: dict[bytes, set[str]] = defaultdict(set)  # by kind of event
        self.searched: dict[str, set[str]] = defaultdict(set)  # folder: names watched for
        self.searched_at: dict[str, Event] = {}
        self._purposes: dict[tuple[int, str], list[bytes]] = defaultdict(list)
        # Python lists folders before the recorder starts in it, so those are judged afterwards.
        early: dict[int, list[Event]] = {}
        for event in _events(data):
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

    @property
    def used_network(self) -> bool:
        """Whether any process connected to a server other than one of the tree's own."""
        others = self.names[CONNECTED] - self.names[LISTENED]
        if any(name[0] == "u" and not _PLUMBING.match(name[1:]) for name in others):
            return True
        own = {int(name[1:], 16) for name in self.names[LISTENED] if name[0] != "u"}
        peers = [(name[0] == "l", int(name[1:], 16)) for name in others if name[0] != "u"]
        return any(port not in own or (not local and port < 1024) for local, port in peers)

    def _add(self, event: Event) -> None:
        what = event.what
        if what in (recorder.FOR_IMPORT, recorder.FOR_METADATA):
            self._purposes[event.pid, event.name].append(what)
        elif what == recorder.SEARCHED:
            self.searched[_tidy(os.path.join(self.cwd, event.base))].add(f"{event.name}.*")
        elif what == LISTED and (purposes := self._purposes.get((event.pid, event.name))):
            for_metadata = purposes.pop() == recorder.FOR_METADATA
            self._add_search(event, *(_DISTRIBUTIONS if for_metadata else ()))
        elif event.base or event.name.startswith("/"):
            self._add_path(event)
        else:
            self.names[what].add(event.name)

    def _add_search(self, listing: Event, *watched: str) -> None:
        folder = _tidy(os.path.join(listing.base, listing.name))
        self.searched[folder].update(watched)
        self.searched_at.setdefault(folder, listing)

    def _add_path(self, event: Event) -> None:
        path = _tidy(os.path.join(event.base, event.name))
        if event.what == LOOKED and event.type and path.endswith(".py"):
            event = event._replace(what=READ)  # Python goes on to read the cached bytecode
        history = self.paths[path]
        history.events.append(event)
        relative = event.base == self.cwd
        history.spellings.add("./" + (_tidy(f"/{event.name}")[1:] or ".") if relative else path)


def _events(data: bytes) -> Iterator[Event]:
    at, header = 0, recorder.HEADER
    while at + header.size <= len(data):
        what, kind, *lengths, inode, size, changed, pid, time = header.unpack_from(data, at)
        at += header.size
        texts = []
        for length in lengths:
            texts.append(os.fsdecode(data[at : at + length]))
            at += length
        yield Event(what, kind, inode, size, changed, pid, time, *texts)


def _tidy(path: str) -> str:
    """Like normpath, but keeping "..", which means something else after a link."""
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))
