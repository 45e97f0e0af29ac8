"""A snapshot's inputs as its manifest holds them."""

import array
import enum
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

NOTHING = bytes(16)  # the digest of a path that does not exist
UNKNOWN = b"\xff" * 16  # a digest that nothing has
IGNORED = "named in ignore"  # a reason for an exclusion


class Kind(enum.IntEnum):
    """What must hold for a path. Whether its absence is a change, absence.py decides."""

    CODE = 0  # unchanged, wherever its module is found now
    MAPPED = 1  # unchanged, at this very path
    DATA = 2  # unchanged
    SIZE = 3  # an installed file that was looked at but not read: the same size
    MISSING = 4  # still absent
    LISTED = 5  # a folder with the same entries
    SEARCHED = 6  # a folder that has gained none of certain entries
    LINK = 7  # the same target
    FOLDER = 8  # still a folder
    EMPTY = 9  # a journal: absent or empty
    ACCESS = 10  # the same answer from access(2). `size` is the mode, plus DENIED
    MODE = 11  # the same permissions for its owner, which `size` holds
    NEIGHBOURS = 12  # nothing: the entries of a folder with data, to tell what replaced that
    PRESENT = 13  # still there, since a start that lacked it would make another
    EXAMINED = 14  # unchanged: a data file that was looked at, as for its time, but not read


DENIED = 8
NEEDED = b"needed"  # the detail of a data file that a cold start could not do without
CHECKED = b"checked"  # the detail of a folder that the user's code checked for


class Entry(NamedTuple):
    path: bytes  # as the sandbox sees it; "./name" is relative to the launch's folder
    kind: Kind
    digest: bytes = NOTHING
    size: int = 0
    # Of a link, the target. Of a folder, the entries it had, then a NUL, then those that are
    # watched for, each list joined by "/". See `check.is_watched`.
    detail: bytes = b""


class Files(msgspec.Struct, frozen=True):
    """Entries by column, since ten thousand objects would take too long to decode."""

    text: bytes  # compressed MessagePack: the paths joined by NUL, and the details by position
    kinds: bytes
    sizes: bytes
    digests: bytes

    @classmethod
    def pack(cls, entries: Sequence[Entry]) -> "Files":
        paths = b"".join(b"\0" + entry.path for entry in entries)
        details = {at: entry.detail for at, entry in enumerate(entries) if entry.detail}
        return cls(
            text=zlib.compress(msgspec.msgpack.encode((paths, details))),
            kinds=bytes(entry.kind for entry in entries),
            sizes=array.array("Q", [entry.size for entry in entries]).tobytes(),
            digests=b"".join(entry.digest for entry in entries),
        )

    def __iter__(self) -> Iterator[Entry]:
        table = Table(self)
        return map(table.entry, range(len(self.kinds)))


class Output(msgspec.Struct, frozen=True, array_like=True):
    """Something that initialisation left on disk."""

    path: bytes  # spelt as an Entry's
    kind: Literal["folder", "file", "link", "log"]  # a log is only appended to, and never compared
    mode: int = 0
    size: int = 0
    detail: bytes = b""  # a file's digest, or a link's target
    can_put_back: bool = True  # otherwise its absence is a miss
    may_exist: bool = True  # otherwise a start that finds it might do something else


class Excluded(msgspec.Struct, frozen=True, array_like=True):
    """Something that was read and is no input."""

    kind: Literal["file", "variable", "fact"]
    name: bytes
    why: str
    digest: bytes = b""  # if a change deserves a warning


class Variables(msgspec.Struct, frozen=True):
    digests: dict[str, bytes]  # never values
    unset: list[str]
    # Read from a copy of the environment, in any case: a name, and what may join more to it.
    settings: list[tuple[str, str]]
    patterns: list[str] = []  # what libraries scanned the environment for
    # Code that we do not know scanned the environment, so that every variable counts.
    scanner: str = ""
    words: list[str] = []  # constants by which that code may have chosen variables
    only_scanned: list[str] = []  # those of `digests` that count for no other reason
    renewed: list[str] = []  # after_restore reads these again


class Revision(msgspec.Struct, frozen=True, order=True):
    """A branch or tag of a repository on the Hugging Face hub, and the commit that it named."""

    kind: str  # "models", "datasets" or "spaces"
    name: str
    revision: str
    commit: str = ""  # empty if neither the hub nor its cache knew
    endpoint: str = ""  # unless it is the launch's


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    files: Files
    modules: dict[str, list[bytes]]  # top-level imports, and where sys.path led for each
    search_path: list[bytes]
    programs: dict[str, bytes]  # what PATH led to
    homes: dict[str, bytes]
    variables: Variables
    facts: dict[str, str]
    outputs: list[Output]
    excluded: list[Excluded]
    revisions: list[Revision] = []
    kept_paths: list[bytes] = []  # which the user's objects hold, and may use later
    digest: str = ""  # equal for inputs that hold under the same conditions


class Table:
    """`Files`, decoded."""

    def __init__(self, files: Files) -> None:
        text = zlib.decompress(files.text)
        self.joined, self.details = msgspec.msgpack.decode(
            text, type=tuple[bytes, dict[int, bytes]]
        )
        self.paths = self.joined.split(b"\0")[1:]
        self.kinds, self.sizes = files.kinds, memoryview(files.sizes).cast("Q")
        self.digests = list(struct.Struct("16s" * len(self.kinds)).unpack(files.digests))

    def entry(self, at: int) -> Entry:
        kind, detail = Kind(self.kinds[at]), self.details.get(at, b"")
        return Entry(self.paths[at], kind, self.digests[at], self.sizes[at], detail)
