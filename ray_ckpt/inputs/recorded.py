"""The types in which a snapshot's manifest stores its inputs and outputs."""

import array
import enum
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

NOTHING = bytes(16)  # the digest of a path that does not exist
UNKNOWN = b"\xff" * 16  # a digest that matches no file
IGNORED = "named in ignore"  # the reason for an exclusion that the user asked for
_Text = tuple[bytes, dict[int, bytes]]  # the paths, each after a NUL, and the details by row


class Kind(enum.IntEnum):
    """What must still be true of a path. absence.py decides whether it may be absent."""

    CODE = 0  # the content is unchanged, wherever the file's module is found now
    MAPPED = 1  # the content is unchanged at this very path, from which CRIU maps it
    DATA = 2  # the content is unchanged
    SIZE = 3  # the size is unchanged; for an installed file that was examined but not read
    MISSING = 4  # the path is still absent
    LISTED = 5  # the folder has the same entries
    SEARCHED = 6  # the folder has no new entry that matches the patterns in `detail`
    LINK = 7  # the link has the same target
    FOLDER = 8  # the path is still a folder
    EMPTY = 9  # the file is absent or empty; for a journal that the engine used and removed
    ACCESS = 10  # access(2) gives the same answer; `size` has the mode, plus DENIED if refused
    MODE = 11  # the owner's permissions are unchanged; `size` has them
    NEIGHBOURS = 12  # no condition; a data folder's entries, to tell replaced data from absent data
    PRESENT = 13  # the file still exists, because a cold start would otherwise create a new one
    EXAMINED = 14  # the content is unchanged; for a data file that was examined but not read


CONTENT_KINDS = frozenset((Kind.CODE, Kind.MAPPED, Kind.DATA, Kind.EXAMINED))  # of hashed files
DENIED = 8
NEEDED = b"needed"  # the detail of a data file that a cold start could not do without
CHECKED = b"checked"  # the detail of a folder that the user's code checked for


class FileInput(NamedTuple):
    """One condition on one path. A path may have several."""

    path: bytes  # as the sandbox sees it; "./name" is relative to the launch's folder
    kind: Kind
    digest: bytes = NOTHING
    size: int = 0
    # A link's target, NEEDED or CHECKED, or a folder's entries joined by "/". For LISTED and
    # SEARCHED, a NUL follows, and then any patterns for `check.is_watched`, also joined by "/".
    detail: bytes = b""


class Files(msgspec.Struct, frozen=True):
    """All FileInputs, stored by column, as ten thousand objects would take too long to decode."""

    text: bytes  # a _Text, as compressed MessagePack
    kinds: bytes
    sizes: bytes
    digests: bytes

    @classmethod
    def pack(cls, entries: Sequence[FileInput]) -> "Files":
        paths = b"".join(b"\0" + entry.path for entry in entries)
        details = {at: entry.detail for at, entry in enumerate(entries) if entry.detail}
        return cls(
            text=zlib.compress(msgspec.msgpack.encode((paths, details))),
            kinds=bytes(entry.kind for entry in entries),
            sizes=array.array("Q", [entry.size for entry in entries]).tobytes(),
            digests=b"".join(entry.digest for entry in entries),
        )

    def __iter__(self) -> Iterator[FileInput]:
        return map(Table(self).row, range(len(self.kinds)))


class Output(msgspec.Struct, frozen=True, array_like=True):
    """Something that initialisation left on disk."""

    path: bytes  # in the same form as FileInput.path
    kind: Literal["folder", "file", "link", "log"]  # a log is only appended to, and never compared
    mode: int = 0
    size: int = 0
    detail: bytes = b""  # a file's digest, or a link's target
    can_put_back: bool = True  # otherwise its absence is a miss
    may_exist: bool = True  # if False, a cold start that found the file might act differently
    owner: tuple[int, int] | None = None  # its user and group, if root gave it to another


class Excluded(msgspec.Struct, frozen=True, array_like=True):
    """Something that initialisation read, but that is not an input."""

    kind: Literal["file", "variable", "fact"]
    name: bytes
    why: str
    digest: bytes = b""  # set for what `ignore` names, so that a restore can log that it changed


class Variables(msgspec.Struct, frozen=True):
    digests: dict[str, bytes]  # by name; the values themselves are never stored
    unset: list[str]  # the variables that were read while they were not set
    # The fields of pydantic settings classes, which match variables in any letter case. Each has
    # its name and the delimiter for nested fields. The delimiter "*" matches every variable.
    settings: list[tuple[str, str]]
    patterns: list[str] = []  # what known libraries scanned the environment for
    scanner: str = ""  # unknown code that scanned the environment, so that every variable counts
    words: list[str] = []  # string constants by which that code may have selected variables
    only_scanned: list[str] = []  # the names in `digests` that count only because of that scan
    renewed: list[str] = []  # the variables that after_restore reads again


class Revision(msgspec.Struct, frozen=True, order=True):
    """A branch or tag of a repository on the Hugging Face hub, and the commit that it named."""

    kind: str  # "models", "datasets" or "spaces"
    name: str
    revision: str
    commit: str = ""  # empty if neither the hub nor its cache knew
    endpoint: str = ""  # the hub's address, if it differs from the launch's


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    files: Files
    modules: dict[str, list[bytes]]  # top-level imports, and where sys.path led for each
    search_path: list[bytes]  # sys.path
    programs: dict[str, bytes]  # by name, the file that PATH led to
    homes: dict[str, bytes]  # see homes.py
    variables: Variables
    facts: dict[str, str]
    outputs: list[Output]
    excluded: list[Excluded]
    revisions: list[Revision] = []
    kept_paths: list[bytes] = []  # paths that the user's objects keep, and may use later
    verdicts: bytes = b""  # see verdicts.py; they set no condition, so `digest` leaves them out
    digest: str = ""  # equal for two snapshots whose inputs set the same conditions


class Table:
    """The decoded columns of `Files`. Each row is one FileInput."""

    def __init__(self, files: Files) -> None:
        text = zlib.decompress(files.text)
        self._joined, self.details = msgspec.msgpack.decode(text, type=_Text)
        self.paths = self._joined.split(b"\0")[1:]
        self.kinds = files.kinds
        self.sizes = memoryview(files.sizes).cast("Q")
        layout = struct.Struct("16s" * len(self.kinds))
        self.digests: list[bytes] = list(layout.unpack(files.digests))

    def row(self, at: int) -> FileInput:
        detail = self.details.get(at, b"")
        return FileInput(
            self.paths[at], Kind(self.kinds[at]), self.digests[at], self.sizes[at], detail
        )

    def rows_under(self, folder: bytes) -> list[int]:
        """The rows of `folder` and of the paths below it."""
        if b"\0" + folder not in self._joined:  # much faster than the loop, and usually enough
            return []
        prefix = folder + b"/"
        return [at for at, it in enumerate(self.paths) if it.startswith(prefix) or it == folder]
