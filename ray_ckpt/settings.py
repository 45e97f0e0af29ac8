"""The options that every front end shares, and ray-ckpt's environment variables.

Where an option is given in several places, the first of these wins:

1. a flag of `ray-ckpt build`, `explain` or `prefetch`;
2. a flag of the launch, such as `--snapshot-store` among a model's flags;
3. a keyword argument, or a model's key in a file;
4. a key at the top of a models file;
5. the environment of the replica's node.

A list, such as `ignore`, is the exception: it collects the items from all of these places.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from ray_ckpt import fields
from ray_ckpt.errors import ConfigError
from ray_ckpt.fields import Field, Nonblank, Setting, Text
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.sizes import parse_size

Mode = Literal["auto", "restore", "require", "off"]
Network = Literal["host", "private"]
Location = str | os.PathLike[str]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user chose. None leaves the choice to the environment of the replica's node.

    A field with a `Setting` becomes a keyword argument, a flag and a key in every front end.
    """

    store: Annotated[
        Nonblank | None,
        Setting("a path or a URL", "URL", "Where snapshots are kept. Default: RAY_CKPT_STORE."),
    ] = None
    storage_options: Annotated[
        dict[str, Any],
        Setting('a dict or JSON object, such as {"anon": true}', "JSON", "The store's settings."),
    ] = {}
    version: Annotated[
        Text | None, Setting("a string such as 'v2'", "TEXT", "Change it to get a new snapshot.")
    ] = None
    depends_on: Annotated[
        tuple[Nonblank, ...],
        Setting("paths and URLs", "LOCATION", "A path or URL whose change needs a new snapshot."),
    ] = ()
    ignore: Annotated[
        tuple[Nonblank, ...],
        Setting(
            "variable names and path patterns, such as ['DB_PASSWORD', 'certs/*.pem']",
            "PATTERN",
            "A variable or a path whose change needs no new snapshot.",
        ),
    ] = ()
    network: Annotated[
        Network,
        Setting("host or private", "WORD", "host or private. A server's is always private."),
    ] = "host"
    mode: Annotated[
        Mode | None,
        Setting("one of: auto, restore, require, off", "MODE", "Default: RAY_CKPT_MODE, or auto."),
    ] = None

    publishing: bool = False  # a build job, which needs the snapshot in the store, not in a cache
    front_end: FrontEnd = FrontEnd.PYTHON  # decides how advice spells an option

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Check the keyword arguments of a Python front end."""
        return cls().updated(check_keywords(OPTIONS, given))

    def updated(self, checked: Mapping[str, Any]) -> "Options":
        """Apply options of a higher precedence. They replace ours, except that lists add up."""
        changes = {
            name: getattr(self, name) + value if isinstance(value, tuple) else value
            for name, value in checked.items()
        }
        # The lookup key contains `ignore`, and should not depend on its order or spacing.
        changes["ignore"] = tuple(sorted(set(map(str.strip, changes.get("ignore", self.ignore)))))
        return msgspec.structs.replace(self, **changes)

    @property
    def effective_mode(self) -> Mode:
        mode: Mode = self.mode or _variable("RAY_CKPT_MODE", OPTIONS["mode"], "auto")
        return mode

    @property
    def effective_store(self) -> str:
        default = os.path.join(data_dir(), "snapshots")
        return self.store or os.environ.get("RAY_CKPT_STORE") or default


class OptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments, for type checkers only. A test keeps the two in step."""

    store: Location | None
    storage_options: Mapping[str, Any] | None
    version: str | int | None
    depends_on: Location | Iterable[Location]
    ignore: Location | Iterable[Location]
    network: Network
    mode: Mode | None


OPTIONS = fields.of(Options)

_SWITCH_WORDS = {**fields.TRUTH, "1": True, "0": False}
_STORE_TIMEOUT = Field(
    Annotated[float, msgspec.Meta(gt=0, le=86400), Setting("seconds, from 1 to 86400")]
)


def check_keywords(known: Mapping[str, Field], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check keyword arguments that include options. A version may be given as a whole number."""
    if isinstance(given.get("version"), int):
        given = {**given, "version": str(given["version"])}
    return fields.check(known, given)


def data_dir() -> str:
    """The folder of the default store, and of the programs that `ray-ckpt setup` fetches."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.path.join(data, "ray-ckpt")


def cache_dir() -> str:
    """The node cache's folder, which also contains the node's notes."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("RAY_CKPT_CACHE_DIR") or os.path.join(home, "ray-ckpt")
    return os.path.abspath(os.path.expanduser(chosen))


def cache_size() -> int | None:
    return _size("RAY_CKPT_CACHE_SIZE")


def ram_cache_size() -> int | None:
    return _size("RAY_CKPT_RAM_CACHE_SIZE")


def ram_cache_dir() -> str | None:
    """The RAM cache's folder. Setting RAY_CKPT_CACHE_DIR turns off the default one."""
    if chosen := os.environ.get("RAY_CKPT_RAM_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    return None if os.environ.get("RAY_CKPT_CACHE_DIR") else f"/dev/shm/ray-ckpt-{os.geteuid()}"


def stall_seconds() -> float:
    """How long a store may make no progress before we give up on it."""
    return float(_variable("RAY_CKPT_STORE_TIMEOUT", _STORE_TIMEOUT, 20))


def prefetches() -> bool:
    """Whether a Serve replica has the cluster's other nodes download its snapshot."""
    return _SWITCH_WORDS.get(os.environ.get("RAY_CKPT_PREFETCH", "").strip().lower(), True)


def trusts_store() -> bool:
    """Whether a remote or shared store may be used without a sealing key."""
    word = os.environ.get("RAY_CKPT_TRUST_STORE", "").strip().lower() or "0"
    if word not in _SWITCH_WORDS:
        raise ConfigError(
            f"RAY_CKPT_TRUST_STORE is {word!r}.", fix="Use 1 to trust the store, or 0."
        )
    return _SWITCH_WORDS[word]


def sealing_key() -> str | None:
    return os.environ.get("RAY_CKPT_KEY") or None


def criu_override() -> str | None:
    return os.environ.get("RAY_CKPT_CRIU") or None


def _variable(name: str, field: Field, default: object) -> Any:
    text = os.environ.get(name)
    return field.read(name, text) if text else default


def _size(name: str) -> int | None:
    text = os.environ.get(name)
    return parse_size(name, text) if text else None
