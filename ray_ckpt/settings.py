"""The options that every entry point shares, and the environment variables behind them."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.sizes import parse_size

Mode = Literal["auto", "restore", "require", "off"]
Network = Literal["host", "private"]
Location = str | os.PathLike[str]

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user chose. None leaves the choice to the environment of the replica's node."""

    store: str | None = None
    storage_options: dict[str, Any] = {}
    version: str | None = None
    depends_on: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    network: Network = "host"
    mode: Mode | None = None
    publishing: bool = False  # a build job, to which a copy in the node cache proves nothing
    front_end: FrontEnd = FrontEnd.PYTHON  # decides how advice spells an option

    @classmethod
    def parse(
        cls,
        *,
        store: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        depends_on: Location | Iterable[Location] = (),
        ignore: Location | Iterable[Location] = (),
        network: Network = "host",
        mode: Mode | None = None,
    ) -> "Options":
        """Check the options as a user gave them."""
        if not isinstance(storage_options, Mapping | None):
            raise ConfigError("storage_options must be a dict of the file system's settings.")
        if not isinstance(version, str | int | None):
            raise ConfigError(f"version must be a string such as 'v2', not {version!r}.")
        _choose("network", network, get_args(Network))
        if mode is not None:
            _choose("mode", mode, get_args(Mode))
        return cls(
            store=None if store is None else _location("store", store),
            storage_options=dict(storage_options or {}),
            version=None if version is None else str(version),
            depends_on=tuple(_location("depends_on", item) for item in _each(depends_on)),
            ignore=tuple(sorted(set(map(_ignored, _each(ignore))))),
            network=network,
            mode=mode,
        )

    @property
    def effective_mode(self) -> Mode:
        mode: Any = self.mode or os.environ.get("RAY_CKPT_MODE") or "auto"
        _choose("RAY_CKPT_MODE", mode, get_args(Mode))
        return mode  # type: ignore[no-any-return]

    @property
    def effective_store(self) -> str:
        default = os.path.join(data_dir(), "snapshots")
        return self.store or os.environ.get("RAY_CKPT_STORE") or default


def data_dir() -> str:
    """The folder of the default store, and of the programs that `ray-ckpt setup` fetches."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.path.join(data, "ray-ckpt")


def cache_dir() -> str:
    """The node cache's folder, which also holds the node's notes."""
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
    """The timeout for a store that makes no progress."""
    return _seconds("RAY_CKPT_STORE_TIMEOUT", 20, 86400)


def prefetches() -> bool:
    """Whether a Serve replica has the cluster's other nodes download its snapshot."""
    return os.environ.get("RAY_CKPT_PREFETCH", "").strip().lower() not in _NO


def trusts_store() -> bool:
    """Whether a remote or shared store may be used without a sealing key."""
    word = os.environ.get("RAY_CKPT_TRUST_STORE", "").strip().lower() or "0"
    _choose("RAY_CKPT_TRUST_STORE", word, (*_YES, *_NO))
    return word in _YES


def sealing_key() -> str | None:
    return os.environ.get("RAY_CKPT_KEY") or None


def criu_override() -> str | None:
    return os.environ.get("RAY_CKPT_CRIU") or None


def _seconds(name: str, default: float, most: int) -> float:
    text = os.environ.get(name) or default
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= most:
        raise ConfigError(f"{name} is {text!r}. Give seconds, from 1 to {most}.")
    return seconds


def _size(name: str) -> int | None:
    text = os.environ.get(name)
    return parse_size(name, text) if text else None


def _choose(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ConfigError(f"{name} is {value!r}. Use one of: {', '.join(allowed)}.")


def _each(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _ignored(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ConfigError(
            f"ignore takes variable names and path patterns, such as ['DB_PASSWORD', "
            f"'certs/*.pem'], not {value!r}."
        )
    return text.strip()


def _location(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"{name} must be a path or a URL, not {value!r}.")
    return text
